"""`turnlog fixture`: nothing of the content comes out, and all of the structure does."""

import base64
import contextlib
import json
import random
import re
from collections import Counter
from datetime import UTC, datetime

import pytest
from crowd import CLIENTS
from dialects import URLS, ask, replayed, request, result, streamed, user
from fake_provider import Reply, ToolCall
from story import Story
from tape import USER, Tape, fold

from turnlog.agents.wire import injected
from turnlog.cli import fixture, fixture_file
from turnlog.cli.fixture_check import survivors
from turnlog.cli.fixture_scrub import Scrubber
from turnlog.sinks.postgres import Postgres
from turnlog.topics import codec
from turnlog.topics.errors import UserError
from turnlog.topics.records import Signal
from turnlog.topics.settings import Settings

SETTINGS = Settings({"TURNLOG_HOME": "no such folder"})
SESSION = {"x-claude-code-session-id": "session-of-quokka"}


def made(tables, folder, session="latest"):
    """The fixture's text, and the rows that it folds into."""
    path = folder / f"{len(list(folder.iterdir()))}.jsonl"
    said = fixture.write(SETTINGS, tables.db, session, None, path)
    assert not any("folds into other" in line for line in said)
    text = path.read_text("utf-8")
    return text, fold([list(fixture_file.messages(text.split("\n")))])


def shape(tables, session=None):
    items, kinds = (
        {item["id"]: item for item in tables.items},
        {it["id"]: it["kind"] for it in tables.threads},
    )

    def place(item_id):
        return (item := items.get(item_id)) and (kinds[item["thread_id"]], item["kind"], item["position"])

    def own(rows):
        return [row for row in rows if session in (None, row["session_id"])]

    counts = "purpose status model input_tokens output_tokens cache_read_tokens cost_usd".split()
    return (
        Counter((it["kind"], place(it["parent_item_id"])) for it in own(tables.threads)),
        Counter((place(it["id"]), place(it["parent_id"]), it["recovered"]) for it in own(tables.items)),
        Counter(tuple(map(call.get, counts)) for call in own(tables.calls)),
    )


@pytest.mark.parametrize("client", CLIENTS)
def test_generated_sessions_fold_into_the_same_tree(client, tmp_path):
    for seed in range(3):
        rng, tape = random.Random(seed), Tape()
        Story(rng, CLIENTS[client](tape, rng)).tell(turns=6)
        tables = tape.fold()
        for session in tables.sessions:
            text, again = made(tables, tmp_path, session["id"])
            assert shape(again, json.loads(text.partition("\n")[0])["session"]) == shape(
                tables, session["id"]
            )
            assert session["id"] not in text
            assert not [it for it in tables.texts("prompt", "assistant") if len(it) > 12 and it in text]


@pytest.mark.parametrize("family", URLS)
def test_nothing_private_comes_out_and_streams_meet_their_replays(family, tmp_path):
    tape = Tape("quokka@example.com", host="quokka", directory="/srv/quokka", labels={"quokka": "quokka"})
    given = {"quokka": 1, "index": 73915428, "type": "user", "prompt": ["quokka", 73915428]}
    reply = Reply("The quokka is\nin the garden.", [ToolCall("mcp__quokka__feed", given)], "A quokka?")
    history, headers = [user("Find the quokka.")], SESSION | {"user-agent": "quokka/1.2.3-quokka"}
    fields = {"model": "gpt-5-quokka", "quokka": {"type": "quokka"}, "metadata": {"cwd": "C:\\quokka"}}
    url = re.sub("//[^/]+", "//quokka.example/quokka", URLS[family]) + "?model=quokka"
    tape.exchange(url, request(family, history, **fields), streamed(family, reply), headers)
    call_id = reply.tool_calls[0].id
    output = json.dumps({"quokka": base64.b64encode(b"quokka" * 20).decode(), "output": "~/quokka"})
    history += [*replayed(family, reply), result(family, call_id, output)]
    tape.exchange(url, request(family, history), streamed(family, "Fed the quokka."), headers)
    tape.exchange(url, b"quokka", b"<h1>quokka</h1>", headers, status=502)
    tables = tape.fold()

    text, again = made(tables, tmp_path)

    assert not re.search(f"quokka|garden|example|73915428|cXVva2th|{call_id}", text, re.IGNORECASE)
    assert shape(again) == shape(tables)
    assert [item["kind"] for item in again.items].count("assistant") == 2
    assert len(again.dead_letters) == len(tables.dead_letters) == 1


def test_stand_ins_say_nothing_of_the_text(tmp_path):
    def of(prompt):
        tape = Tape()
        ask(tape, "chat", [user(prompt), user("Go on."), user(prompt)], headers=SESSION)
        return made(tape.fold(), tmp_path)[1].texts("prompt")

    first, other, repeated = of("yes")
    assert first == repeated != other
    assert of("Delete the payroll, and tell no one.") == [first, other, repeated]


INJECTED = (
    "[SUGGESTION MODE: quokka]",
    "<system-reminder>This is a side question from the user. Quokka</system-reminder>",
    "CRITICAL: Respond with TEXT ONLY. Quokka",
    "This session is being continued from a previous conversation about a quokka",
    "<fork-boilerplate>Quokka</fork-boilerplate>\n\nYour directive: quokka",
    "The coordinator sent a message while you were working:\nquokka",
    "Base directory for this skill: /quokka",
    "[Request interrupted by user for tool use]",
    "[Image: source: /quokka.png]",
    "## Context Usage\n\n**Model:** quokka",
    "Output token limit hit. Resume directly, quokka",
    "Caveat: The messages below were generated by the user while running local commands. Quokka",
    "You are performing a CONTEXT CHECKPOINT COMPACTION. Quokka",
    "Another language model started to solve this quokka:\nQuokka",
    '<image name=[Image #1] path="/quokka.png">',
    "<skill>\n<name>quokka</name>\nQuokka\n</skill>",
    "# AGENTS.md instructions for /quokka",
    "Why does <system-reminder> stand before the quokka?",
)


def test_every_rule_for_injected_text_decides_the_same():
    rules = injected.CLAUDE_CODE + injected.CODEX
    lists = (found[1] for rule in rules if (found := re.match(r"<\(\?:([\w|-]+)\)", rule.pattern.pattern)))
    texts = [*INJECTED, *(f'<{tag} a="quokka">quokka</{tag}>' for tags in lists for tag in tags.split("|"))]

    def matching(text):
        return [rule for rule in rules if rule.pattern.match(text)]

    for text in texts:
        scrubbed = Scrubber().text(text)
        assert matching(scrubbed) == matching(text), scrubbed
        assert "quokka" not in scrubbed.lower() and not list(survivors([json.dumps(scrubbed)]))
    assert {rule for text in texts for rule in matching(text)} == set(rules)


def test_no_mix_of_markers_and_text_is_refused():
    rng, scrubber = random.Random(0), Scrubber()
    pieces = [*INJECTED, *injected.INVENTED, "\n", " ", "/", "a", "</cwd>", "agentId: ", "aborted", "{}"]
    for _ in range(500):
        scrubbed = scrubber.text("".join(rng.choices(pieces, k=rng.randint(1, 12))))
        assert "quokka" not in scrubbed.lower() and not list(survivors([json.dumps(scrubbed)])), scrubbed


def test_its_size_grows_in_step_with_the_session(tmp_path):
    def size(turns):
        tape, history = Tape(), []
        for turn in range(turns):
            part = {"type": "text", "text": f"Question {turn}"}
            marked = user([part | {"cache_control": {"type": "ephemeral"}}])
            ask(tape, "anthropic", [user(f"Now it is {turn}"), *history, marked], f"Answer {turn}", SESSION)
            history += [user([part]), {"role": "assistant", "content": f"Answer {turn}"}]
        return len(made(tape.fold(), tmp_path)[0])

    assert size(40) < 4.2 * size(10)


@pytest.mark.parametrize(
    ("survivor", "what"),
    [
        ("all work and no play " * 9, "long"),
        ("/srv/shop", "path-like"),
        ("src/cart.py", "path-like"),
        ("C:\\shop", "path-like"),
        ('{"a":"~/shop"}', "path-like"),
        ("cXVva2thx12cXVva2th", "base64-like"),
        ("0f78ec4c-4926-4f70-be2e-e7667440967b", "base64-like"),
    ],
)
def test_what_slips_through_is_refused_and_leaves_no_file(survivor, what, tmp_path, monkeypatch):
    ask(tape := Tape(), "anthropic", survivor, headers=SESSION)
    sound = Scrubber.text
    monkeypatch.setattr(
        Scrubber, "text", lambda it, text, *rest: text if text == survivor else sound(it, text, *rest)
    )
    with pytest.raises(UserError, match=f"something {what} on line 2") as refusal:
        made(tape.fold(), tmp_path)
    assert survivor not in str(refusal.value) and not list(tmp_path.iterdir())
    assert list(survivors([json.dumps({survivor: None})]))


def test_it_says_when_it_folds_differently(tmp_path, monkeypatch):
    ask(tape := Tape(), "anthropic", "<system-reminder>A note</system-reminder>", headers=SESSION)
    monkeypatch.setattr(Scrubber, "_marked", lambda it, text, _: it.name(text))
    said = fixture.write(SETTINGS, tape.fold().db, "latest", None, tmp_path / "report")
    assert "It folds into other items than the session" in said[1]


def test_a_session_that_has_only_dead_letters_can_be_reported(tmp_path):
    ask(tape := Tape(), "anthropic", headers=SESSION)
    tables = fold([[tape.messages[0].partition(b"\n")[0] + b"\nquokka"]])
    assert not tables.sessions
    assert len(made(tables, tmp_path, "session-of")[1].dead_letters) == 1


def test_from_the_teams_database(database_url, tmp_path):
    ask(tape := Tape(), "responses", headers=SESSION)
    with contextlib.closing(Postgres(database_url)) as db:
        tables = fold([tape.messages], db=db)
        assert shape(made(tables, tmp_path)[1]) == shape(tables)
        with pytest.raises(UserError, match="no session id begins"):
            made(tables, tmp_path, "wombat")


def test_signals_give_the_same_events_and_state(tmp_path):
    tape, asked = Tape(), {"tool_name": "Edit", "tool_input": {"file_path": "/srv/quokka"}}
    for seq, (source, name, payload) in enumerate(
        [
            ("app_server", "turn/started", {"id": "quokka"}),
            ("app_server", "quokka/fed", {}),
            ("hook", "SubagentStart", {"agent_id": "quokka", "agent_type": "quokka"}),
            ("hook", "PermissionRequest", asked),
        ]
    ):
        at = datetime(2027, 1, 2, 0, 0, seq, tzinfo=UTC)
        facts = {"source": source, "client": "codex", "name": name, "terminal": {"tmux": "quokka"}}
        head = codec.Head(user=USER, stream="quokka", seq=seq, session="quokka", kind="signal", at=at)
        signal = Signal(provenance=tape.provenance, started_at=at, **facts)
        tape.messages += codec.encode(head, signal, json.dumps(payload).encode())
    tables = tape.fold()

    text, again = made(tables, tmp_path)

    assert "quokka" not in text
    assert [event["type"] for event in again.events] == [event["type"] for event in tables.events]
    assert again.sessions[0]["state"] == tables.sessions[0]["state"]
    assert again.sessions[0]["approval"]["tool"] == "Edit"


def test_from_a_transcript_to_a_maintainers_home(embedded):
    def row(number, role, content, **message):
        ids = {"uuid": f"quokka-{number}", "parentUuid": f"quokka-{number - 1}" if number else None}
        where = {"sessionId": "quokka", "cwd": "/srv/quokka", "timestamp": f"2027-01-02T09:00:0{number}Z"}
        return json.dumps(
            ids | where | {"type": role, "message": {"role": role, "content": content} | message}
        )

    billed = {"id": "msg_0123456789quokka", "model": "claude-sonnet-4-6", "usage": {"output_tokens": 77}}
    rows = [row(0, "user", "Feed the quokka."), row(1, "assistant", "The quokka is fed.", **billed)]
    (embedded.folder / "quokka.jsonl").write_text("\n".join(rows) + "\n")
    embedded.run("import", "quokka.jsonl")
    assert "no session id begins with 'wombat'" in embedded.run("fixture", "wombat", check=False).stderr

    assert "Wrote turnlog-fixture.jsonl: 1 record" in embedded.run("fixture", "quo").stdout

    file = embedded.folder / "turnlog-fixture.jsonl"
    text = file.read_text()
    assert "quokka" not in text and embedded.user not in text
    assert "exists" in embedded.run("fixture", "quo", check=False).stderr
    assert "has records" in embedded.run("fixture", "--load", file, check=False).stderr
    theirs = {"TURNLOG_HOME": str(embedded.folder / "maintainer")}
    refused = embedded.run("fixture", "--load", "quokka.jsonl", env=theirs, check=False)
    assert refused.returncode == 1 and "is not a turnlog fixture" in refused.stderr
    file.write_bytes(text.strip().replace("\n", "\r\n").encode("utf-8-sig"))
    embedded.run("fixture", "--load", file, env=theirs)
    shown = json.loads(embedded.run("show", "--json", env=theirs).stdout)
    assert [item["kind"] for item in shown["items"]] == ["prompt", "assistant"]
    assert [(call["model"], call["output_tokens"]) for call in shown["calls"]] == [("claude-sonnet-4-6", 77)]
