"""The facts that are derived from traffic: identity, place, tools, titles, context and totals."""

import json
import subprocess
from decimal import Decimal

import pytest
from dialects import URLS, ask, bill, replayed, request, result, streamed, user, whole
from fake_provider import Reply, ToolCall, new_id
from tape import MESSAGES_URL, RESPONSES_URL, Tape

from turnlog.agents.repositories import repository_name, workplace_of
from turnlog.proxy_edge.provenance import look_around
from turnlog.sinks import queries
from turnlog.topics.settings import Settings

each_family = pytest.mark.parametrize("family", URLS)
CLAUDE = {"user-agent": "claude-cli/2.1.358 (external, cli)"}
SHOP = {"git_root": "/shop", "git_remote": "git@github.com:acme/shop.git", "git_branch": "main"}


def said(*sources):
    """The headers and fields of a request that says each (place, name, value)."""
    places = {"header": {}, "client": {}, "body": {}, "turn": {}, "turn header": {}}
    for place, name, value in sources:
        places[place][name] = value
    for turn, holder in (("turn", "client"), ("turn header", "header")):
        if places[turn]:
            places[holder]["x-codex-turn-metadata"] = json.dumps(places[turn])
    return {"headers": places["header"], "client_metadata": places["client"], "metadata": places["body"]}


def one_call(family="responses", launch=(), **options):
    tape = Tape(**dict(launch))
    ask(tape, family, **options)
    return tape.fold()


def place_of(row):
    return row["directory"], row["repository"], row["branch"]


# Sessions and threads

SESSION_SOURCES = [
    ("header", "x-claude-code-session-id", "s0"),
    ("header", "session-id", "s1"),
    ("header", "session_id", "s2"),
    ("header", "x-openai-session-id", "s3"),
    ("client", "session_id", "s4"),
    ("turn", "session_id", "s5"),
    ("turn header", "session_id", "s6"),
    ("body", "session_id", "s7"),
    ("body", "user_id", '{"device_id":"d","session_id":"s8"}'),
    ("body", "thread_id", "s9"),
]


@pytest.mark.parametrize("first", range(len(SESSION_SOURCES)))
def test_the_session_comes_from_the_first_source_that_has_one(first):
    assert [row["id"] for row in one_call(**said(*SESSION_SOURCES[first:])).sessions] == [f"s{first}"]


def test_older_claude_code_names_its_session_inside_the_user_id():
    tables = one_call("anthropic", metadata={"user_id": "user_9f_account__session_ab-12"})
    assert [row["id"] for row in tables.sessions] == ["ab-12"]


def test_traffic_with_no_id_or_directory_falls_to_its_launch():
    tape = Tape(**SHOP)
    ask(tape, "chat")
    tape.relaunch(directory="/notes")
    ask(tape, "chat", "Another.")
    assert [(row["id"], *place_of(row)) for row in tape.fold().sessions] == [
        ("launch-1", "/shop", "github.com/acme/shop", "main"),
        ("launch-2", "/notes", None, None),
    ]


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("header", "x-claude-code-agent-id"),
        ("header", "thread-id"),
        ("header", "thread_id"),
        *((place, "thread_id") for place in ("turn", "turn header", "client", "body")),
    ],
)
def test_twin_subagents_are_told_apart_by_each_source_of_a_thread(place, name):
    tape, marks = Tape(), [("header", "session-id", "s"), ("body", "is_subagent", True)]
    for thread in "ab":
        ask(tape, "responses", "Look.", "Seen.", **said(*marks, (place, name, thread)))
    history = [user("Look."), {"role": "assistant", "content": "Seen."}, user("Again.")]
    ask(tape, "responses", history, "Same.", **said(*marks, (place, name, "a")))
    first, second, third = (call["thread_id"] for call in tape.fold().calls)
    assert first == third != second


def test_on_a_socket_the_upgrades_turn_metadata_is_stale():
    tape, stale = Tape(), said(("turn header", "request_kind", "prewarm"))["headers"]
    frame = request("responses", "Hi.", type="response.create")
    tape.exchange(RESPONSES_URL, frame, streamed("responses", "Hello."), stale, socket="one", status=101)
    assert [call["purpose"] for call in tape.fold().calls] == ["turn"]


@pytest.mark.parametrize(
    ("marks", "kind", "agent_type"),
    [
        ([("body", "is_subagent", True)], "subagent", None),
        ([("body", "is_subagent", "true")], "subagent", None),
        ([("body", "isSubagent", True)], "subagent", None),
        ([("turn", "isSubagent", True)], "subagent", None),
        ([("body", "agent_type", "explorer")], "subagent", "explorer"),
        ([("body", "agentType", "worker")], "subagent", "worker"),
        ([("turn", "agent_role", "worker"), ("turn", "subagent_kind", "thread_spawn")], "subagent", "worker"),
        ([("turn", "subagent_kind", "thread_spawn")], "subagent", "thread_spawn"),
        ([("header", "x-openai-subagent", "collab_spawn")], "subagent", "thread_spawn"),
        ([("header", "x-openai-subagent", "guardian")], "subagent", "guardian"),
        ([("header", "x-codex-parent-thread-id", "root")], "subagent", None),
        (
            [("header", "x-claude-code-agent-id", "a"), ("header", "x-claude-code-agent-type", "Explore")],
            "subagent",
            "Explore",
        ),
        ([("body", "is_subagent", False)], "main", None),
        ([("body", "is_subagent", "false")], "main", None),
        ([("body", "agent_type", "default")], "main", None),
    ],
)
def test_subagent_marks_and_agent_types(marks, kind, agent_type):
    tables = one_call(**said(*marks))
    assert [(row["kind"], row["agent_type"]) for row in tables.threads] == [(kind, agent_type)]
    assert tables.texts("prompt") == (["Hello."] if kind == "main" else [])


@pytest.mark.parametrize(
    ("agent", "client"),
    [
        (CLAUDE["user-agent"], ("claude-code", "2.1.358")),
        ("codex-tui/0.177.4 (Debian 12; x86_64)", ("codex", "0.177.4")),
        ("codex_exec/0.133.0", ("codex", "0.133.0")),
        ("AsyncOpenAI/Python 3.77.0", ("asyncopenai-python", "3.77.0")),
        ("node", ("node", None)),
    ],
)
def test_the_client_comes_from_the_user_agent(agent, client):
    (call,) = one_call(headers={"user-agent": agent}).calls
    assert (call["client"], call["client_version"]) == client


# Directories and repositories

ENVIRONMENT = "<environment_context>\n  <shell>sh</shell>\n  <cwd>/my app</cwd>\n</environment_context>"
CLAUDE_ENVIRONMENT = "# Environment\n - Primary working directory: /my app\n - Platform: linux"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("responses", said(("body", "cwd", "/my app"), ("body", "workspaces", {"/other": {}}))),
        ("responses", said(("turn", "cwd", "/my app"))),
        ("responses", said(("turn", "workspaces", {"/my app": {"has_changes": False}}))),
        ("responses", said(("turn header", "workspaces", {"main": {"path": "/my app"}}))),
        ("responses", said(("body", "workspaces", ["/my app"]))),
        ("responses", {"instructions": "Be brief.\nCWD: /my app\nGo on."}),
        ("responses", {"history": [user(ENVIRONMENT), user("Hi.")], "instructions": "CWD: /other"}),
        ("anthropic", {"history": [user("Hi."), {"role": "system", "content": CLAUDE_ENVIRONMENT}]}),
        ("anthropic", {"history": [user(f"<system-reminder>\n{CLAUDE_ENVIRONMENT}\n</system-reminder>")]}),
        ("anthropic", {"system": [{"type": "text", "text": CLAUDE_ENVIRONMENT}]}),
        ("anthropic", {"system": "<env>\nWorking directory: /my app\n</env>"}),
    ],
)
def test_each_source_of_the_directory_holds_for_later_calls(family, options):
    tape, options = Tape(**SHOP), {"history": [user("Hi.")]} | options
    ask(tape, family, **options)
    later = [*options["history"], {"role": "assistant", "content": "Hi."}, user("More.")]
    ask(tape, family, **options | {"history": later})
    tables = tape.fold()
    assert [place_of(row) for row in tables.sessions + tables.calls] == [("/my app", None, None)] * 3


@pytest.mark.parametrize("text", ["See:\nCWD: /other", "<bash-stdout>\nCWD: /other\n</bash-stdout>"])
def test_text_that_only_mentions_a_directory_moves_nothing(text):
    assert one_call("anthropic", history=text).calls[0]["directory"] == "/shop"


def test_a_warm_up_belongs_where_the_first_turn_says_that_the_client_works():
    tape = Tape(**SHOP)
    ask(tape, "responses", [], "", generate=False)
    workspaces = {"/my app": {"associated_remote_urls": {"origin": "https://github.com/acme/app"}}}
    ask(tape, "responses", **said(("turn", "workspaces", workspaces)))
    calls = tape.fold().calls
    assert [call["purpose"] for call in calls] == ["warmup", "turn"]
    assert [place_of(call) for call in calls] == [("/my app", "github.com/acme/app", None)] * 2


@pytest.mark.parametrize(
    ("launched", "named", "same_tree"),
    [
        ("/home/shop", "/home/shop/api", True),
        ("/home/shop/api", "/home/shop", True),
        ("/trees/fix/api", "/trees/fix", True),
        ("/home/shop", "/home/shop2", False),
        ("/home/shop", "/home", False),
    ],
)
def test_the_launchs_git_facts_hold_only_in_its_work_tree(launched, named, same_tree):
    launch = SHOP | {"directory": launched, "git_root": "/home/shop"}
    (call,) = one_call(launch=launch, metadata={"cwd": named}).calls
    assert place_of(call) == ((named, "github.com/acme/shop", "main") if same_tree else (named, None, None))


@pytest.mark.parametrize(
    ("name", "remotes"),
    {
        "github.com/acme/shop": [
            "git@github.com:acme/shop.git",
            "github.com:Acme/Shop",
            "ssh://git@github.com/acme/shop.git",
            "ssh://git@ssh.github.com:443/acme/shop.git",
            "https://github.com/acme/shop",
            "https://me@GitHub.com:443/acme/shop.git/",
        ],
        "dev.azure.com/acme/web/shop": [
            "git@ssh.dev.azure.com:v3/acme/web/shop",
            "https://acme@dev.azure.com/acme/web/_git/shop",
        ],
        "/srv/Shop": ["/srv/Shop.git", "file:///srv/Shop"],
        r"C:\srv\shop": [r"C:\srv\shop.git"],
    }.items(),
)
def test_remotes_name_one_repository(name, remotes):
    assert {repository_name(remote) for remote in remotes} == {name}


def test_worktrees_name_one_repository(tmp_path, monkeypatch):
    def git(*words):
        subprocess.run(["git", "-C", main, *words], check=True, capture_output=True)

    def places():
        found = (look_around(settings, "launch", str(folder), str) for folder in (main, linked / "api"))
        return [(place.repository, place.branch) for place in map(workplace_of, found)]

    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "no config"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    main, linked = tmp_path.resolve() / "shop", tmp_path / "fix"
    settings = Settings({"TURNLOG_HOME": str(tmp_path)})
    main.mkdir()
    assert places() == [(None, None)] * 2
    git("init", "-b", "main")
    git("-c", "user.name=Dev", "-c", "user.email=dev@example.com", "commit", "--allow-empty", "-m", "Start")
    git("worktree", "add", "-b", "fix", linked)
    (linked / "api").mkdir()
    assert places() == [(str(main), "main"), (str(main), "fix")]
    git("remote", "add", "backup", "git@example.com:me/shop.git")
    git("remote", "add", "origin", "https://me:hunter2@github.com/acme/shop.git")
    assert places() == [("github.com/acme/shop", "main"), ("github.com/acme/shop", "fix")]
    assert "hunter2" not in look_around(settings, "launch", str(main), str).model_dump_json()


# Tools


def tool_items(call, output):
    """The rows of one Responses item that calls a tool, and of its output."""
    tape, call = Tape(), call | {"call_id": new_id("call_")}
    tape.exchange(RESPONSES_URL, request("responses", "Go."), whole("responses", "") | {"output": [call]})
    answer = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}
    ask(tape, "responses", [user("Go."), call, answer])
    return [item for item in tape.fold().items if item["call_id"]]


def function(name):
    return {"type": "function_call", "name": name, "arguments": "{}"}


@pytest.mark.parametrize(
    ("call", "name", "common"),
    [
        (function("exec_command"), "exec_command", "Bash"),
        (function("shell"), "shell", "Bash"),
        (function("read_mcp_resource"), "read_mcp_resource", "Read"),
        (function("spawn_agent") | {"namespace": "collaboration"}, "spawn_agent", "Agent"),
        (function("our_own"), "our_own", "our_own"),
        ({"type": "custom_tool_call", "name": "apply_patch", "input": "***"}, "apply_patch", "Edit"),
        (
            {"type": "custom_tool_call", "name": "exec", "input": "await tools.apply_patch('')"},
            "exec",
            "Edit",
        ),
        ({"type": "tool_search_call", "arguments": {"query": "x"}}, "tool_search", "ToolSearch"),
        ({"type": "local_shell_call", "action": {"command": ["ls"]}}, "local_shell", "Bash"),
        ({"type": "apply_patch_call", "operation": {}}, "apply_patch", "Edit"),
    ],
)
def test_a_tool_has_its_wire_name_and_a_common_one(call, name, common):
    names = [(item["kind"], item["name"], item["tool"]) for item in tool_items(call, "ok")]
    assert names == [("tool_call", name, common), ("tool_result", name, common)]


@pytest.mark.parametrize(
    ("output", "failed", "duration"),
    [
        ("plain text", False, 1000),  # on a tape, a request comes 1 s after the last response
        ("Chunk ID: 1\nWall time: 0.2513 seconds\nProcess exited with code 2\nOutput:\nno", True, 251),
        ("Exit code: 0\nWall time: 0 seconds\nOutput:\nExit code: 1", False, 0),
        ([{"type": "input_text", "text": "Script failed\nWall time 3.1 seconds\nOutput:\n"}], True, 3100),
        ("Output:\nWall time: 9 seconds", False, 1000),
        ("aborted by user after 2.0s", True, 1000),
        (json.dumps({"output": "x" * 900, "metadata": {"exit_code": 1, "duration_seconds": 0.4}}), True, 400),
        (json.dumps({"output": "", "metadata": {"exit_code": 0, "duration_seconds": 0.4}}), False, 400),
        ([{"stdout": "x" * 900, "outcome": {"type": "exit", "exit_code": 1}}], True, 1000),
    ],
)
def test_codex_tells_failure_and_duration_before_a_commands_output(output, failed, duration):
    _, item = tool_items(function("exec_command"), output)
    assert (item["is_error"], item["duration_ms"]) == (failed, duration)


@pytest.mark.parametrize(
    ("hint", "durations"),
    [
        ("", [1000, 1000, 1000]),
        ("my%20tool=0;Bash=742;Bash=9", [0, 742, 9]),
        ("my%20tool=5;Bash=742", [5, 1000, 1000]),  # it does not say which Bash call ran
        ("Bash=-1;Bash=1e9;=;junk", [1000, 1000, 1000]),
    ],
)
def test_claude_code_tells_failure_in_a_flag_and_durations_in_a_header(hint, durations):
    tape, reply = Tape(), Reply("", [ToolCall(name, {}) for name in ("Bash", "Bash", "my tool")])
    ask(tape, "anthropic", "Go.", reply)
    results = [result("anthropic", call.id, "ok")["content"][0] for call in reversed(reply.tool_calls)]
    results[1]["is_error"] = True
    history = [
        user("Go."),
        *replayed("anthropic", reply),
        user(results),
        {"role": "system", "content": "A note."},
    ]
    ask(tape, "anthropic", history, headers={"x-claude-code-prev-tool-durations": hint})
    stored = [item for item in tape.fold().items if item["kind"] == "tool_result"]
    assert [(item["name"], item["is_error"]) for item in stored] == [
        ("my tool", False),
        ("Bash", True),
        ("Bash", False),
    ]
    assert [item["duration_ms"] for item in stored] == durations


def test_skills_are_counted_by_name_apart_from_tools():
    def texts(*parts):
        return [user([{"type": "text", "text": part} for part in parts])]

    tape, body = Tape(), "Base directory for this skill: /skills\nDo it."
    command = "<command-message>{0}</command-message>\n<command-name>/{0}</command-name>".format
    reply = Reply("", [ToolCall("Skill", {"skill": "notes"})])
    ask(tape, "anthropic", "Go.", reply)
    history = [user("Go."), *replayed("anthropic", reply), result("anthropic", reply.tool_calls[0].id, "ok")]
    ask(tape, "anthropic", history + texts(body))
    for family, history in (
        ("anthropic", texts(command("tidy"), body)),
        ("anthropic", texts(command("init"), "A command that is no skill.")),
        ("responses", [user("Use $lint"), user("<skill>\n<name>lint</name>\nDo it.\n</skill>")]),
    ):
        tape.relaunch()
        ask(tape, family, history)
    items = tape.fold().items
    assert [item["skill"] for item in items if item["skill"]] == ["notes", "tidy", "lint"]
    assert not any(item["tool"] for item in items)


# Titles


@pytest.mark.parametrize(
    ("first", "title"),
    [
        ("Fix  the\ncart.", "Fix the cart."),
        ("word " * 50, "word " * 16),
        ("Why is <recommended_plugins> sent?", "Why is <recommended_plugins> sent?"),
        ("<div> is not closed", "<div> is not closed"),
        ("<recommended_plugins>\n- one\n</recommended_plugins>", "Second."),
        ("<recommended_plugins>Here are some", "Second."),
        ("<brand_new>\nsomething", "Second."),
        ('<brand_new kind="x">\r\nsomething', "Second."),
        ("# AGENTS.md instructions for /shop\nBe good.", "Second."),
    ],
)
def test_the_title_is_the_first_prompt_that_does_not_look_injected(first, title):
    history = [{"role": "developer", "content": "Rules."}, user(first), user("Second.")]
    assert one_call(history=history).sessions[0]["title"] == title


def test_text_that_the_client_labels_as_typed_makes_a_title_whatever_its_tags():
    def labelled(text, label):
        return user(text) | {"internal_chat_message_metadata_passthrough": {"content_item_kinds": [label]}}

    tables = one_call(history=[labelled("Plain.", "plugins.note"), labelled("<task>\nFix it.", "user.text")])
    assert (tables.sessions[0]["title"], tables.texts("prompt")) == ("<task> Fix it.", ["<task>\nFix it."])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("family", ["anthropic", "responses"])
def test_a_generated_title_wins_and_its_cost_is_the_sessions(family, order):
    marks = {
        "anthropic": [("header", "session-id", "s"), ("header", "x-claude-code-request-class", "auxiliary")],
        "responses": [("header", "session-id", "hidden"), ("turn", "thread_source", "thread_title")],
    }
    tape = Tape()
    for prompt, answer, options in (
        ("Make a title.\nUser prompt:\nFix it.", '{"title": "Cart repair"}', said(*marks[family])),
        ("Fix it.", "Fixed.", said(("header", "session-id", "s"))),
    )[::order]:
        ask(tape, family, prompt, answer, **options)
    tables = tape.fold()
    (session,) = queries.sessions(tables.db, queries.Filter(), 10)
    assert (session["id"], session["title"], session["calls"]) == ("s", "Cart repair", 2)
    assert tables.texts("prompt", "assistant") == ["Fix it.", "Fixed."]


# Calls


@each_family
def test_context_is_split_per_message_and_scaled_to_the_reported_input(family):
    tape, system = Tape(), "s" * 400
    tools = [{"name": "t" * (200 - len('[{"name":""}]'))}]
    history = [{"role": "system", "content": system}] * (family == "chat") + [user("p" * 100)]
    fields = {"anthropic": {"system": system}, "responses": {"instructions": system}, "chat": {}}[family]
    ask(tape, family, history, "a" * 250, tools=tools, **fields)
    history += [{"role": "assistant", "content": "a" * 250}, user("q" * 50)]
    ask(tape, family, history, tools=tools, **fields)
    tables = tape.fold()
    first, second = (queries.context(tables.db, call["response_id"], None) for call in tables.calls)
    assert [(part["kind"], part["tokens"]) for part in second] == [
        ("system", 2000),
        ("tools", 1000),
        ("prompt", 500),
        ("assistant", 1250),
        ("prompt", 250),
    ]
    assert [part["tokens"] for part in first] == [2857, 1428, 715]  # nothing is lost in rounding


def test_a_chained_call_has_read_its_whole_chain_and_the_encrypted_reasoning():
    tape, first = Tape(), bill("responses")
    ask(tape, "responses", "One.", Reply("Yes.", reasoning="Hm."), billed=first)
    ask(tape, "responses", "Two.", previous_response_id=first["response_id"])
    tables = tape.fold()
    _, _, *parts = queries.context(tables.db, tables.calls[1]["id"], None)
    assert [part["text"] for part in parts] == ["One.", "Hm.", "Yes.", "Two."]
    assert sum(part["tokens"] for part in parts) == 5000
    assert parts[1]["tokens"] > 4000


@pytest.mark.parametrize(
    ("family", "details"),
    [
        ("anthropic", {"output_tokens_details": {"thinking_tokens": 30}}),
        ("responses", {"output_tokens_details": {"reasoning_tokens": 30}}),
        ("chat", {"completion_tokens_details": {"reasoning_tokens": 30}}),
    ],
)
def test_reasoning_tokens_and_the_providers_own_usage_are_kept(family, details):
    tape, answer = Tape(), whole(family, "Hi.")
    answer["usage"] |= details | {"novel": {"count": 7}}
    tape.exchange(URLS[family], request(family, "Go."), answer)
    (call,) = tape.fold().calls
    assert (call["reasoning_tokens"], call["output_tokens"], call["usage"]) == (30, 90, answer["usage"])


@pytest.mark.parametrize(("family", "first_delta"), [("anthropic", 4), ("responses", 3)])
def test_time_to_first_token_is_that_of_the_first_output(family, first_delta):
    (call,) = one_call(family).calls  # on a tape, one event comes each millisecond
    assert (call["first_token_ms"], call["duration_ms"]) == (first_delta, 1000)


@pytest.mark.parametrize(
    ("family", "ending", "status", "stop_reason"),
    [
        ("anthropic", {}, "completed", "end_turn"),
        ("anthropic", {"stop_reason": "refusal"}, "completed", "refusal"),
        ("anthropic", {"stop_reason": "max_tokens"}, "incomplete", "max_tokens"),
        ("responses", {}, "completed", "completed"),
        ("responses", {"status": "incomplete", "incomplete_details": {"reason": "cap"}}, "incomplete", "cap"),
        ("chat", {}, "completed", "stop"),
        ("chat", {"choices": [{"message": {}, "finish_reason": "length"}]}, "incomplete", "length"),
    ],
)
def test_stop_reasons(family, ending, status, stop_reason):
    tape = Tape()
    tape.exchange(URLS[family], request(family, "Go."), whole(family, "Hi.") | ending)
    assert [(call["status"], call["stop_reason"]) for call in tape.fold().calls] == [(status, stop_reason)]


@each_family
def test_a_refusal_keeps_its_error_and_its_rate_limit_readings(family):
    limits = {
        "anthropic-ratelimit-unified-5h-utilization": "1.0",
        "x-ratelimit-remaining-tokens": "0",
        "x-codex-primary-used-percent": "100",
        "retry-after": "7",
    }
    tape, error = Tape(), {"type": "error", "error": {"message": "Slow down."}}
    tape.exchange(URLS[family], request(family, "Go."), error, (), limits | {"request-id": "r"}, status=429)
    (call,) = tape.fold().calls
    assert (call["status"], call["error"], call["rate_limits"]) == ("failed", "Slow down.", limits)
    assert (call["cost_usd"], call["first_token_ms"]) == (0, None)


def test_preambles_are_stored_once_per_version_ignoring_nonces():
    tape = Tape()
    for nonce, (rules, tool) in enumerate([("Be brief.", "a")] * 3 + [("Be kind.", "a"), ("Be brief.", "b")]):
        cached = {"cache_control": {"type": "ephemeral"}} if nonce % 2 else {}
        billing = f"x-anthropic-billing-header: cc_version=2.1.358.{nonce}; cch={nonce};"
        system = [{"type": "text", "text": billing}, {"type": "text", "text": rules} | cached]
        body = request("anthropic", "Go.", system=system, tools=[{"name": tool} | cached])
        tape.exchange(MESSAGES_URL, body, whole("anthropic", "Hi."), {"session-id": f"s{nonce // 2}"})
    tables = tape.fold()
    text = {row["id"]: row["text"] for row in tables.preambles}
    assert sorted(text.values()) == ["Be brief.", "Be kind.", '[{"name":"a"}]', '[{"name":"b"}]']
    assert [text[call["system_id"]] for call in tables.calls] == ["Be brief."] * 3 + ["Be kind.", "Be brief."]


# Totals


@pytest.mark.parametrize("login", [{"chatgpt-account-id": "a"}, {"authorization": "Bearer sk-ant-oat01-x"}])
def test_every_total_says_what_is_notional_and_how_many_calls_it_lacks(login):
    tape = Tape()
    ask(tape, "responses", "One.", headers={"authorization": "Bearer an-api-key"})
    ask(tape, "responses", "Two.", headers=login)
    ask(tape, "responses", "Three.", billed=bill("responses", model="unheard-of"))
    tables, everything = tape.fold(), queries.Filter()
    cost = Decimal("0.00485")
    assert [(c["cost_usd"], c["subscription"]) for c in tables.calls] == [
        (cost, False),
        (cost, True),
        (None, False),
    ]
    totals = [queries.usage(tables.db, group, everything) for group in queries.GROUPS]
    totals += [queries.sessions(tables.db, everything, 10), [queries.find_session(tables.db, "latest", None)]]
    for rows in totals:
        sums = [
            sum(row[name] for row in rows) for name in ("calls", "cost_usd", "notional_usd", "unpriced_calls")
        ]
        assert sums == [3, 2 * cost, cost, 1]
