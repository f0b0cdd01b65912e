"""What a worker does when a record, the database or the worker itself is at fault."""

import contextlib
import json
import random
import re
from datetime import datetime, timedelta, timezone

import httpx
import pytest
from crowd import busy_tape, deliver, differences, read, rows_of, settle, stored
from desk import on_topic
from dialects import ask, request, whole
from harness import PROGRAM, wait_for
from releases import CRASHING_PARSER, LATER_FORMAT, release
from tape import CHAT_URL, PRICES, USER, Tape, fold

from turnlog.agents.folding import Cache, State
from turnlog.agents.pipeline import Pipeline
from turnlog.cli.access import order
from turnlog.sinks import folds, generations, tables
from turnlog.sinks.postgres import Postgres
from turnlog.topics.records import Retry
from turnlog.topics.rows import Changes, Thread, Tombstone


def status(laptop, code=0):
    done = laptop.run("status", "--json", check=False)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def dead(laptop):
    return [json.loads(line) for line in laptop.run("dead", "--json").stdout.splitlines()]


def prompts(laptop):
    return sorted(item["text"] for item in read(laptop)["items"].values() if item["kind"] == "prompt")


def page(worker, path):
    return httpx.get(re.search(r"http://127\.0\.0\.1:\d+", worker.log)[0] + path, trust_env=False)


def test_both_modes_give_identical_rows_and_a_database_outage_only_delays(team, postgres):
    laptop, tape, [worker] = team.laptop(), busy_tape(USER, 200), team.workers
    deliver(laptop, USER, tape.messages[:100])
    settle(laptop)
    assert wait_for(lambda: page(worker, "/healthz").text == "ok\n", "health")
    postgres.kill()
    try:
        deliver(laptop, USER, tape.messages[100:])
        report = status(laptop, code=1)
        assert report["consumer_lag"]["raw"] == len(tape.messages) - 100
        assert "PostgreSQL" in report["problems"][0]
        assert wait_for(lambda: page(worker, "/healthz").status_code == 503, "ill health")
    finally:
        postgres.start()
    settle(laptop)
    assert not differences(read(laptop), rows_of(tape.fold()))
    metrics = page(worker, "/metrics").text
    assert f'turnlog_messages_total{{agent="raw"}} {len(tape.messages)}.0' in metrics
    assert not re.search(r"^turnlog_database_failures_total 0", metrics, re.MULTILINE)
    assert worker.stop() == 0


@pytest.mark.parametrize("mode", ["embedded", "idle_team"])
def test_dead_letters_block_nothing_and_can_be_retried_after_a_fix(request, mode, tmp_path):
    place, faulty = request.getfixturevalue(mode), release(tmp_path, CRASHING_PARSER)
    worker = place.start_worker(program=faulty) if mode == "idle_team" else None
    laptop, tape = place.laptop() if worker else place, Tape()
    for text in ("before", "poison", "after"):
        ask(tape, "anthropic", text, "Done.", {"session-id": text}, mood="calm")
    laptop.program = faulty
    deliver(laptop, USER, [tape.messages[0], b"not a record", *tape.messages[1:]])
    settle(laptop)
    assert prompts(laptop) == ["after", "before"]
    assert all(call["cost_usd"] for call in read(laptop)["calls"].values())
    assert len(read(laptop)["calls"]) == 3
    causes = {letter["session_id"]: letter["cause"] for letter in dead(laptop)}
    assert "ZeroDivisionError" in causes["poison"]
    assert "not a turnlog record" in causes[None]
    report = status(laptop)
    assert (report["dead_letters"], report["drift"], report["spool_messages"]) == (2, {"field mood": 2}, 0)
    assert re.search(r"Dead letters +2\nDrift +field mood: 2", laptop.run("status").stdout)

    laptop.program = PROGRAM
    if worker:
        assert len(on_topic(place.env, "dead")) == 2
        worker.stop()
        place.start_worker()
    assert "no dead letter has the id" in laptop.run("dead", "retry", "x", check=False).stderr
    laptop.run("dead", "retry")
    settle(laptop)
    assert prompts(laptop) == ["after", "before", "poison"]
    assert len(read(laptop)["calls"]) == 3
    assert [letter["session_id"] for letter in dead(laptop)] == [None]


def test_a_record_of_a_later_format_waits_for_an_upgrade_and_holds_up_no_one_else(team, tmp_path):
    laptop, ahead, other = team.laptop(), Tape("ahead@example.com"), Tape()
    for tape, text in ((ahead, "new"), (ahead, "old again"), (other, "unrelated")):
        ask(tape, "anthropic", text, "Done.")
    ahead.messages[0] = ahead.messages[0].replace(b'"version":1', b'"version":2', 1)
    for tape in (ahead, other):
        deliver(laptop, tape.user, tape.messages)
    settle(laptop)
    assert prompts(laptop) == ["unrelated"]
    assert (status(laptop)["unfolded"], dead(laptop)) == (2, [])
    team.start_worker(program=release(tmp_path, LATER_FORMAT))
    wait_for(lambda: prompts(laptop) == ["new", "old again", "unrelated"], "the upgrade to catch up")


def test_a_database_that_loses_commits_gets_them_again_after_a_restart(team):
    laptop, tape = team.laptop(), Tape()
    for text in ("one", "two"):
        ask(tape, "anthropic", text, "Done.")
    deliver(laptop, USER, tape.messages[:1])
    settle(laptop)
    with stored(laptop) as opened:  # as after a failover to a replica that was behind
        names = "archive archive_users archive_sessions offsets cursors folds items_rows calls_rows"
        opened.db.rows(f"TRUNCATE {', '.join(names.split())}")
    deliver(laptop, USER, tape.messages[1:])
    assert team.workers[0].process.wait(60) == 1
    assert "has lost records" in team.workers[0].log
    team.start_worker()
    wait_for(lambda: prompts(laptop) == ["one", "two"], "the records to be read again")


def test_a_worker_says_what_it_lacks(embedded, database_url):
    assert "needs TURNLOG_KAFKA" in embedded.run("worker", check=False).stderr
    env = {
        "TURNLOG_KAFKA": "127.0.0.1:1",
        "TURNLOG_DATABASE_URL": database_url,
        "TURNLOG_METRICS": "127.0.0.1:0",
    }
    done = embedded.run("worker", env=env, check=False)
    assert (done.returncode, "turnlog: cannot use Kafka at 127.0.0.1:1" in done.stderr) == (1, True)


def test_a_sink_keeps_the_newest_revision_and_a_tombstone_outlasts_older_rows():
    tape = Tape()
    ask(tape, "anthropic", "one", "Done.", {"session-id": "s"})
    stored_rows = fold([tape.messages])
    db, [call] = stored_rows.db, stored_rows.calls
    key = folds.Key(generations.listed(db)[0].id, USER, "s")

    def write(revision, row, stamp=None):
        given = {"generation": key.generation, "user_id": USER, "session_id": "s", "revision": revision}
        changes = Changes(**given, stamp=stamp or folds.current(db, key).stamp, rows=[row])
        tables.write(db, tables.still_current(db, [changes]))
        return [each["model"] for each in stored_rows.calls]

    def named(model):
        return call | {"table": "calls", "model": model}

    assert write(3, named("third")) == write(2, named("second")) == ["third"]
    assert write(9, named("of another fold"), stamp=1) == ["third"]
    assert write(5, Tombstone(user_id=USER, id=call["id"], of="calls")) == write(4, named("fourth")) == []


def test_no_odd_record_holds_up_those_behind_it(laptop):
    tape, nested = Tape(), 1
    for _ in range(300):
        nested = {"deeper": nested}
    body = whole("chat", "Hi.")
    body["usage"]["extra"] = nested
    tape.exchange(CHAT_URL, request("chat", "deep"), body)
    for text in ("ancient", "last"):
        ask(tape, "anthropic", text, "Done.", {"session-id": text})
    deep, ancient, last = tape.messages
    odd = [
        re.sub(rb'"at":"[^"]+"', b'"at":"0001-01-01T00:00:00+01:00"', ancient, count=1),
        order(Retry(), USER, "s")[0].replace(b'"version":1', b'"version":2', 1),
        b'{"version":2}',
    ]
    deliver(laptop, USER, [deep, *odd, last])
    settle(laptop)
    assert prompts(laptop) == ["deep", "last"]
    assert [bool(call["cost_usd"]) for call in read(laptop)["calls"].values()] == [True, True]
    assert sorted("upgrade turnlog" in letter["cause"] for letter in dead(laptop)) == [False, True, True]


def test_rows_that_the_database_lost_are_written_again_from_their_topics(team):
    laptop, tape = team.laptop(), Tape()
    ask(tape, "anthropic", "one", "Done.")
    deliver(laptop, USER, tape.messages)
    settle(laptop)
    assert team.workers[0].stop() == 0
    with stored(laptop) as opened:  # a replica that had the archive's commit, and not the sink's
        opened.db.rows("TRUNCATE items_rows, calls_rows")
        opened.db.rows("DELETE FROM offsets WHERE topic <> ?", [f"{team.topic_prefix}.raw"])
    team.start_worker()
    wait_for(lambda: not differences(read(laptop), rows_of(tape.fold())), "the rows")


def test_a_record_between_the_parts_of_another_survives_a_crash_before_publishing():
    tape, rng = Tape(), random.Random(1)
    ask(tape, "anthropic", "small", "Done.", {"session-id": "s"})
    tape.relaunch()
    ask(tape, "anthropic", rng.randbytes(10**6).hex(" "), "Done.", {"session-id": "s"})
    small, first_part, *rest = tape.messages
    topic, db = [first_part, small, *rest], fold([]).db
    Pipeline(PRICES).process(db, topic)
    assert len(fold([[message] for message in topic], db=db).calls) == 2


def test_postgresql_takes_a_time_in_any_zone(database_url):
    at = datetime(2027, 1, 2, 9, tzinfo=timezone(timedelta(hours=16, seconds=29)))
    thread = Thread(user_id=USER, id="main", session_id="s", kind="main", started_at=at)
    with contextlib.closing(Postgres(database_url)) as db:
        db.migrate()
        tables.write(db, [Changes(generation=1, user_id=USER, session_id="s", rows=[thread])])
        assert db.rows("SELECT started_at FROM threads_rows") == [{"started_at": at}]


class Sized:
    def __init__(self, size):
        self.size = size

    def pack(self):
        self.size //= 4


def test_a_session_that_outgrows_the_cache_is_packed_before_others_are_dropped():
    cache = Cache(1000)
    states = {folds.Key(1, USER, str(size)): State(Sized(size), stamp=1) for size in (*range(8, 20), 1200)}
    for key, state in states.items():
        cache.put(key, state)
    assert cache.size == sum(state.fold.size for state in states.values()) < 1000
    assert all(cache.take(key, 1, 1) is state for key, state in states.items())
    assert cache.size == 0


def test_a_full_cache_drops_old_sessions_and_leaves_the_one_in_use_unpacked():
    cache, states = Cache(1000), [State(Sized(100), stamp=1) for _ in range(100)]
    for number, state in enumerate(states):
        cache.put(folds.Key(1, USER, str(number)), state)
        assert (state.fold.size, cache.size <= 1000) == (100, True)
