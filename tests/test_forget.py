import time

import pytest
from crowd import deliver, read, settle, stored
from dialects import ask, user
from harness import wait_for
from tape import Tape

from turnlog.sinks.generations import ROW_TABLES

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
