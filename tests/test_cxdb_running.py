"""The CXDB sink as people run it: from a laptop with no server, and in a team's workers."""

import asyncio
import contextlib
import json
import os
import random
import re
import time

import httpx
import pytest
from aiokafka import AIOKafkaConsumer
from crowd import busy_tape, deliver, settle, spool, stored
from desk import Launch
from dialects import ask
from fake_cxdb import FakeCxdb, Link, Reader, assert_mirrors, said, titles
from harness import wait_for
from tape import Tape

from turnlog.sinks.cxdb import pending
from turnlog.topics import kafka, sqlite
from turnlog.topics.settings import Settings

TOKEN = "a-token-for-cxdb"


@pytest.fixture
def server():
    with FakeCxdb() as fake:
        yield fake


@pytest.fixture
def reader(server):
    reader = Reader(server.url)
    with contextlib.closing(reader.http):
        yield reader


@pytest.fixture
def link(server, tmp_path):
    with Link(server.url) as link:
        link.token, link.env = TOKEN, {"TURNLOG_CXDB_URL": link.url, "TURNLOG_CXDB_TOKEN": TOKEN}
        yield link
        for lock in tmp_path.rglob("follower-*.lock"):  # which ends the follower
            lock.unlink()


def record(laptop, prompt, session="one"):
    tape = Tape(laptop.user)
    tape.launches = random.getrandbits(60)
    tape.relaunch()
    ask(tape, "anthropic", prompt, "Done.", {"x-claude-code-session-id": session})
    spool(laptop, laptop.user, tape.messages)


def mirrors(reader, laptop):
    with stored(laptop) as tables:
        assert pending.backlog(tables.db) == 0
        return assert_mirrors(reader, tables, laptop.user)


def status(laptop):
    return json.loads(laptop.run("status", "--json").stdout)["cxdb"]


def test_a_launch_reaches_cxdb_with_no_flush_and_never_waits_for_it(embedded, link, reader):
    def shown():
        return next(iter(reader.histories(embedded.user).values()), [])

    with Launch(embedded, **link.env) as launch:
        launch.ask("Hello.")
        wait_for(lambda: list(said(shown())) == [("prompt", "Hello."), ("assistant", "Done.")])
        link.fault = lambda *_: "hang"
        launch.ask("Anyone?", session="two")
        wait_for(lambda: link.faults)
        assert launch.finish() == []
    assert len(embedded.export("sessions")) == 2
    link.fault = lambda *_: None
    link.thaw.set()
    wait_for(lambda: mirrors(reader, embedded) and titles(shown()) == ["Session started", "Session ended"])
    [lock] = embedded.home.glob("follower-*.lock")
    with pytest.raises(sqlite.Busy), sqlite.exclusive(lock, 0):
        pass
    os.utime(lock, (0, 0))  # no launch has called for long
    with sqlite.exclusive(lock, 60):
        assert mirrors(reader, embedded)


def test_the_follower_outwaits_an_outage_and_a_launch_without_the_address_ends_it(embedded, link, reader):
    embedded.env |= link.env
    link.fault = lambda *_: 503
    with Launch(embedded) as launch:
        launch.ask("Hi.")
        launch.finish()
    wait_for(lambda: link.faults and status(embedded)["backlog"])
    [lock] = embedded.home.glob("follower-*.lock")
    os.utime(lock, (time.time() - 3600,) * 2)
    link.fault = lambda *_: None
    wait_for(lambda: reader.find(user=embedded.user))
    embedded.run("run", "--", "true", env={"TURNLOG_CXDB_URL": ""})
    assert not lock.exists()


def test_status_names_a_malformed_address(embedded):
    done = embedded.run("status", env={"TURNLOG_CXDB_URL": "localhost:9010"}, check=False)
    assert done.returncode == 1 and "TURNLOG_CXDB_URL must be like" in done.stdout


def test_a_usage_only_session_has_tokens_and_no_text(embedded, link, reader):
    with Launch(embedded, TURNLOG_USAGE_ONLY="1") as launch:
        launch.ask("Private question.", "Private answer.")
        launch.finish()
    embedded.run("flush", env=link.env)
    [(_, turn, _)] = reader.histories(embedded.user).values()
    [call] = embedded.export("calls")
    assert turn["turn"]["metrics"]["output_tokens"] == call["output_tokens"] > 0
    assert not [body for _, _, body in link.requests if b"Private" in body]


def test_flush_fails_clearly_and_queries_do_not(embedded, link, reader):
    record(embedded, "Hello.")
    embedded.env |= link.env
    assert status(embedded) == {"url": None, "backlog": 1, "trouble": "the sink has not run yet"}
    assert link.requests == []
    for variables, cause in (
        ({"TURNLOG_CXDB_URL": "localhost:9010"}, "TURNLOG_CXDB_URL must be like"),
        ({"TURNLOG_CXDB_TOKEN": "wrong\ttoken"}, "TURNLOG_CXDB_TOKEN must be"),
        ({"TURNLOG_CXDB_TOKEN": "wrong"}, "behind on 1 session: CXDB at .* 401: check TURNLOG_CXDB_TOKEN"),
    ):
        failed = embedded.run("flush", env=variables, check=False)
        assert failed.returncode == 1 and re.search(cause, failed.stderr) and "wrong" not in failed.stderr
    assert re.search(r"CXDB +behind on 1 session; .*401", embedded.run("status").stdout)
    embedded.run("flush")
    assert status(embedded) == {"url": link.url, "backlog": 0, "trouble": None}
    assert mirrors(reader, embedded)


def test_an_emptied_server_is_filled_again_and_a_new_address_is_not(embedded, server, link, reader):
    embedded.env |= link.env
    for session in ("one", "two"):
        server.wipe()
        record(embedded, session, session)
        embedded.run("flush")
    assert len(mirrors(reader, embedded)) == 2
    turns = len(server.turns)
    embedded.run("flush", env={"TURNLOG_CXDB_URL": server.url})
    assert len(server.turns) == turns


def test_dead_retry_and_forget_in_embedded_mode(embedded, link, reader):
    embedded.env |= link.env
    link.fault = lambda _, __, body: 413 if b"Done." in body else None
    record(embedded, "Hello.")
    embedded.run("flush")
    assert "answered 413" in embedded.run("dead").stdout
    link.fault = lambda *_: None
    embedded.run("dead", "retry")
    assert mirrors(reader, embedded) and embedded.export("dead_letters") == []
    told = embedded.run("forget", "session", "one", "--yes").stdout
    [context] = reader.find(session="one")
    assert "CXDB cannot delete" in told and f"contexts: {context}." in told
    assert titles(reader.items(context)) == ["Session started", "Withdrawn"]


def test_an_outage_delays_only_the_sink_and_a_refusal_reaches_the_dead_topic(idle_team, link, reader):
    async def first_dead_letter():
        async with kafka.inspecting(settings) as broker:
            assert kafka.consumer_group(settings) != (group := f"{idle_team.topic_prefix}-cxdb")
            assert group in [each[0] for each in await broker.admin.list_consumer_groups()]
        topic = kafka.topic_name(settings, "dead")
        async with AIOKafkaConsumer(
            topic, bootstrap_servers=settings.kafka, auto_offset_reset="earliest"
        ) as dead:
            return await asyncio.wait_for(dead.getone(), 60)

    link.fault = lambda *_: "hang"
    worker, laptop = idle_team.start_worker(TURNLOG_METRICS="127.0.0.1:0", **link.env), idle_team.laptop()
    settings, page = Settings(laptop.env), re.search(r"http://\S+/metrics", worker.log)[0]
    for count, session in enumerate(("one", "two"), 1):
        record(laptop, f"Hello {session}.", session)
        laptop.run("flush")
        laptop.wait_for_rows("calls", count)
        wait_for(lambda: link.faults)
    settle(laptop)
    assert status(laptop)["backlog"] == 2
    wait_for(lambda: "turnlog_cxdb_backlog_sessions 2.0" in httpx.get(page, trust_env=False).text)
    link.fault = lambda _, __, body: 422 if b'"text":"Hello two."' in body else None
    link.thaw.set()
    [letter] = laptop.wait_for_rows("dead_letters", 1)
    assert dict(asyncio.run(first_dead_letter()).headers)["record"].decode() == letter["record_id"]
    link.fault = lambda *_: None
    laptop.run("dead", "retry")
    wait_for(lambda: mirrors(reader, laptop) and not laptop.export("dead_letters"))
    link.fault, faults = lambda *_: "hang", link.faults
    link.thaw.clear()
    laptop.run("forget", "session", "one", "--yes")
    wait_for(lambda: link.faults > faults)
    assert worker.stop() == 0 and TOKEN not in worker.log


def test_killed_workers_and_lost_replies_leave_each_turn_once(idle_team, link, reader):
    rng, laptop = random.Random(6), idle_team.laptop(TURNLOG_USER="ada@example.com")
    first = idle_team.start_worker()
    deliver(laptop, laptop.user, busy_tape(laptop.user, 60).messages)
    settle(laptop)
    first.stop()

    def start(group):
        """Under a new prefix, since a killed member holds up its group for ten seconds."""
        prefix = f"{idle_team.topic_prefix}-{group}"
        return idle_team.start_worker(wait=False, TURNLOG_TOPIC_PREFIX=prefix, **link.env)

    for number in range(3):
        worker, limit = start(number), len(link.writes) + rng.randint(5, 25)

        def fault(method, *_, worker=worker, limit=limit):
            if method == "POST" and len(link.writes) >= limit:
                worker.kill()  # with this request on its way
            return "lose reply" if rng.random() < 0.04 else None

        link.fault = fault
        assert worker.process.wait(60) == -9
    link.fault = lambda *_: "lose reply" if rng.random() < 0.02 else None
    for _ in range(2):
        start("last")
    wait_for(lambda: mirrors(reader, laptop))
    assert link.faults
