"""A laptop and a real broker that comes and goes."""

import asyncio
import contextlib
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from desk import Launch, Link, on_topic, records, status
from dialects import ask
from harness import Turnlog, wait_for
from tape import USER, Tape

from turnlog.proxy_edge import courier, shipper
from turnlog.proxy_edge.spool import Spool
from turnlog.topics.kafka import create_missing_topics
from turnlog.topics.settings import Settings

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

HUNG_LOOKUP = """
import socket, threading
from turnlog.proxy_edge.shipper import Shipper
from turnlog.topics.settings import Settings

asked = threading.Event()
socket.getaddrinfo = lambda *_: (asked.set(), threading.Event().wait())
shipper = Shipper(Settings())
asked.wait()
print(shipper.drain(0))
"""


@pytest.fixture
def bare(kafka):
    """The variables of a team that has no topics yet."""
    prefix = f"test-{uuid.uuid4().hex[:8]}"
    return {"TURNLOG_KAFKA": kafka.address, "TURNLOG_TOPIC_PREFIX": prefix, "TURNLOG_PARTITIONS": "1"}


@pytest.fixture
def direct(bare):
    asyncio.run(create_missing_topics(Settings(bare | {"TURNLOG_HOME": "no such folder"})))
    return bare


@pytest.fixture
def link(kafka):
    with Link(kafka.port) as link:
        yield link


@pytest.fixture
def member(tmp_path, direct, link):
    return Turnlog(tmp_path / "laptop", **direct | {"TURNLOG_KAFKA": link.address})


def sessions_shipped(env):
    return [head.session for head, *_ in records(on_topic(env, "raw")) if head.kind == "exchange"]


def wait_until_idle(laptop):
    def idle():
        now = status(laptop)
        return not now["spool_messages"] and not now["shipper_running"]

    wait_for(idle, "an empty spool and no shipper")


def fill(laptop):
    tape = Tape()
    ask(tape, "chat")
    with Spool(Settings(laptop.env)) as spool:
        spool.append(USER, tape.messages)


def couriers(laptop):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes()
            if b"proxy_edge.courier" in words and laptop.env["TURNLOG_TOPIC_PREFIX"].encode() in words:
                found.append(process)
    return found


def test_an_outage_costs_one_line_and_ships_in_order_with_no_further_launch(member, link, direct):
    link.cut()
    for names in ("ab", "cd"):
        with Launch(member) as launch:
            for name in names:
                launch.ask("Hello.", session=name)
            (line,) = launch.finish()
        assert f"cannot ship to Kafka at {link.address}" in line
        assert line.endswith("records wait in the spool and ship in the background")
    wait_for(lambda: status(member)["shipper_running"], "the shipper")
    now = status(member)
    assert (now["spool_messages"], now["gaps"], now["spool_oldest_age_s"] > 0) == (8, 0, True)
    link.state = "up"
    wait_until_idle(member)
    assert sessions_shipped(direct) == list("abcd")


def test_a_broker_that_dies_in_mid_session_and_returns_loses_nothing(member, link, direct):
    with Launch(member) as launch:
        launch.ask("Hello.", session="a")
        wait_for(lambda: sessions_shipped(direct) == ["a"] and not status(member)["spool_messages"])
        link.cut()
        launch.ask("Hello.", session="b")
        wait_for(lambda: status(member)["spool_messages"], "a record that waits")
        link.state = "up"
        launch.ask("Hello.", session="c")
        wait_for(lambda: sessions_shipped(direct) == list("abc"), "the records")
        assert launch.finish() == []
    wait_until_idle(member)


def test_a_connection_that_goes_silent_is_given_up_and_made_anew(member, link, direct, monkeypatch):
    monkeypatch.setattr(shipper, "BATCH_TIMEOUT_S", 2)
    fill(member)
    shipping = shipper.Shipper(Settings(member.env))
    assert shipping.drain(60, patient=True)
    link.state = "silent"
    fill(member)
    assert not shipping.drain(60)
    assert (shipping.trouble.endswith("(no answer)"), status(member)["spool_messages"]) == (True, 1)
    link.state = "up"
    assert shipping.drain(60, patient=True)
    assert len(on_topic(direct, "raw")) == 2


def test_exit_does_not_wait_for_a_blackhole_and_a_corrected_address_takes_over(member, link, kafka, direct):
    link.state = "silent"
    with Launch(member, TURNLOG_EXIT_WAIT_S="0") as launch:
        launch.ask("Hello.")
        (line,) = launch.finish()
    assert "did not answer within 0 s" in line
    wait_for(lambda: status(member)["shipper_running"], "the shipper")
    with Link(kafka.port, "down") as other:
        assert member.run(
            "flush", "--timeout", 0, env={"TURNLOG_KAFKA": other.address}, check=False
        ).returncode
        other.state = "up"
        wait_until_idle(member)
    assert sessions_shipped(direct) == ["one"]


def test_a_name_lookup_that_hangs_does_not_hold_exit(tmp_path):
    fill(laptop := Turnlog(tmp_path, TURNLOG_KAFKA="localhost:9092"))
    done = subprocess.run(
        [sys.executable, "-c", HUNG_LOOKUP], env=laptop.env, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"False", b"")


def test_a_missing_topic_is_named_and_waited_for(tmp_path, bare):
    laptop = Turnlog(tmp_path, **bare, TURNLOG_EXIT_WAIT_S="30")
    with Launch(laptop) as launch:
        launch.ask("Hello.")
        (line,) = launch.finish()
    assert f"the topic {bare['TURNLOG_TOPIC_PREFIX']}.raw does not exist" in line
    asyncio.run(create_missing_topics(Settings(laptop.env)))
    wait_until_idle(laptop)
    assert sessions_shipped(bare) == ["one"]


@linux
def test_one_courier_stays_holds_nothing_and_leaves_with_its_home(member, link):
    link.cut()
    fill(member)
    done = member.run("flush", "--timeout", 0, check=False)
    assert (done.returncode, "1 message remains in the spool" in done.stderr) == (1, True)
    for _ in range(2):  # before the first has its lock
        courier.leave_behind(Settings(member.env))
    wait_for(lambda: status(member)["shipper_running"] and len(couriers(member)) == 1, "one courier")
    (process,) = couriers(member)
    held = [str((process / name).readlink()) for name in ("cwd", "fd/0", "fd/1", "fd/2")]
    assert held == ["/", "/dev/null", "/dev/null", "/dev/null"]
    wait_for(lambda: shutil.rmtree(member.home, ignore_errors=True) or not member.home.exists())
    wait_for(lambda: not couriers(member), "the courier to leave")
    assert not member.home.exists()


def test_terminals_share_a_new_home(member, direct):
    del member.env["TURNLOG_USER"]
    with contextlib.ExitStack() as stack:
        launches = [stack.enter_context(Launch(member, TURNLOG_EXIT_WAIT_S="30")) for _ in range(4)]
        for turn in range(3):
            for number, launch in enumerate(launches):
                launch.ask(f"Turn {turn}.", session=f"{number}-{turn}")
        assert [launch.finish() for launch in launches] == [[]] * 4
    shipped = sessions_shipped(direct)
    by_launch = sorted(shipped, key=lambda name: name[0])
    assert by_launch == [f"{number}-{turn}" for number in range(4) for turn in range(3)]
    assert len({head.user for head, *_ in records(on_topic(direct, "raw"))}) == 1
    assert not (member.home / courier.TICKET).exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_ci_job_is_set_up_by_variables_and_drains_on_sigterm(member, direct):
    variables = {
        "TURNLOG_LABELS": "job=42,ref=main",
        "TURNLOG_REDACT": "ACME-\\d{2,6}\nzebra",
        "TURNLOG_EXIT_WAIT_S": "30",
    }
    with Launch(member, **variables) as launch:
        launch.ask("Use ACME-1234 and zebra.")
        launch.process.terminate()
        launch.process.wait(60)
        assert launch.finish(-signal.SIGTERM) == []
    shutil.rmtree(member.home)
    _, (_, exchange, body, _), (_, ending, _, _) = records(on_topic(direct, "raw"))
    assert (exchange.provenance.labels, ending.exit_status) == ({"job": "42", "ref": "main"}, 143)
    assert b"Use [REDACTED:custom] and [REDACTED:custom]." in body


def test_records_stay_in_the_mode_that_captured_them(member, direct):
    local = Turnlog(member.folder, TURNLOG_USER=member.user)
    with Launch(local) as launch:
        launch.ask("Private.", session="local")
        launch.finish()
    fill(member)
    done = local.run("flush", check=False)
    assert (done.returncode, "captured for a team" in done.stderr) == (1, True)
    assert local.run("export", "calls").stdout.count("\n") == 1
    local.run("run", "--", sys.executable, "-c", "")
    member.run("flush")
    assert [head.user for head, *_ in records(on_topic(direct, "raw"))] == [USER]
    assert status(member)["other_mode_messages"] == 2
