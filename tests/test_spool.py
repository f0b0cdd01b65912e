"""Limits and faults on the laptop. The call always succeeds, and what is lost is counted."""

import base64
import os
import sys
import threading

import fake_provider
import pytest
from desk import Launch, records, spooled, status
from dialects import MODELS, user
from harness import wait_for
from tape import MESSAGES_URL

from turnlog.proxy_edge import recorder, writer
from turnlog.proxy_edge.observed import MAX_BODY_BYTES, Observed
from turnlog.proxy_edge.privacy import Privacy
from turnlog.proxy_edge.spool import Spool, SpoolFull
from turnlog.topics.errors import UserError
from turnlog.topics.settings import Settings

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and limits")


def noise(size):
    return base64.b64encode(os.urandom(size * 3 // 4)).decode()


def picture(size):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": noise(size)}}
    return [user([image, {"type": "text", "text": "What is this?"}])]


def seen(body=b"{}", session="one"):
    headers = [("x-claude-code-session-id", session)]
    return Observed("POST", MESSAGES_URL, headers, 1e9, [body], ended=4e9)


def gaps_of(laptop):
    return [row["gaps"] for row in laptop.export("launches")]


def test_at_the_cap_a_gap_is_counted_and_the_chain_restarts(embedded):
    with Launch(embedded, TURNLOG_SPOOL_CAP_MB="1") as launch:
        launch.ask("First.")
        launch.ask([user("First."), *picture(2 * 2**20)])
        launch.ask([user("First."), {"role": "assistant", "content": "Done."}, user("Third.")])
        (line,) = launch.finish()
    assert (
        line == "turnlog: capture is incomplete (the spool is at its cap of 1 MiB); exchanges not recorded: 1"
    )
    assert (status(embedded)["gaps"], gaps_of(embedded)) == (1, [1])
    assert [row["text"] for row in embedded.export("items") if row["kind"] == "prompt"] == [
        "First.",
        "Third.",
    ]
    assert embedded.export("dead_letters") == []


def test_the_gaps_of_a_killed_launch_reach_its_row(embedded):
    with Launch(embedded, TURNLOG_SPOOL_CAP_MB="0") as launch:
        launch.ask("One.")
        launch.ask("Two.")
        wait_for(lambda: status(embedded)["gaps"] == 2, "two gaps")
        launch.process.kill()
    (row,) = embedded.export("launches")
    assert (row["gaps"], row["ended_at"], row["directory"]) == (2, None, str(embedded.folder))
    assert status(embedded)["gaps"] == 2


@posix
def test_gaps_are_kept_on_a_disk_that_takes_no_byte(embedded):
    full = ("sh", "-c", 'ulimit -f 0; exec "$@"', "sh")
    start = embedded.start
    embedded.program, program = full[0], embedded.program
    embedded.start = lambda *words, **options: start(*full[1:], program, *words, **options)
    with Launch(embedded) as launch:
        launch.ask("One.")
        (line,) = launch.finish()
    embedded.program = program
    assert line.endswith("exchanges not recorded: 1")
    assert gaps_of(embedded) == [1]


def test_a_home_that_cannot_be_written_costs_one_line(embedded):
    embedded.home.write_text("a file, where a folder should be")
    with Launch(embedded) as launch:
        launch.ask("One.")
        (line,) = launch.finish()
    assert str(embedded.home) in line and line.endswith("exchanges not recorded: 1")


def test_a_bug_in_capture_is_a_gap_and_is_not_quoted(embedded, monkeypatch):
    def exchange(self, plain, real=writer.Writer.exchange):
        assert plain.request != b"private words", plain.request
        return real(self, plain)

    monkeypatch.setattr(writer.Writer, "exchange", exchange)
    recording = recorder.Recorder(Settings(embedded.env), "test")
    for body in (b"{}", b"private words", b"{}"):
        recording.submit(seen(body))
    assert recording.close(0) == "capture is incomplete (AssertionError); exchanges not recorded: 1"
    *exchanges, (_, ending, _, _) = list(records(spooled(Settings(embedded.env))))[1:]
    assert (len(exchanges), ending.gaps) == (2, 1)


def test_a_full_queue_drops_bodies_and_still_notes_a_paused_session(embedded, monkeypatch):
    settings, release = Settings(embedded.env), threading.Event()
    monkeypatch.setattr(recorder, "QUEUE_BYTES", 25_000)
    monkeypatch.setattr(writer.Writer, "begin", lambda _: release.wait())
    Privacy(settings).pause()
    recording = recorder.Recorder(settings, "test")
    for session in "abc":
        recording.submit(seen(b"x" * 10_000, session))
    release.set()
    assert "(capture fell behind); exchanges not recorded: 1" in recording.close(0)
    assert (Privacy(settings).level("c"), status(embedded)["gaps"]) == ("usage_only", 1)


def test_large_requests_reach_the_tables_and_larger_ones_keep_their_cost(team, monkeypatch):
    monkeypatch.setattr(fake_provider, "MAX_REQUEST_BYTES", 2 * MAX_BODY_BYTES)
    laptop = team.laptop()
    with Launch(laptop) as launch:
        launch.ask(picture(44 * 2**20), session="large")  # 33 MiB even when compressed
        launch.ask("x" * MAX_BODY_BYTES, session="too-large")
        launch.finish()
    laptop.run("flush")
    calls = laptop.wait_for_rows("calls", 2)
    assert {(row["session_id"], row["model"], row["cost_usd"] > 0) for row in calls} == {
        (name, MODELS["anthropic"], True) for name in ("large", "too-large")
    }
    items = laptop.wait_for_rows("items", 3)
    assert [(row["session_id"], row["text"]) for row in items if row["kind"] == "prompt"] == [
        ("large", "What is this?")
    ]
    assert (laptop.export("dead_letters"), status(laptop)["gaps"]) == ([], 0)


def test_a_record_is_spooled_whole_or_not_at_all(embedded):
    with Spool(Settings(embedded.env | {"TURNLOG_SPOOL_CAP_MB": "1"})) as spool:
        spool.append("me", [bytes(600_000)])
        with pytest.raises(SpoolFull):
            spool.append("me", [b"small", bytes(600_000)])
        assert spool.depth() == 1
        assert len(list(spool.batches())) == 1
        spool.append("me", [b"small", bytes(600_000)])  # what was read has made room


def test_removed_messages_leave_nothing_in_the_files(embedded):
    def files():
        return b"".join(path.read_bytes() for path in embedded.home.iterdir())

    with Spool(Settings(embedded.env)) as spool:
        spool.append("me", [b"telltale" * count for count in (1, 50, 50_000)])
        assert b"telltale" in files()
        assert len(list(spool.batches())) == 1
        assert b"telltale" not in files()


@posix
def test_every_file_is_private_whatever_the_umask(embedded):
    del embedded.env["TURNLOG_USER"]
    umask = os.umask(0)
    try:
        embedded.run("pause")
        embedded.run("resume")
        with Launch(embedded) as launch:
            launch.ask("One.")
            embedded.run("sessions")
            modes = {path.name: path.stat().st_mode for path in (embedded.home, *embedded.home.rglob("*"))}
    finally:
        os.umask(umask)
    assert {"spool.db", "spool.db-wal", "spool.db-shm", "privacy.db", "gaps", "user"} < modes.keys()
    assert [name for name, mode in modes.items() if mode & 0o077] == []


def test_status_creates_nothing_and_reports_what_it_cannot_read(embedded):
    assert (status(embedded)["spool_messages"], embedded.home.exists()) == (0, False)
    embedded.home.mkdir()
    for name in ("spool.db", "privacy.db"):
        (embedded.home / name).write_text("not a database" * 20)
    now = status(embedded)
    assert (now["spool_messages"], now["paused"], len(now["problems"])) == (None, None, 2)


def test_variables_add_to_the_files_protections(tmp_path):
    (tmp_path / "config.toml").write_text('redact = ["a"]\nexclude = ["~/a"]\nusage_only = false')
    variables = {"TURNLOG_REDACT": "b{1,2}:\nc", "TURNLOG_EXCLUDE": f"~/b{os.pathsep}~/c"}
    settings = Settings({"TURNLOG_HOME": str(tmp_path), "TURNLOG_USAGE_ONLY": "True"} | variables)
    assert (settings.redact, settings.exclude) == (["a", "b{1,2}:", "c"], ["~/a", "~/b", "~/c"])
    assert settings.usage_only is True
    with pytest.raises(UserError, match="TURNLOG_USAGE_ONLY must be true or false"):
        Settings({"TURNLOG_HOME": str(tmp_path), "TURNLOG_USAGE_ONLY": "yes please"})
