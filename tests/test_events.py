"""`turnlog events`, and following."""

import contextlib
import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
from desk import Launch
from dialects import replayed, user
from fake_provider import Reply
from tape import MESSAGES_URL, USER, Tape, fold

from turnlog.cli import access, events_follow
from turnlog.sinks.feed import Feed
from turnlog.sources.outlet import Outlet
from turnlog.topics.settings import Settings


def announce(laptop, name, session="one", ago=0, pid=None, **payload):
    facts = {"source": "app_server", "client": "codex", "name": name, "pid": pid}
    Outlet(Settings(laptop.env)).signal(session, str(laptop.folder), time.time() - ago, payload, {}, **facts)


def session_of(laptop):
    with access.tables(Settings(laptop.env)) as db:
        return Feed(laptop.user, "one").session(db)


@contextlib.contextmanager
def following(laptop, *words):
    with laptop.start("events", *words, "--follow", "--json", stdout=subprocess.PIPE) as process:
        try:
            yield process, map(json.loads, process.stdout)
        finally:
            process.kill()


def brief(envelope):
    return envelope["type"], envelope["payload"].get("text") or envelope["payload"].get("reason")


def test_following_gives_each_row_once_and_ends_with_the_launch(laptop):
    with Launch(laptop) as launch:
        launch.ask("Hi", hello := Reply("Hello.", reasoning="Private."))
        laptop.wait_for_rows("sessions", 1)
        with following(laptop, "latest") as (process, envelopes):
            seen = [next(envelopes)]
            launch.ask([user("Hi"), *replayed("anthropic", hello), user("Bye")], "Bye.")
            launch.finish()
            seen += envelopes
            assert process.wait() == 0
    *rows, end = [each for each in seen if each["type"] != "item.context"]
    texts = [brief(each)[1] for each in rows if each["type"] in ("item.prompt", "item.assistant")]
    assert texts == ["Hi", "Hello.", "Bye", "Bye."]
    calls = [each["payload"]["response_id"] for each in rows if each["type"] == "call"]
    assert calls == [bill["response_id"] for bill in launch.provider.billed]
    assert (brief(end), "Private" in str(seen)) == (("follow.ended", "ended"), False)
    whole = map(json.loads, laptop.run("events", "one", "--json").stdout.splitlines())
    assert sorted(seen[:-1], key=lambda each: each["id"]) == sorted(whole, key=lambda each: each["id"])


def test_following_ends_when_the_launch_is_killed(embedded):
    with Launch(embedded) as launch:
        launch.ask("Hi")
        embedded.wait_for_rows("sessions", 1)
        assert events_follow.why_over(Settings(embedded.env), session_of(embedded)) is None
        with following(embedded, "one") as (_, envelopes):
            next(envelopes)
            launch.process.kill()  # and not reaped
            assert brief([*envelopes][-1]) == ("follow.ended", "died")


def test_a_dead_pid_counts_only_on_its_host_and_silence_counts_anywhere(embedded):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as writer:
        announce(embedded, "turn/started", pid=writer.pid)
        settings, session = Settings(embedded.env), session_of(embedded)
        assert events_follow.why_over(settings, session) is None
        writer.kill()
    assert events_follow.why_over(settings, session) == "died"
    session["host"] = "elsewhere"
    assert events_follow.why_over(settings, session) is None
    session["last_at"] = datetime.now(UTC) - timedelta(minutes=31)
    assert events_follow.why_over(settings, session) == "inactive"


def test_following_every_session_takes_in_new_ones(embedded):
    announce(embedded, "turn/started", "old", ago=600)
    announce(embedded, "turn/started", "one")
    since = (datetime.now(UTC) - timedelta(minutes=5)).isoformat()
    with following(embedded, "--since", since) as (_, envelopes):
        assert next(envelopes)["session_id"] == "one"
        for session in ("two", "old"):
            announce(embedded, "turnlog/exited", session)
            assert next(envelopes)["session_id"] == session


def test_a_late_row_appears_and_a_revised_one_does_not_again():
    tape, feed = Tape(), Feed(USER, "one")
    answer = {"id": "msg_1", "type": "message", "content": [{"type": "text", "text": "é" * 100_000}]}
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    tape.exchange(MESSAGES_URL, asked, answer, {"x-claude-code-session-id": "one"})
    db = fold([tape.messages]).db
    db.rows("UPDATE calls_rows SET deleted = TRUE")  # as in a team, where it is still on its topic
    prompt, long = feed.news(db, feed.session(db))
    assert (brief(prompt), prompt["version"], feed.lacks_calls) == (("item.prompt", "Hi"), 1, True)
    assert (long["payload"]["truncated"], len(json.dumps(long["payload"])) <= 64 * 1024) == (True, True)
    db.rows("UPDATE items_rows SET revision = revision + 1")
    db.rows("UPDATE calls_rows SET deleted = FALSE")
    assert ([each["type"] for each in feed.news(db, feed.session(db))], feed.lacks_calls) == (["call"], False)


def test_lines_cannot_steer_a_terminal(embedded):
    announce(embedded, "turn/started")
    announce(embedded, "warning", message="one\ntwo \x1b[2J")
    lines = [line.split()[2:] for line in embedded.run("events").stdout.splitlines()]
    assert lines == [["one", "turn.started"], ["one", "warning", "message=one", "two", "\\x1b[2J"]]


@pytest.mark.parametrize("words", [[], ["--follow"]])
def test_an_unknown_session_is_an_error(embedded, words):
    done = embedded.run("events", "nothing", *words, check=False)
    assert (done.returncode, done.stderr) == (1, "turnlog: no session id begins with 'nothing'\n")
