import asyncio
import json
import time
from datetime import UTC, datetime

import pytest
from crowd import deliver, read, settle, stored
from dialects import ask, request, streamed, user
from harness import wait_for
from tape import PRICES, RESPONSES_URL, USER, Tape, fold

from turnlog.agents import embedded as runner
from turnlog.agents.pipeline import Pipeline
from turnlog.cli.access import order
from turnlog.sinks.generations import ROW_TABLES
from turnlog.topics import kafka
from turnlog.topics.records import Forget
from turnlog.topics.settings import Settings

DAY = 86_400
SECRET = "the launch is on Tuesday"


def answer(text):
    return {"role": "assistant", "content": text}


def talk(tape, session, *history):
    """Returns the new messages. `history` alternates prompts and answers, and ends in the new answer."""
    before = len(tape.messages)
    messages = [(answer if index % 2 else user)(text) for index, text in enumerate(history[:-1])]
    ask(tape, "anthropic", messages, history[-1], {"session-id": session}, system=f"Rules of {session}.")
    return tape.messages[before:]


@pytest.fixture
def tape():
    tape = Tape()
    tape.now = time.time() - 600
    return tape


def mentions(laptop, text):
    """The tables, in any generation, that hold the text. `forgotten` holds ids only."""
    tables = [*(f"{name}_rows" for name in ROW_TABLES), "archive", "archive_sessions", "anchors", "folds"]
    with stored(laptop) as opened:
        return [table for table in tables if text in str(opened.db.rows(f"SELECT * FROM {table}"))]


def session_ids(laptop):
    return sorted(name for _, name in read(laptop)["sessions"])


def test_a_forgotten_session_is_gone_and_nothing_brings_it_back(laptop, tape):
    first = talk(tape, "private", SECRET, "Noted.")
    deliver(laptop, tape.user, first + talk(tape, "public", "hello", "Hello."))
    settle(laptop)
    laptop.run("replay")
    assert "items_rows" in mentions(laptop, SECRET)
    assert "add --yes" in laptop.run("forget", "session", "priv", check=False).stderr
    assert "Forgot session private" in laptop.run("forget", "session", "priv", "--yes").stdout
    assert mentions(laptop, SECRET) == mentions(laptop, "private") == []

    tape.now = time.time() + 60
    deliver(laptop, tape.user, first + talk(tape, "private", SECRET, "Noted.", "and?", "No more."))
    settle(laptop)
    laptop.run("replay", "discard")
    laptop.run("replay")
    laptop.run("replay", "promote")
    assert mentions(laptop, SECRET) == mentions(laptop, "private") == []
    assert session_ids(laptop) == ["public"]
    assert not any(SECRET.encode() in path.read_bytes() for path in laptop.home.glob("*.db*"))
    assert "no session id begins" in laptop.run("forget", "session", "private", "--yes", check=False).stderr


def test_forget_names_the_forks_that_still_hold_the_text(laptop, tape):
    talk(tape, "origin", SECRET, "Noted.")
    talk(tape, "fork", SECRET, "Noted.", "go on", "Going.")
    talk(tape, "fork-of-fork", SECRET, "Noted.", "go on", "Going.", "more", "More.")
    deliver(laptop, tape.user, tape.messages)
    settle(laptop)
    said = laptop.run("forget", "session", "origin", "--yes").stdout
    assert "2 forks, which you can forget too:\n  fork\n  fork-of-fork\n" in said
    deliver(laptop, tape.user, talk(tape, "fork", SECRET, "Noted.", "go on", "Going.", "end", "Ended."))
    settle(laptop)
    items = read(laptop)["items"]
    assert [(i["session_id"], i["recovered"]) for i in items.values() if i["text"] == SECRET] == [
        ("fork", True)
    ]
    assert len(items) == 8
    assert all((item["user_id"], item["parent_id"]) in items for item in items.values() if item["parent_id"])


def test_a_forgotten_user_loses_late_sessions_too_and_can_start_afresh(laptop, tape):
    colleague = Tape("colleague@example.com")
    deliver(laptop, colleague.user, talk(colleague, "theirs", "hello", "Hello."))
    deliver(laptop, tape.user, talk(tape, "seen", SECRET, "Noted."))
    late = talk(tape, "late", SECRET, "Again.")
    settle(laptop)
    laptop.run("forget", "user", tape.user, "--yes")
    assert mentions(laptop, tape.user) == []
    tape.now = time.time() + 60
    late += talk(tape, "late", SECRET, "Again.", "and?", "No.")
    deliver(laptop, tape.user, late + talk(tape, "afresh", "hello", "Hello."))
    settle(laptop)
    assert session_ids(laptop) == ["afresh", "theirs"]
    assert "nothing is recorded" in laptop.run("forget", "user", "nobody", "--yes", check=False).stderr


@pytest.mark.parametrize("mode", ["embedded", "idle_team"])
def test_retention_removes_whole_sessions_that_have_been_idle(request, mode, tape):
    place = request.getfixturevalue(mode)
    worker = place.start_worker() if mode == "idle_team" else None
    laptop = place.laptop() if worker else place
    tape.now -= 40 * DAY
    old = talk(tape, "old", SECRET, "Noted.")
    talk(tape, "resumed", "one", "First.")
    tape.now += 35 * DAY
    talk(tape, "resumed", "one", "First.", "two", "Second.")
    deliver(laptop, tape.user, tape.messages)
    settle(laptop)
    assert session_ids(laptop) == ["old", "resumed"]

    laptop.env["TURNLOG_RETENTION_DAYS"] = "30"
    if worker:
        worker.stop()
        place.start_worker(TURNLOG_RETENTION_DAYS="30")
    wait_for(lambda: "old" not in laptop.run("sessions").stdout, "the sweep")
    assert mentions(laptop, SECRET) == mentions(laptop, "Rules of old") == []
    assert len(read(laptop)["items"]) == 4

    del laptop.env["TURNLOG_RETENTION_DAYS"]
    deliver(laptop, tape.user, old)
    settle(laptop)
    assert session_ids(laptop) == ["resumed"]


def forgetting(name, at=None):
    return order(Forget(whole_user=name == "*"), USER, name, at and datetime.fromtimestamp(at, UTC))


def title_request(tape, prompt, response):
    hidden = {"session-id": "hidden", "x-codex-turn-metadata": '{"thread_source": "thread_title"}'}
    body = request("responses", f"Make a title.\nUser prompt:\n{prompt}")
    tape.exchange(RESPONSES_URL, body, response, hidden)


def test_the_thread_that_titled_a_session_is_forgotten_with_it_even_if_it_failed(embedded, tape):
    ask(tape, "responses", SECRET, "Noted.", {"session-id": "main"})
    title_request(tape, SECRET, [])
    deliver(embedded, USER, tape.messages)
    embedded.run("forget", "session", "main", "--yes")
    assert json.loads(embedded.run("export", "har").stdout)["log"]["entries"] == []


def test_the_thread_that_titled_a_session_expires_no_sooner_than_it(tape):
    ask(tape, "responses", "one", "First.", {"session-id": "main"})
    title_request(tape, "one", streamed("responses", '{"title": "Numbers"}'))
    before, tape.now = datetime.fromtimestamp(tape.now, UTC), tape.now + 40 * DAY
    ask(tape, "responses", "two", "Second.", {"session-id": "main"})
    tables = tape.fold()
    runner.expire(tables.db, PRICES, before)
    assert (tables.sessions[0]["title"], len(tables.calls)) == ("Numbers", 3)


def test_a_system_prompt_goes_with_its_last_session_whatever_is_still_on_the_way(tape):
    for name in ("one", "two"):
        ask(tape, "anthropic", name, "Done.", {"session-id": name}, system=SECRET)
    tables = tape.fold()
    tables.db.rows("DELETE FROM calls_rows")  # they travel one topic further than the prompt
    assert [row["text"] for row in fold([forgetting("one")], db=tables.db).preambles] == [SECRET]
    assert fold([forgetting("two")], db=tables.db).preambles == []


def test_forgetting_a_user_goes_by_the_order_of_records_and_not_by_their_clocks(tape):
    now = tape.now + 10
    early = talk(tape, "split", SECRET, "Noted.")
    tape.now += 300
    ahead = talk(tape, "ahead", SECRET, "Noted.")
    broken = [ahead[0].replace(b'"seq":', b'"seq":-', 1)]
    tape.relaunch()
    later = talk(tape, "split", SECRET, "Noted.", "more", "More.")
    afresh, once = talk(tape, "afresh", "hello", "Hello."), forgetting("*", now)
    tables = fold([ahead + broken + once + later + afresh, early + once])
    assert (tables.texts("prompt"), tables.dead_letters) == (["hello"], [])


def test_a_rebuild_that_meets_an_order_late_spares_the_newer_sessions(idle_team, tape):
    """As when partitions were added, and the administrator's machine chose another than the user's."""
    admin = idle_team.laptop()
    asyncio.run(kafka.create_missing_topics(Settings(admin.env)))
    talk(tape, "before", SECRET, "Noted.")
    tape.now = time.time() + 3600
    talk(tape, "ahead", SECRET, "Noted.")
    before = list(tape.messages)
    deliver(admin, tape.user, before)
    worker = idle_team.start_worker()
    wait_for(lambda: session_ids(admin) == ["ahead", "before"])
    admin.run("forget", "user", tape.user, "--yes")
    assert session_ids(admin) == []
    worker.kill()

    async def last_message():
        async with kafka.inspecting(Settings(admin.env)) as broker:
            [partition] = [each for each, span in (await broker.spans("raw")).items() if span]
            broker.reader.assign([partition])
            broker.reader.seek(partition, len(before))
            return [(await broker.reader.getone()).value]

    forget, afresh = asyncio.run(last_message()), talk(tape, "afresh", "hello", "Hello.")
    for delivery in (before + afresh + forget, forget + before + afresh):
        assert fold([delivery]).texts("prompt") == ["hello"]


def test_erased_text_is_not_published_when_the_topic_is_read_again(tape):
    messages = talk(tape, "private", SECRET, "Noted.") + forgetting("private")
    assert [changes.rows for changes in Pipeline(PRICES).process(fold([]).db, messages).changes] == [[]]


def test_forget_reaches_a_generation_whose_discard_was_interrupted(embedded, tape):
    deliver(embedded, USER, talk(tape, "private", SECRET, "Noted."))
    embedded.run("replay")
    with stored(embedded) as tables:
        tables.db.rows("DELETE FROM generations WHERE NOT live")
    embedded.run("forget", "session", "private", "--yes")
    assert mentions(embedded, SECRET) == []
