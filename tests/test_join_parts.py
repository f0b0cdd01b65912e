"""What joining needs no broker for: services, what counts as history, the own copy, and cleaning up."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import service_stand_in
import zstandard
from crowd import busy_tape, read, spool
from diaries import ClaudeDiary, CodexDiary
from harness import wait_for

from turnlog.cli import services
from turnlog.proxy_edge import membership
from turnlog.proxy_edge.spool import Spool, waiting
from turnlog.sources.importer import Importer, Report
from turnlog.sources.transcript_files import find
from turnlog.topics.invitation import Invitation
from turnlog.topics.settings import Settings

RECIPE = Path(__file__).parents[1] / "deploy" / "ci-job.sh"
ODD = '100%h $HOME\'s "dé" <a&b> ;'


def enrol(machine):
    """As `turnlog join` leaves a home. Its broker is a port that nothing can listen on."""
    made = Invitation("id", machine.user, "11" * 32, 0, "127.0.0.1:0", "turnlog", False, "", "PLAIN", "", "")
    Settings(machine.env).private_file("invitation").write_text(made.line())
    membership.save(machine.home, membership.Membership(time.time(), machine.user, {}, []))


@pytest.mark.parametrize("kind", [services.Systemd, services.Launchd, services.TaskScheduler])
def test_each_manager_runs_the_services_and_forgets_them(kind, embedded, monkeypatch):
    embedded.home = home = embedded.folder / ODD
    embedded.env["TURNLOG_HOME"] = str(home)
    state = service_stand_in.put_on_path(embedded)
    for name in ("PATH", "HOME"):
        monkeypatch.setenv(name, embedded.env[name])
    enrol(embedded)
    manager = kind(home, {})
    try:
        manager.greet()
        manager.install()
        manager.install()
        assert service_stand_in.command_in(manager.file("watcher"))[-2:] == ["watcher", str(home)]
        wait_for(lambda: all(membership.runs(home, each) for each in membership.SERVICES), "the services")
        assert manager.remove() and not manager.remove()
        wait_for(lambda: not any(membership.runs(home, each) for each in membership.SERVICES), "their end")
    finally:
        (home / membership.FILE).unlink()
    assert not service_stand_in.registered(state) and not manager.file("shipper").exists()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_itself_reads_the_unit_as_meant(tmp_path):
    unit = tmp_path / "turnlog-watcher.service"
    unit.write_bytes(services.Systemd(tmp_path / ODD, {}).definition("watcher"))
    env = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_LOG_LEVEL": "debug"}
    command = [shutil.which("systemd-analyze"), "--user", "--man=no", "verify", unit]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and f"{unit}:" not in done.stderr, done.stderr
    [line] = set(re.findall("Command Line: (.*turnlog.cli.daemon.*)", done.stdout))
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
    assert words[-1] == str(tmp_path / ODD).replace("$", "$$")  # it halves these when it runs the command


def test_since_goes_by_the_time_of_messages(embedded):
    touched, retitled, resumed = (ClaudeDiary(embedded.folder).turn("Old.") for _ in range(3))
    moved, packed, woken = (CodexDiary(embedded.folder).turn("Old.") for _ in range(3))
    since = time.time() - 60
    for each in (touched, retitled, resumed, moved, packed, woken):
        text = re.sub(r'"timestamp":"\d{4}', '"timestamp":"2020', each.path.read_text())
        each.path.write_text(text)
        each.tape.now = time.time()
    retitled.write(type="custom-title", customTitle="Renamed")
    os.renames(moved.path, embedded.folder / ".codex" / "archived_sessions" / moved.path.name)
    packed.path.with_suffix(".jsonl.zst").write_bytes(zstandard.compress(packed.path.read_bytes()))
    packed.path.unlink()
    with contextlib.closing(Importer(Settings(embedded.env), int, since=since)) as importer:

        def taken():
            importer.take(importer.changed(find([embedded.folder], []).values()), report := Report())
            assert not report.problems
            return report.sessions

        assert not taken() and not waiting(Settings(embedded.env), "embedded")
        resumed.turn("New."), woken.turn("New.")
        assert taken() == {resumed.session, woken.session}
    texts = sorted(item["text"] for item in embedded.export("items") if item["kind"] == "prompt")
    assert texts == ["New.", "New.", "Old.", "Old."]


def test_a_watcher_from_before_joining_uploads_no_history(embedded):
    ClaudeDiary(embedded.folder).turn("Old.")
    with embedded.start("import", "--watch", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        try:
            wait_for(lambda: (embedded.home / "imports.db").exists(), "the watcher")
            enrol(embedded)
            assert b"joined a team" in watcher.communicate(timeout=60)[1]
        finally:
            watcher.kill()
    assert not waiting(Settings(embedded.env), "team")


def test_the_own_copy_is_folded_unasked_and_never_holds_up_the_team(embedded, monkeypatch):
    enrol(embedded)
    monkeypatch.setattr("turnlog.proxy_edge.spool.COPY_BACKLOG_BYTES", 2**15)
    monkeypatch.setenv("HOME", embedded.env["HOME"])
    settings, messages = Settings(embedded.env), busy_tape(embedded.user, 30).messages
    spool(embedded, embedded.user, messages)
    wait_for(lambda: not waiting(settings, "embedded") and not membership.runs(embedded.home, "tables"))
    assert read(embedded)["calls"] and waiting(settings, "team") == len(messages)
    (embedded.home / "spool.db").write_text("damaged" * 100)
    with Spool(settings) as opened:
        opened.append(embedded.user, messages[:1])
        assert opened.depth() == len(messages) + 1


def test_uninstall_on_a_home_that_never_joined(embedded):
    service_stand_in.put_on_path(embedded, answers=False)
    embedded.run("uninstall")
    assert not os.listdir(embedded.folder)
    ClaudeDiary(embedded.folder).turn("Mine.")
    embedded.run("import")
    embedded.run("hooks", "install", "codex")
    (embedded.folder / ".claude" / "settings.json").write_text("{not json")
    foreign = {"config.toml": 'model = "gpt"', "notes.txt": "", "hooks/pre-commit": "", "tasks/a.json": "{}"}
    for name, text in foreign.items():
        (embedded.home / name).parent.mkdir(exist_ok=True)
        (embedded.home / name).write_text(text)
    (embedded.home / "invitation").write_text("damaged")
    (embedded.home / "team-spool.db").write_text("damaged" * 100)
    done = embedded.run("uninstall", "--purge", check=False)
    assert done.returncode == 1 and "team-spool.db" in done.stderr
    left = {str(path.relative_to(embedded.home)) for path in embedded.home.rglob("*") if path.is_file()}
    assert left == set(foreign) and not (embedded.folder / ".codex").exists()


def test_the_ci_recipe_fails_and_keeps_the_spool_if_records_remain(tmp_path):
    (tmp_path / "turnlog").write_text('#!/bin/sh\ncase $1 in flush) exit 1;; claude) exit "$2";; esac\n')
    (tmp_path / "turnlog").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "TMPDIR": str(tmp_path), "TURNLOG_INVITATION": "x"}
    for agent, job in (("0", 75), ("3", 3)):
        done = subprocess.run(["sh", RECIPE, "claude", agent], env=env, capture_output=True, text=True)
        assert done.returncode == job and os.path.isdir(re.match("Keep (.*?), ", done.stderr)[1])
