"""Usage-only, pause and exclusion, through the real writer and the real stages."""

import dataclasses
import json
import os
import subprocess
import time
import uuid

import pytest
from desk import Launch, readable, records, spooled, status
from dialects import URLS, ask, bill, replayed, request, result, streamed, user, whole
from fake_provider import Reply, ToolCall
from tape import USER, Tape, fold

from turnlog.proxy_edge import privacy, recorder
from turnlog.proxy_edge.gaps import GapNote
from turnlog.proxy_edge.gate import Gate
from turnlog.proxy_edge.observed import Observed
from turnlog.proxy_edge.privacy import Privacy
from turnlog.proxy_edge.provenance import look_around
from turnlog.proxy_edge.writer import Writer
from turnlog.topics.errors import UserError
from turnlog.topics.settings import Settings

families = pytest.mark.parametrize("family", URLS)
PRIVATE = "walrus"
CODEX = {"user-agent": "codex_cli_rs/0.150.0"}
SAME = """response_id model status http_status stop_reason usage service_tier speed region session_id purpose
    input_tokens output_tokens cache_read_tokens cache_write_5m_tokens cache_write_1h_tokens reasoning_tokens
    web_searches cost_usd rate_limits subscription client thread_id""".split()


class Home(Tape):
    """A tape whose exchanges happen now, and pass through a launch's writer into a spool."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.during = folder, lambda: None
        self.launch()

    def launch(self, directory=None, program="test", **variables):
        home = {"TURNLOG_HOME": str(self.folder / "home"), "TURNLOG_USER": USER}
        self.settings = Settings(home | variables)
        self.privacy = Privacy(self.settings)
        note = GapNote(self.settings, uuid.uuid4().hex)
        directory = str(directory or self.folder)
        gate = Gate(self.settings, program, [directory])
        self.writer = Writer(self.settings, note, gate, program, directory, time.time())

    def record(self, seen):
        started = time.time()
        self.during()
        self.writer.exchange(self.reader.read(dataclasses.replace(seen, started=started, ended=time.time())))
        return []

    def say(self, session, history="Hello.", reply="Hi.", family="anthropic", headers=(), **fields):
        """How much of the exchange was recorded."""
        before = len(self.exchanges())
        ask(self, family, history, reply, {"session-id": session, **dict(headers)}, **fields)
        added = self.exchanges()[before:]
        return (added[0].omitted or "full") if added else "nothing"

    def say_in_a_pause(self, *words, **options):
        self.privacy.pause()
        assert self.say(*words, **options) == "nothing"
        self.privacy.resume()
        self.launch()

    def exchanges(self):
        return [record for _, record, *_ in records(spooled(self.settings)) if record.kind == "exchange"]

    def everything(self):
        files = b"".join(path.read_bytes() for path in self.settings.home.rglob("*") if path.is_file())
        return readable(spooled(self.settings)) + files.decode("latin-1")


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def busy_reply():
    return Reply(f"The {PRIVATE}.", [ToolCall(f"find_{PRIVATE}", {"query": PRIVATE})], f"A {PRIVATE}?")


def both_ways(*exchange, **options):
    """The call that a usage-only record gives, once it is seen to hold no text and to equal a full one's."""
    full, reduced = Tape(), Tape()
    reduced.record = lambda seen: reduced.capture.plain(reduced.reader.read(seen), reduced.provenance, True)
    for tape in (full, reduced):
        tape.exchange(*exchange, **options)
    assert PRIVATE in readable(full.messages) and PRIVATE not in readable(reduced.messages)
    (expected,), (call,) = full.fold().calls, (tables := reduced.fold()).calls
    assert {name: call[name] for name in SAME} == {name: expected[name] for name in SAME}
    assert (tables.items, tables.dead_letters) == ([], [])
    return call


@families
@pytest.mark.parametrize("answer", [streamed, whole])
def test_usage_only_gives_the_same_call_with_no_text(family, answer):
    body = request(family, PRIVATE, tools=[{"name": PRIVATE}], metadata={"session_id": "s", "note": PRIVATE})
    body |= dict.fromkeys(("system", "instructions", "user", "a_new_field", PRIVATE), PRIVATE)
    call = both_ways(URLS[family], body, answer(family, busy_reply()))
    assert (call["status"], call["output_tokens"], call["session_id"]) == ("completed", 90, "s")


def test_usage_only_keeps_a_sockets_subagent_tier_and_searches():
    turn = {"thread_id": "child", "parent_thread_id": "s", "agent_name": PRIVATE, "workspaces": {PRIVATE: {}}}
    metadata = {"session_id": "s", "x-codex-turn-metadata": json.dumps(turn)}
    body = request("responses", PRIVATE, type="response.create", client_metadata=metadata)
    *events, last = streamed("responses", busy_reply())
    for action in ("search", "open_page", "search"):
        item = {"type": "web_search_call", "action": {"type": action, "query": PRIVATE}}
        events += [{"type": "response.output_item.done", "item": item}] * 2
    events.append({"type": "codex.rate_limits", "plan_type": "pro", "rate_limits": {"used_percent": 4.5}})
    last["response"] |= {"service_tier": "priority", "instructions": PRIVATE}
    headers = CODEX | {"x-codex-turn-metadata": json.dumps(turn)}
    call = both_ways(URLS["responses"], body, [*events, last], headers, socket="w", status=101)
    assert (call["web_searches"], call["service_tier"]) == (4, "priority")


def test_usage_only_keeps_anthropics_subagent_and_server_tools():
    events = streamed("anthropic", busy_reply(), bill("anthropic", cache_write_1h_tokens=7))
    events[-2]["usage"] |= {"server_tool_use": {"web_search_requests": 2}, "speed": "fast"}
    events[-2]["delta"]["stop_sequence"] = PRIVATE
    headers = {"x-claude-code-agent-id": "a1", "x-claude-code-prev-tool-durations": f"{PRIVATE}=2"}
    call = both_ways(URLS["anthropic"], request("anthropic", PRIVATE), events, headers)
    assert (call["web_searches"], call["speed"], call["cache_write_1h_tokens"]) == (2, "fast", 7)


@pytest.mark.parametrize(
    ("family", "answer", "http_status", "error"),
    [
        ("anthropic", {"type": "error", "error": {"type": "too_long", "message": PRIVATE}}, 400, "too_long"),
        ("anthropic", [{"type": "error", "error": {"type": "busy", "message": PRIVATE}}], 200, "busy"),
        ("responses", [{"type": "error", "code": "busy", "message": PRIVATE}], 200, "busy"),
        (
            "responses",
            [{"type": "response.failed", "response": {"error": {"message": PRIVATE}}}],
            200,
            "error",
        ),
        ("responses", {"detail": PRIVATE}, 400, "error"),
        ("chat", {"error": PRIVATE}, 400, "error"),
        ("chat", f"<html>{PRIVATE}</html>".encode(), 502, None),
    ],
)
def test_usage_only_keeps_an_errors_code_and_not_its_message(family, answer, http_status, error):
    call = both_ways(URLS[family], request(family, "Hello."), answer, status=http_status)
    assert (call["status"], call["error"]) == ("failed", error)


def test_a_session_stays_usage_only_when_the_setting_is_gone(home):
    home.launch(TURNLOG_USAGE_ONLY="1")
    assert home.say("s", PRIVATE) == "usage_only"
    home.launch()
    assert (home.say("s", PRIVATE), home.say("other")) == ("usage_only", "full")
    assert PRIVATE not in home.everything()
    assert {row["id"] for row in fold([spooled(home.settings)]).sessions} == {"s", "other"}


def test_pause_acts_at_once_on_a_running_launch(embedded):
    with Launch(embedded) as launch:
        launch.ask("Before.", session="touched")
        embedded.wait_for_rows("calls", 1)
        assert "Capture is paused" in embedded.run("pause").stdout
        assert "already" in embedded.run("pause").stdout and status(embedded)["paused"]
        launch.ask(PRIVATE, session="touched")
        assert "Capture is on" in embedded.run("resume").stdout
        assert "not paused" in embedded.run("resume").stdout
        launch.ask(PRIVATE, session="touched")
        launch.ask("After.", session="new")
        assert launch.finish() == ["turnlog: exchanges during `turnlog pause` were not recorded"]
    prompts = [row["text"] for row in embedded.export("items") if row["kind"] == "prompt"]
    assert (sorted(prompts), len(embedded.export("calls"))) == (["After.", "Before."], 3)
    assert embedded.export("launches")[0]["gaps"] == 0


def test_a_pause_that_begins_and_ends_inside_an_exchange_covers_it(home):
    home.during = lambda: (home.privacy.pause(), home.privacy.resume())
    assert home.say("s") == "nothing"


@families
@pytest.mark.parametrize("reply", [busy_reply, lambda: Reply("OK.")], ids=["tools", "short answer"])
def test_a_fork_of_a_paused_session_is_usage_only_and_so_is_its_fork(home, family, reply):
    home.say_in_a_pause("origin", PRIVATE, reply := reply(), family)
    history = [user(PRIVATE), *replayed(family, reply), user("Go on.")]
    later = busy_reply()
    assert home.say("fork", history, later, family) == "usage_only"
    home.launch()
    assert home.say("fork-of-fork", [user("…"), *replayed(family, later)], family=family) == "usage_only"
    assert home.say("unrelated", [user("Hi."), *replayed(family, Reply("OK.")), user("Go on.")]) == "full"
    assert PRIVATE not in home.everything()


@families
def test_a_tool_result_that_was_sent_in_a_pause_marks_a_fork(home, family):
    reply = Reply("", [ToolCall("look", {})])
    assert home.say("origin", "Look.", reply, family) == "full"
    history = [user("Look."), *replayed(family, reply), result(family, reply.tool_calls[0].id, PRIVATE)]
    home.say_in_a_pause("origin", history, "", family)
    assert home.say("fork", history, family=family) == "usage_only"


def test_a_prompt_that_got_no_answer_marks_a_fork_and_a_probe_marks_nothing(home):
    home.privacy.pause()
    for prompt in (PRIVATE, "quota"):
        home.exchange(URLS["anthropic"], request("anthropic", prompt), b"", {"session-id": "s"}, status=529)
    home.privacy.resume()
    merged = [user([{"type": "text", "text": text} for text in (PRIVATE + "\n", "Try again.")])]
    assert (home.say("fork", merged), home.say("other", "quota")) == ("usage_only", "full")


@pytest.mark.parametrize(
    ("family", "answer", "preamble"),
    [
        (
            "anthropic",
            "<analysis>A line that is far longer than the rest.</analysis>\n<summary>{}</summary>",
            "This session is being continued from a previous conversation.\n\nSummary:\n",
        ),
        ("responses", "{}", "Another language model started to solve this problem.\n"),
    ],
)
def test_a_summary_of_a_private_session_marks_the_session_that_holds_it(home, family, answer, preamble):
    home.say_in_a_pause("origin", PRIVATE)
    summary = f"1. Request:\n   About a {PRIVATE}."
    assert home.say("origin", "Summarize.", answer.format(summary), family) == "usage_only"
    assert home.say("fork", preamble + summary, family=family) == "usage_only"
    assert home.say("other", preamble + "1. Request:\n   About a shop.", family=family) == "full"


@families
def test_a_task_that_a_private_session_hands_on_marks_its_taker(home, family):
    task = f"Find out all that there is to know about the {PRIVATE}."
    home.say_in_a_pause("origin", "Go.", Reply("", [ToolCall("Agent", {"prompt": task})]), family)
    assert home.say("child", f"Your task:\n{task}", family=family) == "usage_only"


def test_a_session_that_names_a_private_one_is_usage_only(home):
    billed = bill("responses", response_id="resp_" + "7" * 30)
    home.say_in_a_pause("origin", family="responses", billed=billed)
    forked = {"x-codex-turn-metadata": json.dumps({"forked_from_thread_id": "origin"})}
    assert home.say("a", headers={"x-codex-parent-thread-id": "origin"}) == "usage_only"
    assert home.say("b", headers=forked) == "usage_only"
    assert home.say("c", family="responses", previous_response_id=billed["response_id"]) == "usage_only"


def test_codexs_title_thread_is_usage_only_beside_a_private_session(home):
    title = {"x-codex-turn-metadata": json.dumps({"thread_source": "thread_title"})}
    home.say_in_a_pause("origin")
    assert home.say("title-1", "User prompt:\nA shop.", "Shop", headers=title) == "full"
    assert home.say("origin", PRIVATE) == "usage_only"
    assert home.say("title-2", f"User prompt:\n{PRIVATE}", headers=title) == "usage_only"


def test_what_every_session_holds_marks_none(home):
    rule = "Always run the whole test suite before you commit anything."
    history = [user(f"<system-reminder>\n{rule}\n</system-reminder>"), user("Continue.")]
    home.say_in_a_pause("origin", history, rule)
    assert home.say("other", [*history, {"role": "assistant", "content": "Done."}, user("Yes.")]) == "full"


def test_a_forgotten_session_is_never_recorded_again(home):
    home.privacy.withhold("gone")
    assert (home.say("gone"), home.say("other", "Hi.")) == ("nothing", "full")


def test_state_that_cannot_be_read_stops_capture(home):
    home.privacy.pause()
    (home.settings.home / privacy.FILE).write_text("damaged" * 100)
    recording = recorder.Recorder(home.settings, "test")
    recording.submit(Observed("POST", URLS["chat"], [], time.time(), [b"{}"]))
    line = recording.close(0)
    assert privacy.FILE in line and line.endswith("exchanges not recorded: 1")
    assert home.exchanges() == []


def test_a_private_session_that_cannot_be_noted_makes_all_usage_only(home, monkeypatch):
    monkeypatch.setattr(privacy, "LOCK_WAIT_S", 0)
    home.privacy.pause()
    with home.privacy._open() as db:
        db.execute("BEGIN IMMEDIATE")
        assert home.say("s") == "nothing"
    home.privacy.resume()
    home.launch()
    assert home.say("s") == "usage_only"
    assert privacy.UNSAVED in home.writer.notice


def test_a_request_that_cannot_be_checked_is_usage_only_once_anything_is_private(home):
    home.say_in_a_pause("origin")
    headers = {"session-id": "s", "content-encoding": "unheard-of"}
    home.exchange(URLS["anthropic"], b"?", streamed("anthropic", PRIVATE), headers)
    assert [record.omitted for record in home.exchanges()] == ["usage_only"]


def test_an_excluded_directory_leaves_no_trace(embedded):
    (inside := embedded.folder / PRIVATE / "deep").mkdir(parents=True)
    with Launch(embedded, cwd=inside, TURNLOG_EXCLUDE=f"~/{PRIVATE}") as launch:
        launch.ask("Hello.")
        assert launch.finish() == ["turnlog: exchanges in an excluded directory were not recorded"]
    assert [path.name for path in embedded.home.rglob("*")] == [privacy.FILE]
    assert Privacy(Settings(embedded.env)).level("one") == "usage_only"


@pytest.mark.parametrize(
    ("excluded", "launched", "level"),
    [("real", "link/sub", "nothing"), ("link", "real/sub", "nothing"), ("real", "real-2", "full")],
)
def test_exclusion_follows_links_and_respects_names(home, excluded, launched, level):
    for name in ("real/sub", "real-2"):
        (home.folder / name).mkdir(parents=True)
    (home.folder / "link").symlink_to(home.folder / "real")
    home.launch(home.folder / launched, TURNLOG_EXCLUDE=str(home.folder / excluded))
    assert home.say("s") == level


@pytest.mark.parametrize(
    "naming",
    [
        lambda path: {"history": f"<environment_context>\n  <cwd>{path}</cwd>\n</environment_context>"},
        lambda path: {"history": f"# Environment\n - Primary working directory: {path}\n - Shell: sh"},
        lambda path: {"system": f"<env>\nWorking directory: {path}\n</env>"},
        lambda path: {"metadata": {"cwd": path}},
        lambda path: {"headers": {"x-codex-turn-metadata": json.dumps({"workspaces": {path: {}}})}},
    ],
)
def test_the_directory_that_a_request_names_is_excluded_too(home, naming):
    home.launch(TURNLOG_EXCLUDE=(folder := str(home.folder / "café noir")))
    assert home.say("in", **naming(os.path.join(folder, "sub"))) == "nothing"
    assert home.say("in") == "usage_only"
    assert home.say("out", **naming(folder + "2")) == "full"


def test_a_prompt_is_withheld_until_a_client_says_where_it_works(home):
    home.launch(TURNLOG_EXCLUDE=str(home.folder / "secret"))
    assert home.say("s", f"Make a title for: {PRIVATE}", headers=CODEX) == "usage_only"
    assert home.say("s", headers=CODEX, metadata={"cwd": str(home.folder)}) == "full"
    assert home.say("s", headers=CODEX) == "full"


def test_a_relative_exclusion_is_refused(home):
    with pytest.raises(UserError, match="must be an absolute path"):
        home.launch(TURNLOG_EXCLUDE="secret")


def git(folder, *words):
    identity = ["-c", "user.name=Dev", "-c", "user.email=dev@example.com"]
    subprocess.run(["git", *identity, "-C", folder, *words], check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "no config"))
    git(tmp_path, "init", "acme")
    git(tmp_path / "acme", "commit", "--allow-empty", "-m", "Start")
    return tmp_path / "acme"


@pytest.mark.parametrize(
    ("excluded", "used", "level"),
    [("", "", "nothing"), ("", "a/b", "nothing"), ("a", "a/b", "nothing"), ("a", "", "full")],
)
def test_a_linked_worktree_is_excluded_with_its_repository(home, repository, excluded, used, level):
    linked, variables = home.folder / "linked", {"TURNLOG_EXCLUDE": str(repository / excluded)}
    home.launch(**variables)
    assert home.say("before", f"<cwd>{linked / used}</cwd>") == "full"
    git(repository, "worktree", "add", linked)
    (linked / "a/b").mkdir(parents=True)
    assert home.say("named", f"<cwd>{linked / used}</cwd>", family="responses") == level
    home.launch(linked / used, **variables)
    assert home.say("launched") == level


@pytest.mark.parametrize(
    ("name", "sent"), [("R&D", "R&amp;D"), ("Al's", "Al&apos;s"), ("a&amp;b", "a&amp;b")]
)
def test_a_directory_is_excluded_with_or_without_xml_escapes(home, name, sent):
    home.launch(TURNLOG_EXCLUDE=str(home.folder / name))
    assert home.say("s", f"<cwd>{home.folder / sent}</cwd>", family="responses") == "nothing"


@families
def test_a_mention_of_an_excluded_directory_in_a_tool_result_excludes_nothing(home, family):
    home.launch(TURNLOG_EXCLUDE=(folder := str(home.folder / "secret")))
    mention = f"Working directory: {folder}\n<cwd>{folder}</cwd>"
    reply = Reply(mention, [ToolCall("read", {}, "call_1")])
    history = [user("Look."), *replayed(family, reply), result(family, reply.tool_calls[0].id, mention)]
    assert home.say("s", history, family=family) == "full"
    assert home.say("s", [*history, user(mention)], family=family) == "nothing"


@pytest.mark.parametrize("sign", "/[]?#@")
def test_no_password_of_a_remote_is_kept(home, repository, sign):
    git(repository, "remote", "add", "origin", f"https://ada:a{sign}{PRIVATE}@git.test/a.git?t={PRIVATE}")
    assert look_around(home.settings, "id", str(repository), str).git_remote == "https://git.test/a.git"


def test_a_directory_that_git_cannot_take_has_no_repository(home):
    assert look_around(home.settings, "id", "a\0b", str).git_root is None


@pytest.mark.parametrize("setting", ['redact = ["("]', 'exclude = ["relative"]'])
def test_a_launch_that_cannot_record_still_notes_a_pause(home, setting):
    home.privacy.pause()
    (config := home.settings.home / "config.toml").write_text(setting)
    home_only = Settings({"TURNLOG_HOME": str(home.settings.home), "TURNLOG_USER": USER})
    recording, now = recorder.Recorder(home_only, "test"), time.time()
    recording.submit(Observed("POST", URLS["chat"], [("session-id", "s")], now, [b"{}"], ended=now))
    assert recording.close(0).endswith("exchanges not recorded: 1")
    config.unlink()
    home.privacy.resume()
    assert (home.say("s"), home.say("other")) == ("usage_only", "full")
