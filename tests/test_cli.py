"""The query commands, on SQLite and PostgreSQL. Most run in this process, which saves its start-up."""

import base64
import contextlib
import json
import re
import socket
import subprocess
import sys
import unicodedata
from datetime import datetime

import pytest
from dialects import ask, bill, replayed, request, result, streamed, user
from fake_provider import Reply, ToolCall
from harness import Turnlog
from reporting import KINDS, run, store_of
from tape import MESSAGES_URL, USER, Tape, fold, sse

from turnlog.cli.main import TABLES
from turnlog.proxy_edge.spool import Spool
from turnlog.sinks.database import open_embedded
from turnlog.sinks.queries import GROUPS
from turnlog.topics import VERSION
from turnlog.topics.settings import Settings

OTHER, ODD = "other@example.com", "odd\x9b@example.com"
HOSTILE = "a\x1b[2Jb\x1b]52;c;eA==\x07c\rd\x9b1me\u202ef\u2028g\x08\x7f"
BODIES = [
    b'{\n  "model": "m",\r\n  "messages": [{"role": "user", "content": "\\u00e9 \xc3\xa9 %b"}]\n}\n' % text
    for text in (b"one", b"two \\u0000\\ud800", b"three \xff")
]


def tapes():
    """Three users: one with two sessions on two days, one with odd bodies, and one with hostile text."""
    tape = Tape(git_root="/shop", git_remote="git@github.com:acme/shop.git", git_branch="main")
    cart, reply = {"session-id": "cart-1"}, Reply("Asking.", [ToolCall("Agent", {"prompt": "Count."})])
    first = bill("anthropic", response_id="msg_first")
    ask(tape, "anthropic", "Fix the cart.", reply, cart, first, system="Be brief, always.", mood="calm")
    ask(tape, "anthropic", "Count.", "Two.", cart | {"x-claude-code-agent-id": "a"})
    history = [user("Fix the cart."), *replayed("anthropic", reply)]
    history += [
        result("anthropic", reply.tool_calls[0].id, "x" * 300),
        {"role": "system", "content": "A note."},
    ]
    ask(tape, "anthropic", history, "Fixed.\nTruly.", cart)
    tape.now += 86400
    tape.relaunch(directory="/notes")
    ask(tape, "responses", "Plan.", "No.", {"session-id": "cart-2", "chatgpt-account-id": "a"})
    unknown = bill("responses", model="unheard-of")
    ask(tape, "responses", "Replan.", "Yes.", {"session-id": "cart-2"}, unknown)

    other = Tape(OTHER)
    for body in BODIES:
        other.exchange(f"{MESSAGES_URL}?beta=true", body, ANSWER, cart, {"content-type": "text/event-stream"})
    other.exchange(MESSAGES_URL, b"{", b"\xff\xfe", cart, status=400)

    odd = Tape(ODD, directory=HOSTILE, git_root=HOSTILE, git_branch=HOSTILE)
    marks = {"session-id": "cart-1", "user-agent": HOSTILE}
    billed = bill("anthropic", model=HOSTILE, response_id="msg_odd")
    ask(odd, "anthropic", HOSTILE, Reply(HOSTILE, [ToolCall(HOSTILE, {})]), marks, billed)
    odd.exchange(MESSAGES_URL, request("anthropic", HOSTILE), {"error": HOSTILE}, marks, status=500)
    return [tape.messages, other.messages, odd.messages, [b"no record"]]


ANSWER = sse(streamed("anthropic", "Yes."))


@pytest.fixture(scope="module", params=KINDS)
def turnlog(request, tmp_path_factory):
    """Runs a command on a database with the tapes in it."""
    with store_of(request, tmp_path_factory.mktemp("home")) as store:
        fold(tapes(), db=store.db)
        yield store


@pytest.fixture
def fresh(tmp_path):
    """Runs a command with an empty home. Keywords become environment variables."""
    return lambda *words, **variables: run(*words, **{"TURNLOG_HOME": str(tmp_path)} | variables)


def test_sessions_lists_the_latest_first_with_totals(turnlog):
    lines = turnlog("sessions", "--user", USER).lines
    assert [re.sub(" (idle|running|inactive) ", " ", line) for line in lines] == [  # it depends on the clock
        "SESSION LAST (UTC) STATE USER CLIENT PLACE CALLS COST UNPRICED TITLE",
        f"cart-2 2027-01-03 08:53 {USER} - /notes 2 ~$0.0048 1 Plan.",
        f"cart-1 2027-01-02 08:53 {USER} - github.com/acme/shop 3 $0.0166 0 Fix the cart.",
        "~ includes notional cost: subscription traffic at API prices.",
    ]


@pytest.mark.parametrize(
    ("words", "listed"),
    [
        (["--limit", "1"], ["cart-2"]),
        (["--since", "2027-01-03"], ["cart-2"]),
        (["--until", "2027-01-03"], ["cart-1"]),
        (["--until", "2027-01-03T09:00+01:00"], ["cart-1"]),
        (["--since", "2028-01-01"], []),
    ],
)
def test_sessions_filters(turnlog, words, listed):
    assert [row["id"] for row in turnlog("sessions", "--json", "--user", USER, *words).rows] == listed


def test_show_prints_each_turn_once_with_its_cost(turnlog):
    cost = "[$0.0056, claude-sonnet-4-6, 5,000 in (4,000 cached), 90 out]"
    assert turnlog("show", "cart-1", "--user", USER).lines == [
        "Session cart-1",
        f"2027-01-02 08:53 UTC {USER} github.com/acme/shop on main",
        "user Fix the cart.",
        "assistant Asking.",
        'tool Agent {"prompt":"Count."}',
        cost,
        "| -- subagent: unnamed",
        "| task Count.",
        "| assistant Two.",
        f"| {cost}",
        f"result {'x' * 97}...",
        "assistant Fixed.",
        "Truly.",
        cost,
        "Total $0.0166 for 3 calls",
    ]


def test_show_in_full_and_as_json(turnlog):
    shown = turnlog("show", "cart-1", "--user", USER, "--full")
    assert {f"result {'x' * 300}", "context A note."} < set(shown.lines)
    assert "msg_first" in shown.out
    (session,) = turnlog("show", "cart-1", "--user", USER, "--json").rows
    assert [len(session[table]) for table in ("threads", "items", "calls")] == [2, 8, 3]
    assert session["cost_usd"] == 0.01665


def test_show_defaults_to_the_latest_and_says_what_its_total_lacks(turnlog):
    shown = turnlog("show")
    assert shown.lines[0] == "Session cart-2"
    assert "[$0.0048, notional, gpt-5.4" in shown.out
    assert "[unpriced: " in shown.out
    assert shown.lines[-3:] == [
        "Total $0.0048 for 2 calls",
        "The cost lacks 1 unpriced call; `turnlog export calls` says why.",
        "$0.0048 of the cost is notional: subscription traffic at API prices.",
    ]


def test_usage_totals_by_day(turnlog):
    assert turnlog("usage", "--user", USER).lines == [
        "DAY (UTC) CALLS INPUT CACHE READ CACHE WRITE OUTPUT COST UNPRICED",
        "2027-01-02 3 3,000 12,000 0 270 $0.0166 0",
        "2027-01-03 2 2,000 8,000 0 180 ~$0.0048 1",
        "total 5 5,000 20,000 0 450 ~$0.0215 1",
        "The cost lacks 1 unpriced call; `turnlog export calls` says why.",
        "$0.0048 of the cost is notional: subscription traffic at API prices.",
    ]


def test_usage_by_each_group(turnlog):
    expected = {
        "day": {"2027-01-02": 3, "2027-01-03": 2},
        "user": {USER: 5},
        "model": {"claude-sonnet-4-6": 3, "gpt-5.4": 1, "unheard-of": 1},
        "repository": {"github.com/acme/shop": 3, None: 2},
        "branch": {"main": 3, None: 2},
        "client": {None: 5},
        "session": {"cart-1": 3, "cart-2": 2},
        "purpose": {"turn": 5},
        "team": {None: 5},
        "label": {None: 5},
        "skill": {None: 5},
        "tool": {None: 4, "Agent": 1},
    }
    for group in GROUPS:
        rows = turnlog("usage", "--by", group, "--user", USER, "--json").rows
        assert [(row[group], row["calls"]) for row in rows] == list(expected[group].items())


def test_context_breaks_a_call_down(turnlog):
    assert turnlog("context", "msg_first").lines == [
        "TOKENS PART TEXT",
        "2,833 system -",
        "0 tools -",
        "2,167 prompt Fix the cart.",
        "5,000 total -",
    ]
    assert [row["tokens"] for row in turnlog("context", "msg_first", "--json").rows] == [2833, 0, 2167]
    (failed,) = (call for call in turnlog("export", "calls", "--user", ODD).rows if call["error"])
    assert turnlog("context", failed["id"]).refuses("that call has no breakdown")


def test_export_prints_each_table(turnlog):
    counts = {"sessions": 2, "threads": 3, "items": 12, "calls": 5, "preambles": 1, "drift": 1}
    for table in set(TABLES) - {"har"}:
        rows = turnlog("export", table, "--user", USER).rows
        assert [row["user_id"] for row in rows] == [USER] * counts.get(table, 0), table
    call = turnlog("export", "calls", "--user", USER).rows[0]
    assert (call["cost_usd"], call["started_at"]) == (0.00555, "2027-01-02T08:53:20+00:00")
    assert (call["subscription"], call["usage"]["service_tier"], call["steps"]) == (False, "standard", [])
    assert {row["user_id"] for row in turnlog("export", "dead_letters").rows} == {OTHER, None}


MESSAGE = {"httpVersion": str, "cookies": list, "headers": list, "headersSize": int, "bodySize": int}
HAR_ENTRY = {  # what HAR 1.2 requires
    "startedDateTime": str,
    "time": int | float,
    "request": MESSAGE | {"method": str, "url": str, "queryString": list, "postData": {"mimeType": str}},
    "response": MESSAGE
    | {"status": int, "statusText": str, "redirectURL": str, "content": {"size": int, "mimeType": str}},
    "cache": {},
    "timings": dict.fromkeys(("send", "wait", "receive"), int | float),
}


def check_har(value, shape):
    if not isinstance(shape, dict):
        assert isinstance(value, shape)
        return
    for name, inner in shape.items():
        check_har(value[name], inner)
    assert all(name.startswith("_") for name in value.keys() - shape.keys() - {"comment", "text", "encoding"})


def test_export_har_is_valid_and_has_the_exact_bodies(turnlog):
    def body(content, field):
        return (
            base64.b64decode(content["text"]) if content.get(field) == "base64" else content["text"].encode()
        )

    log = json.loads(turnlog("export", "har", "--user", OTHER).out)["log"]
    check_har(log, {"version": str, "creator": {"name": str, "version": str}, "entries": list})
    assert log["version"] == "1.2"
    entries = log["entries"]
    for entry in entries:
        check_har(entry, HAR_ENTRY)
        assert datetime.fromisoformat(entry["startedDateTime"]).tzinfo
        assert entry["time"] == pytest.approx(sum(entry["timings"].values()))
    assert [body(entry["request"]["postData"], "_encoding") for entry in entries] == [*BODIES, b"{"]
    assert [body(entry["response"]["content"], "encoding") for entry in entries] == [ANSWER] * 3 + [
        b"\xff\xfe"
    ]
    assert entries[0]["request"]["queryString"] == [{"name": "beta", "value": "true"}]
    assert json.loads(turnlog("export", "har", "--user", "nobody").out)["log"]["entries"] == []


def test_captured_text_cannot_steer_a_terminal(turnlog):
    commands = [["sessions"], ["show"], ["show", "--full"], ["context", "msg_odd"], ["show", "--json"]]
    commands += [["search", "2Jb"], ["usage", "--by", "tool"]]
    commands += [["usage", "--by", group] for group in ("model", "repository", "branch", "client")]
    commands += [["export", table] for table in ("items", "calls", "sessions", "har")]
    shown = [turnlog(*words, "--user", ODD).out for words in commands]
    assert all("[2J" in text or "[2j" in text for text in shown)
    for text in (*shown, turnlog("show", "cart-1").err):
        assert {c for c in text if unicodedata.category(c) in ("Cc", "Cf", "Zl", "Zp")} == {"\n"}
    assert turnlog("export", "items", "--user", ODD).rows[0]["text"] == HOSTILE


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["show", "nothing"], "no session id begins with 'nothing'"),
        (["show", "%"], "no session id begins with '%'"),
        (["show", "cart", "--user", USER], "fits several sessions; give more of the id"),
        (["show", "cart-1"], OTHER),
        (["context", "nothing"], "no call has the id 'nothing'"),
    ],
)
def test_a_wrong_id_is_explained(turnlog, words, message):
    assert turnlog(*words).refuses(message)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: COMMAND"),
        (["sessions", "--limit", "0"], "must be from 1 to"),
        (["sessions", "--since", "01/02/2027"], "is not like 2027-01-31"),
        (["usage", "--by", "mood"], "invalid choice"),
        (["export", "archive"], "invalid choice"),
        (["flush", "--timeout", "soon"], "--timeout"),
    ],
)
def test_a_wrong_argument_is_explained(fresh, words, message):
    assert fresh(*words).refuses(message, status=2)


def test_an_empty_home(fresh):
    assert fresh("sessions").out.startswith("Nothing recorded here.")
    assert fresh("usage").out.startswith("Nothing recorded here.")
    assert fresh("export", "calls") == fresh("flush") == (0, "", "")
    assert fresh("show").refuses("no sessions yet")


def test_a_database_that_cannot_be_used_is_explained(fresh, tmp_path, database_url):
    assert fresh("usage", TURNLOG_DATABASE_URL=database_url).refuses("`turnlog worker` creates them")
    with socket.socket() as closed:  # bound, so that the port is ours, and not listening
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert fresh("usage", TURNLOG_KAFKA=address).refuses("needs TURNLOG_DATABASE_URL")
        refused = fresh("usage", TURNLOG_DATABASE_URL=f"postgresql://me:hunter2@{address}/db")
    invalid = fresh("usage", TURNLOG_DATABASE_URL="postgres:/me:hunter2")
    assert refused.refuses("cannot use PostgreSQL")
    assert invalid.refuses("not a valid postgresql:// URL")
    assert "hunter2" not in refused.err + invalid.err
    (tmp_path / "turnlog.db").write_text("This is no database. " * 20)
    assert fresh("usage").refuses("not a database")


def spooled(home, **variables):
    tape = Tape()
    ask(tape, "chat")
    spool = Spool(Settings({"TURNLOG_HOME": str(home), **variables}))
    spool.append(USER, tape.messages)
    return contextlib.closing(spool)


@pytest.mark.parametrize("command", ["flush", "sessions"])
def test_flush_and_any_query_process_the_spool(fresh, tmp_path, command):
    with spooled(tmp_path) as spool:
        assert (spool.depth(), fresh(command).status, spool.depth()) == (1, 0, 0)
    assert [row["text"] for row in fresh("export", "items").rows] == ["Hello.", "Hi."]


def test_flush_keeps_what_the_broker_does_not_take(embedded):
    with spooled(embedded.home, TURNLOG_KAFKA="any") as spool, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        broker = {"TURNLOG_KAFKA": f"127.0.0.1:{closed.getsockname()[1]}"}
        done = embedded.run("flush", "--timeout", 1, env=broker, check=False)
        assert (done.returncode, spool.depth()) == (1, 1)
    assert re.fullmatch(r"turnlog: 1 messages? remains? in the spool: .+\n", done.stderr)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"user = me", "as TOML in UTF-8: Invalid value (at line 1"),
        ('user = "me"'.encode("utf-16"), "as TOML in UTF-8"),
        (b'usr = "me"', "unknown setting 'usr'; the settings are user,"),
        (b'partitions = "3"', "partitions must be a whole number"),
        (b"partitions = true", "partitions must be a whole number"),
        (b'redact = "x"', "redact must be a list"),
        (b"[prices.ours]\ninput = 1", '[prices."ours"]'),
    ],
)
def test_a_wrong_config_is_explained_and_loses_nothing(fresh, tmp_path, config, message):
    with spooled(tmp_path) as spool:
        (tmp_path / "config.toml").write_bytes(config)
        done = fresh("usage")
        assert done.refuses(message), done
        assert str(tmp_path / "config.toml") in done.err
        assert spool.depth() == 1


def test_variables_beat_a_config_that_windows_saved(fresh, tmp_path):
    (tmp_path / "config.toml").write_bytes('user = "zoë"\r\npartitions = 3\r\n'.encode("utf-8-sig"))
    settings = Settings(
        {"TURNLOG_HOME": str(tmp_path), "TURNLOG_PARTITIONS": "5", "TURNLOG_LABELS": "a=b, c=d"}
    )
    assert (settings.user, settings.partitions, settings.labels) == ("zoë", 5, {"a": "b", "c": "d"})
    assert fresh("usage", TURNLOG_PARTITIONS="many").refuses("TURNLOG_PARTITIONS must be a whole number")


def test_version(fresh):
    assert fresh("--version") == (0, f"turnlog {VERSION}\n", "")


def test_demo_shows_a_priced_conversation_and_keeps_nothing(embedded):
    shown = embedded.run("demo", env={"TURNLOG_DATABASE_URL": "not used"}).stdout
    assert shown.count("user       Do the tests still pass?") == 1
    assert len(re.findall(r"\[\$0\.\d{4}, claude", shown)) == 5
    assert re.search(r"Total \$0\.\d{4} for 5 calls", shown)
    assert not embedded.home.exists()


def test_a_launch_is_exported(embedded):
    assert embedded.run("run", "--", sys.executable, "-c", "exit(3)", check=False).returncode == 3
    assert [(row["exit_status"], row["gaps"]) for row in embedded.export("launches")] == [(3, 0)]


def test_output_survives_an_ascii_terminal_and_a_closed_pipe(tmp_path):
    laptop, tape = Turnlog(tmp_path), Tape()
    ask(tape, "chat", "Café " + "x" * 300_000)
    with contextlib.closing(open_embedded(Settings(laptop.env))) as db:
        fold([tape.messages], db=db)
    assert "Caf\\xe9" in laptop.run("sessions", env={"PYTHONIOENCODING": "ascii"}).stdout
    with laptop.start("show", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as shown:
        shown.stdout.close()
        assert (shown.stderr.read(), shown.wait()) == (b"", 141)
