"""`turnlog doctor`, with the real clients and servers, and with stand-ins for clients that misbehave."""

import json
import socket
import subprocess
import sys
import threading

import offline
import psutil
import pytest
import real_clients
from dialects import ask
from fake_cxdb import FakeCxdb
from harness import SCRIPTS, wait_for
from tape import Tape
from test_real_clients import KEY, client_path, namespace  # noqa: F401

from turnlog.cli import doctor_asking, doctor_clients
from turnlog.cli.access import process_spool
from turnlog.cli.doctor_findings import Check, Finding, carry_out
from turnlog.proxy_edge.spool import Spool
from turnlog.sources import hook_entries, hook_settings
from turnlog.topics.settings import Settings

IDS = """settings claude.version claude.routing claude.proxy claude.login claude.quota claude.hooks
    codex.version codex.routing codex.proxy codex.login codex.quota codex.hooks codex.daemon codex.sdk
    spool broker database dead_letters drift cxdb.sink cxdb.server""".split()
CODEX = """
import json, sys
if "--version" in sys.argv:
    print("codex-cli 0.200.0")
elif "daemon" in sys.argv:
    print(json.dumps({"status": "running", "appServerVersion": "0.199.0", "cliVersion": "0.200.0"}))
elif "proxy" not in sys.argv:
    window = {"usedPercent": 100, "windowDurationMins": 300, "resetsAt": 1798880400}
    results = {
        "account/read": {"account": {"type": "chatgpt", "email": "dev@example.com", "planType": "pro"}},
        "account/rateLimits/read": {"rateLimits": {"primary": window, "secondary": None}},
    }
    for asked in map(json.loads, sys.stdin):
        if "id" in asked:
            print(json.dumps({"id": asked["id"], "result": results.get(asked["id"], {})}), flush=True)
"""


def doctor(laptop, under=(), **env):
    """The checks by id. Unless PATH is given, there is no client."""
    done = laptop.run("doctor", "--json", env={"PATH": SCRIPTS} | env, check=False, under=under)
    report = json.loads(done.stdout)
    found = {check.pop("id"): check for check in report["checks"]}
    assert list(found) == IDS and report["version"] == 1
    assert all(list(check) == ["status", "summary", "remedy", "data"] for check in found.values())
    assert all(check["remedy"] for check in found.values() if check["status"] in ("fail", "warn"))
    assert done.returncode == (not report["ok"]) == bool(having(found, "fail"))
    assert KEY not in done.stdout + done.stderr and "Traceback" not in done.stderr
    return found


def having(found, status):
    return {name for name, check in found.items() if check["status"] == status}


def program(folder, name, source):
    (folder / name).write_text(f"#!{sys.executable}\n{source}")
    (folder / name).chmod(0o755)


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_new_machine_without_clients_is_sound_and_stays_untouched(embedded):
    printed = embedded.run("doctor", env={"PATH": SCRIPTS}).stdout
    assert "skip     claude.version  `claude` is not on PATH\n" in printed and printed.endswith(
        "0 failures.\n"
    )
    assert not list(embedded.folder.iterdir())


def test_the_real_clients(embedded, client_path):  # noqa: F811
    env, config = {"PATH": client_path}, embedded.folder / ".codex/config.toml"
    with offline.only_reaching() as under:
        found = doctor(embedded, under, **env)
        assert having(found, "warn") == {"claude.login", "codex.login"} and not having(found, "fail")
        assert having(found, "unknown") == {"claude.quota", "codex.quota"}
        assert found["claude.version"]["data"]["version"] == real_clients.CLAUDE_VERSION
        assert found["codex.version"]["data"]["version"] == real_clients.CODEX_VERSION
        assert found["claude.routing"]["data"] == {"captures": True, "upstreams": ["api.anthropic.com"]}
        assert "Remote Control" in found["claude.proxy"]["summary"]
        assert "turnlog import --watch" in found["claude.proxy"]["remedy"]

        login = [*under, "codex", "login", "--with-api-key"]
        subprocess.run(login, env=embedded.env | env, input=KEY.encode(), capture_output=True, check=True)
        embedded.run("hooks", "install", env=env, under=under)
        # Codex has been told to trust each hook, but for another command.
        hooks = config.with_name("hooks.json")
        events = (
            "".join(f"_{c.lower()}" if c.isupper() else c for c in it)[1:]
            for it in hook_entries.EVENTS["codex"]
        )
        trust = "".join(f'[hooks.state."{hooks}:{it}:0:0"]\ntrusted_hash = "sha256:0"\n' for it in events)
        config.write_text(f'openai_base_url = "http://dev:{KEY}@127.0.0.1:9/{KEY}"\n{trust}')
        assert (
            hook_settings.status(Settings(embedded.env), "codex", {"CODEX_HOME": str(config.parent)}).state
            == "installed"
        )
        found = doctor(embedded, under, ANTHROPIC_API_KEY=KEY, **env)
    assert found["claude.login"]["data"] == {"logged_in": True, "method": "api_key", "plan": None}
    assert found["codex.login"]["data"] == {"logged_in": True, "method": "apiKey", "plan": None}
    assert found["codex.quota"]["status"] == "unknown"
    assert found["codex.routing"]["data"]["upstreams"] == ["127.0.0.1:9"]
    assert found["claude.hooks"]["status"] == "ok"
    assert having(found, "fail") == {"codex.hooks"} and found["codex.hooks"]["data"]["state"] == "untrusted"
    assert found["codex.daemon"]["data"]["state"] == "stopped"


def test_quota_a_daemon_that_the_sdk_cannot_reach_and_a_broken_client(embedded):
    program(embedded.folder, "codex", CODEX)
    program(embedded.folder, "claude", "raise SystemExit(1)")
    found = doctor(embedded, PATH=str(embedded.folder), CLAUDE_CODE_USE_BEDROCK="1")
    assert having(found, "fail") == {"claude.version"} and found["claude.login"]["status"] == "unknown"
    assert having(found, "warn") == {"claude.routing", "codex.quota", "codex.daemon"}
    assert "Amazon Bedrock" in found["claude.routing"]["summary"]
    assert found["codex.login"]["summary"] == "logged in, chatgpt, pro"
    assert found["codex.quota"]["summary"] == "100% of 5 hours used until 2027-01-02T09:00+00:00"
    assert found["codex.daemon"]["data"] == {"state": "running", "version": "0.199.0"}
    assert found["codex.sdk"]["data"] == {"attaches": False}


def test_a_client_that_hangs_is_ended_with_its_child(tmp_path, monkeypatch):
    pid = tmp_path / "pid"
    (tmp_path / "codex").write_text(f"#!/bin/sh\n/bin/sleep 600 &\necho $! > '{pid}'\nwait\n")
    (tmp_path / "codex").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(doctor_asking, "LIMIT_S", 1)
    assert [finding.status for finding in doctor_clients._codex_account()] == ["unknown", "unknown"]

    def ended():
        try:
            return psutil.Process(int(pid.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(ended)


def test_checks_run_side_by_side_and_a_stuck_one_hides_no_other():
    meeting, over = threading.Barrier(2), threading.Event()

    def meet():
        meeting.wait()
        return [Finding("ok", "met")]

    assert carry_out([Check([name], meet, "") for name in "ab"], 60) == dict.fromkeys(
        "ab", Finding("ok", "met")
    )
    found = carry_out([Check(["stuck", "behind"], over.wait, "push")], 0.01)
    over.set()
    assert found == {
        "stuck": Finding("fail", "no answer within 0.01 s", "push"),
        "behind": Finding("unknown", "see stuck"),
    }


def test_everything_is_broken_at_once(embedded, closed_port):
    embedded.home.mkdir()
    for name in ("config.toml", "spool.db", "turnlog.db"):
        (embedded.home / name).write_text("not what it should be " * 100)
    settings = embedded.folder / ".claude/settings.json"
    settings.parent.mkdir()
    handler = hook_entries.handler("claude-code", "Stop", embedded.home)
    handler["command"] = handler["command"].replace(sys.executable, "/gone/python")
    settings.write_text(json.dumps({"hooks": {"Stop": [{"hooks": [handler]}]}}))
    (embedded.folder / ".codex").mkdir()
    (embedded.folder / ".codex/hooks.json").write_text("{")
    program(embedded.folder, "claude", "print('2.1.358 (Claude Code)')")
    found = doctor(
        embedded,
        PATH=str(embedded.folder),
        ANTHROPIC_BASE_URL=KEY,
        TURNLOG_PARTITIONS="many",
        TURNLOG_CXDB_URL=f"http://dev:{KEY}@127.0.0.1:{closed_port}",
    )
    broken = {"settings", "claude.routing", "claude.hooks", "codex.hooks", "spool", "database", "cxdb.server"}
    assert having(found, "fail") == broken
    assert "config.toml" in found["settings"]["summary"]
    assert "/gone/python, which is missing" in found["claude.hooks"]["summary"]
    assert found["claude.version"]["status"] == "ok" and found["broker"]["status"] == "unknown"


def test_drift_dead_letters_cxdb_and_a_full_spool(embedded):
    settings = Settings(embedded.env)
    ask(tape := Tape(), "responses", headers={"originator": "codex_fridge", "user-agent": "codex/1.0.0"})
    with Spool(settings) as spool:
        spool.append(tape.user, [*tape.messages, b"no record"])
        process_spool(settings)
        spool.append(tape.user, [bytes(1_000_000)])
        with FakeCxdb() as cxdb:
            found = doctor(embedded, TURNLOG_SPOOL_CAP_MB="1", TURNLOG_CXDB_URL=cxdb.url)
        assert spool.depth() == 1
    assert having(found, "fail") == {"spool"} and "turnlog flush" in found["spool"]["remedy"]
    assert having(found, "warn") == {"drift", "dead_letters", "cxdb.sink"}
    assert found["drift"]["data"] == {"counts": {"originator codex_fridge": 1}}
    assert {"database", "cxdb.server"} <= having(found, "ok")


def test_a_team_before_with_and_without_its_worker(idle_team, closed_port):
    laptop = idle_team.laptop()
    found = doctor(laptop)
    assert having(found, "fail") == {"broker", "database"}
    assert all("turnlog worker" in found[name]["remedy"] for name in ("broker", "database"))

    worker = idle_team.start_worker()
    found = wait_for(lambda: (found := doctor(laptop))["broker"]["status"] == "ok" and found)
    assert found["broker"]["data"]["workers"] == 1
    assert {"database", "drift", "dead_letters"} <= having(found, "ok")

    found = doctor(laptop, TURNLOG_KAFKA=f"127.0.0.1:{closed_port}")
    assert having(found, "fail") == {"broker"} and found["database"]["status"] == "ok"
    worker.stop()
    found = doctor(laptop, TURNLOG_DATABASE_URL=f"postgresql://dev:{KEY}@127.0.0.1:{closed_port}/rows")
    assert having(found, "fail") == {"database"} and found["broker"]["status"] == "warn"
