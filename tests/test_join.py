"""Joining, capturing and leaving, on the broker with TLS, SCRAM and ACLs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import offline
import psutil
import pytest
import service_stand_in
from crowd import read, spool, stored
from diaries import ClaudeDiary, CodexDiary
from fake_provider import FakeProvider, Reply
from harness import wait_for
from secured import SecuredTeam
from tape import Tape
from test_real_clients import Claude, Codex, client_path, namespace  # noqa: F401

from turnlog.cli import certificates
from turnlog.proxy_edge.spool import waiting
from turnlog.topics.settings import Settings

RECIPE = Path(__file__).parents[1] / "deploy" / "ci-job.sh"
AGENT = """
import json, os, sys, time, urllib.request
assert "TURNLOG_INVITATION" not in os.environ
body = {"model": "claude-opus-5-6", "stream": True, "messages": [{"role": "user", "content": input()}]}
body |= {"tools": [{"name": "Agent"}], "max_tokens": 9}
headers = {"content-type": "application/json", "x-claude-code-session-id": str(os.getpid())}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()
print("asked", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def company(tmp_path_factory, secured_kafka, postgres):
    name = f"test_{uuid.uuid4().hex[:12]}"
    with SecuredTeam(
        tmp_path_factory.mktemp("company"), secured_kafka, postgres.create_database(name)
    ) as team:
        team.start_worker(wait=False)
        yield team
    postgres.drop_database(name)


@pytest.fixture
def machine(company, request):
    machine = company.stranger(request.node.name[:30])
    machine.home = machine.folder / '100% $HOME\'s "dé"'
    machine.env["TURNLOG_HOME"] = str(machine.home)
    yield machine
    (machine.home / "joined.json").unlink(missing_ok=True)  # which ends its services, after a failure
    (machine.home / "shipper.ticket").unlink(missing_ok=True)


@pytest.fixture
def dead_end():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def prompts(machine, user=None):
    items = (item for item in read(machine)["items"].values() if user in (item["user_id"], None))
    return sorted(item["text"] for item in items if item["kind"] == "prompt")


def wait_for_prompts(company, user, *wanted):
    def equal():
        assert prompts(company.admin, user) == sorted(wanted)
        return True

    company.workers[0].wait_until_ready()
    wait_for(equal)


def diary(kind, machine, age=0, user="guess@laptop", **options):
    tape = Tape(user)
    tape.now = time.time() - age
    return kind(machine.folder, tape, **options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def processes(machine):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if str(machine.home) in (each.info["cmdline"] or [])]


def plainly(client, prompt):
    """The client as its user starts it, with no turnlog in front."""
    env = {name: value for name, value in client.laptop.env.items() if "TURNLOG" not in name} | client.env
    with FakeProvider([Reply("Fine.")]) as provider, offline.only_reaching(provider.port) as under:
        fake = f'model_providers.fake={{name="fake",base_url="{provider.url}/v1"}}'
        words = ["-p"] if client.name == "claude" else ["exec", "-c", "model_provider=fake", "-c", fake]
        done = subprocess.run(
            [*under, client.name, *words, prompt],
            env=env | {"ANTHROPIC_BASE_URL": provider.url},
            cwd=client.project,
            input="",
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert (done.returncode, done.stdout.strip()) == (0, "Fine."), done.stderr


def test_real_clients_are_captured_from_join_to_uninstall(company, machine, client_path):  # noqa: F811
    made, file = company.invite("ada@example.com"), company.folder / "ada.invitation"
    file.write_text(made.line() + "\r\n", "utf-16")
    manager = service_stand_in.put_on_path(machine)
    machine.env["CODEX_HOME"] = str(machine.folder / ".codex-work")  # the services must be told
    codex = Codex(machine, client_path)
    codex.project = codex.project.rename(machine.folder / "scullery")
    claude = Claude(machine, client_path)
    codex.configure(".codex-work/config.toml", codex.quiet)
    claude.configure(".claude/settings.json", '{\r\n\t"cleanupPeriodDays":  99 }')
    files = [machine.folder / name for name in (".claude/settings.json", ".codex-work/hooks.json")]
    before = [path.exists() and path.read_bytes() for path in files]
    old = diary(ClaudeDiary, machine, age=3600).turn("Private.")

    done = machine.run("join", file)
    assert "under systemd" in done.stdout and "prompts, answers" in done.stdout
    assert service_stand_in.registered(manager) == ["turnlog-shipper", "turnlog-watcher"]
    holders = [
        path for path, data in contents(machine.folder).items() if data and made.line().encode() in data
    ]
    assert holders == [machine.home / "invitation"] and holders[0].stat().st_mode & 0o077 == 0
    old.path.touch()
    plainly(claude, "From Claude.")
    plainly(codex, "From Codex.")
    wait_for_prompts(company, made.user, "From Claude.", "From Codex.")
    with stored(company.admin) as tables:
        kinds = tables.db.rows("SELECT DISTINCT kind FROM archive WHERE user_id = ?", [made.user])
    assert {row["kind"] for row in kinds} == {"launch", "signal", "transcript"}  # the proof, and both sources
    assert "From Codex." in machine.run("show", "latest").stdout
    assert json.loads(machine.run("status", "--json").stdout)["shipper_running"]

    done = machine.run("uninstall", env={"CODEX_HOME": ""})
    assert "Unshipped records: none." in done.stdout and f"turnlog revoke {made.id}" in done.stdout
    assert [path.exists() and path.read_bytes() for path in files] == before
    assert not service_stand_in.registered(manager) and not processes(machine)
    assert not {".config", ".turnlog-joined"} & set(os.listdir(machine.folder))
    assert not Settings(machine.env).kafka and prompts(machine) == ["From Claude.", "From Codex."]
    machine.run("uninstall", "--purge")
    plainly(claude, "After.")
    plainly(codex, "After.")
    assert not machine.home.exists()


def test_a_refusal_reads_as_one_and_changes_nothing(company, machine, dead_end):
    made, manager = company.invite("bob@example.com"), service_stand_in.put_on_path(machine)
    other = certificates.certificate_of(certificates.new_authority())
    cases = {
        "its password is wrong, or it was revoked": made._replace(kafka_password="not this one").line(),
        "certificate that cannot be trusted": made._replace(kafka_ca=other).line(),
        "cannot ship to Kafka": made._replace(kafka=dead_end).line(),
    }
    for cause, line in cases.items():
        done = machine.run("join", input=line, check=False)
        assert done.returncode == 1 and cause in done.stderr and "not this one" not in done.stderr
    said = machine.run("join", made.line(), check=False).stderr
    assert "other users can read" in said and made.line() not in said
    said = machine.run("join", input=made.line(), env={"TURNLOG_KAFKA": dead_end}, check=False).stderr
    assert "unset TURNLOG_KAFKA" in said
    assert not contents(machine.folder) and not (manager / "calls").exists()


def test_history_own_data_and_forget_with_no_service_manager(company, machine, dead_end):
    made = company.invite("eve@example.com")
    service_stand_in.put_on_path(machine, answers=False)
    resumed = diary(ClaudeDiary, machine, age=3600).turn("Begun before.")
    diary(CodexDiary, machine, age=3600).turn("History.")
    wire_only = ClaudeDiary(machine.folder, resumed.tape).turn("Only ever local.")
    wire_only.path.unlink()
    spool(machine, "guess@laptop", resumed.tape.messages)
    (config := machine.home / "config.toml").write_text("exit_wait_s = 5  # mine\n")

    variables = {"TURNLOG_INVITATION": made.line(), "TURNLOG_EXCLUDE": str(machine.folder / "own")}
    assert "turnlog join --start" in machine.run("join", env=variables).stdout
    assert not any(made.line() in str(each.environ()) for each in processes(machine))
    diary(ClaudeDiary, machine, directory=str(machine.folder / "own")).turn("Excluded.")
    resumed.tape.now = time.time()
    resumed.turn("Resumed after.")
    regret = diary(CodexDiary, machine).turn("A regrettable quince.")
    wait_for_prompts(company, made.user, "Begun before.", "Resumed after.", "A regrettable quince.")

    offline = {"TURNLOG_KAFKA": dead_end}
    assert regret.session in machine.run("search", "quince", "--json", env=offline).stdout
    assert len(machine.run("sessions", "--json", env=offline).stdout.splitlines()) == 3
    totals = machine.run("usage", "--json", env=offline).stdout.splitlines()
    assert sum(json.loads(row)["calls"] for row in totals) == 4  # the resumed session's first call, once
    machine.run("forget", "session", regret.session, "--yes", env=offline)
    assert "A regrettable quince." not in prompts(machine)
    wait_for_prompts(company, made.user, "Begun before.", "Resumed after.")
    assert "speaks only for" in machine.run("forget", "user", "ada@example.com", "--yes", check=False).stderr

    kept = [machine.home / "joined.json", config, machine.folder / ".claude" / "settings.json"]
    before = [path.read_bytes() for path in kept]
    machine.run("join", "--history")
    assert [path.read_bytes() for path in kept] == before
    wait_for_prompts(company, made.user, "Begun before.", "Resumed after.", "History.")
    other = company.invite("mallory@example.com").line()
    assert "turnlog uninstall" in machine.run("join", "-", input=other, check=False).stderr
    elsewhere = {"TURNLOG_HOME": str(machine.folder / "second")}
    assert "another home" in machine.run("uninstall", env=elsewhere, check=False).stderr

    # With a broker that it cannot reach, it goes on capturing for its own tables.
    (machine.home / "invitation").write_text(made._replace(kafka=dead_end).line())
    wait_for(lambda: not processes(machine), "the services of the old invitation to end")
    machine.run("join", "--start")
    settings, late = Settings(machine.env), diary(ClaudeDiary, machine)
    for prompt in ("Offline.", "Still offline."):
        depth = waiting(settings, "team")
        late.turn(prompt)
        wait_for(lambda: waiting(settings, "team") > depth, "the watcher")  # noqa: B023
    wait_for(lambda: "Still offline." in machine.run("show", "latest").stdout)
    assert "waits in the spool" in machine.run("forget", "session", "latest", "--yes").stdout
    assert waiting(settings, "team") == 1  # the order, and none of the text

    config.write_text("broken")
    assert "Unshipped records: 1 message (cannot ship to Kafka" in machine.run("uninstall").stdout
    assert waiting(settings, "team") == 1 and not (machine.home / "invitation").exists()
    wait_for(lambda: not processes(machine), "the services to end", 10)
    assert not kept[2].exists() and not (machine.folder / ".codex" / "hooks.json").exists()


@contextlib.contextmanager
def job(machine, made, prompt):
    with FakeProvider([Reply("Fixed.")]) as provider:
        # With no wait at exit, only the recipe's own flush is sure to ship.
        env = {
            "TURNLOG_INVITATION": made.line(),
            "ANTHROPIC_BASE_URL": provider.url,
            "TURNLOG_EXIT_WAIT_S": "0",
        }
        command = ["sh", RECIPE, "run", "--", sys.executable, "-c", AGENT]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(
            command, env=machine.env | env, cwd=machine.folder, text=True, **pipes
        ) as shell:
            print(prompt, file=shell.stdin, flush=True)
            assert shell.stdout.readline() == "asked\n", shell.stderr.read()
            yield shell


def test_the_ci_recipe_ships_also_when_the_job_is_cancelled(company, machine):
    made = company.invite("ci@example.com")
    machine.env |= {"TURNLOG_HOME": "", "TMPDIR": str(machine.folder)}
    with job(machine, made, "Fix the test.") as shell:
        assert (shell.communicate(timeout=120)[0], shell.returncode) == ("", 0)
    with job(machine, made, "Cancelled.") as shell:
        shell.terminate()
        assert shell.wait(120) == 128 + signal.SIGTERM
    assert not contents(machine.folder)
    wait_for_prompts(company, made.user, "Cancelled.", "Fix the test.")

    env = machine.env | {"TURNLOG_INVITATION": made._replace(kafka_password="stale").line()}
    done = subprocess.run(["sh", RECIPE, "run", "--", "echo", "ran"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (75, "") and "password is wrong" in done.stderr
