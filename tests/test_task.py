"""`turnlog task` with the real SDK and the real Codex, offline, against the fake provider."""

import asyncio
import contextlib
import json
import os
import re
import select
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import offline
import psutil
import pytest
import real_clients
from fake_provider import FakeProvider, Reply, ToolCall
from harness import wait_for

from turnlog.cli import access
from turnlog.sinks import queries
from turnlog.topics.settings import Settings

OPEN = ("--sandbox", "danger-full-access")
NEVER_STARTED = "01a2d531-2d24-7840-8466-0ae37dfc1427"


class SlowProvider(FakeProvider):
    """While `go` is not set, a request waits. One that its client has left takes no reply."""

    def __init__(self):
        super().__init__([], websocket=False)
        self.go, self.waiting = threading.Event(), threading.Event()
        self.go.set()

    async def _responses(self, request):
        await request.read()
        while not self.go.is_set() and request.transport:
            self.waiting.set()
            await asyncio.sleep(0.02)
        if not request.transport:
            raise asyncio.CancelledError
        return await super()._responses(request)


class Desk:
    def __init__(self, laptop, provider, under):
        self.laptop, self.provider, self.under, self.processes = laptop, provider, under, []
        self.project = laptop.folder / "shop"
        self.project.mkdir()
        self.configure("")
        (laptop.folder / ".codex/auth.json").write_text('{"OPENAI_API_KEY": "dummy-key-for-tests"}')
        folders = [real_clients.install(), Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
        laptop.env |= {"PATH": os.pathsep.join(map(str, folders)), "SHELL": "/bin/bash"}

    def configure(self, text):
        (self.laptop.folder / ".codex").mkdir(exist_ok=True)
        config = f'analytics.enabled = false\nopenai_base_url = "{self.provider.url}/v1"\n{text}'
        (self.laptop.folder / ".codex/config.toml").write_text(config)

    def run(self, *words, **options):
        return self.laptop.run("task", *words, cwd=self.project, under=self.under, check=False, **options)

    def spawn(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True} | options
        process = subprocess.Popen(
            [*self.under, *command], env=self.laptop.env, cwd=self.project, start_new_session=True, **options
        )
        self.processes.append(process)
        return process

    def stalled(self, *words):
        """A task whose model request has no answer yet: its process, session and turn."""
        self.provider.go.clear()
        self.provider.waiting.clear()
        process = self.spawn(self.laptop.program, "task", *words, "--json")
        started = json.loads(process.stdout.readline())
        assert started["type"] == "task.started", started
        assert self.provider.waiting.wait(60)
        return process, started["session_id"], started["turn_id"]

    def order(self, *words):
        return result_of(self.laptop.run("task", *words, "--json", check=False).stdout)

    def rows(self, table):
        with access.tables(Settings(self.laptop.env)) as db:
            return list(queries.export(db, table, None))

    def texts(self, kind):
        return [item["text"] for item in self.rows("items") if item["kind"] == kind]

    def events(self, start):
        return [(row["type"], row["payload"]) for row in self.rows("events") if row["type"].startswith(start)]

    def check_billed(self):
        charged = [call["response_id"] for call in self.rows("calls") if call["cost_usd"]]
        assert sorted(charged) == sorted(bill["response_id"] for bill in self.provider.billed)


@pytest.fixture
def desk(embedded):
    if not offline.unshare_command():
        pytest.skip("the real Codex runs only in a network namespace, and `unshare` cannot make one here")
    with SlowProvider() as provider, offline.only_reaching(provider.port) as under:
        yield (desk := Desk(embedded, provider, under))
        for process in desk.processes:
            with contextlib.suppress(ProcessLookupError), process:
                os.killpg(process.pid, signal.SIGKILL)


def result_of(stdout):
    result = json.loads(stdout.splitlines()[-1])
    assert (result["version"], result["type"]) == (1, "task.result")
    return result


def owner_of(process):
    return psutil.Process(process.pid).children()[0]


def shell(command, **more):
    script = f"text((await tools.exec_command({json.dumps({'cmd': command} | more)})).output)"
    return Reply(tool_calls=[ToolCall("exec", script)])


def test_start_and_resume_are_one_session_and_an_unattended_approval_is_declined(desk):
    desk.provider.replies += [shell("echo quince > jar"), Reply("Made\x1b[2J it.", reasoning="Private.")]
    done = desk.run("start", "Make a jar", *OPEN, "-a", "never")
    assert (done.returncode, done.stdout) == (0, "Made\\x1b[2J it.\n"), done.stderr
    assert "turnlog:" not in done.stderr
    assert (desk.project / "jar").read_text() == "quince\n"

    desk.provider.replies += [shell("touch lid"), Reply("I may not.")]
    done = desk.run(
        "resume", "latest", "-", *OPEN, "-a", "untrusted", "--json", input="\ufeffAdd\r\na lid\r\n"
    )
    result = result_of(done.stdout)
    assert (result["status"], result["answer"], result["declined"]) == ("completed", "I may not.", 1)
    assert "touch lid" in done.stderr
    assert not (desk.project / "lid").exists()

    [session] = desk.rows("sessions")
    assert (session["id"], session["sources"]) == (result["session_id"], ["app_server", "wire"])
    assert (session["state"], session["surface"], session["approval"]) == ("ended", "sdk", None)
    assert (session["directory"], session["client_version"]) == (
        str(desk.project),
        real_clients.CODEX_VERSION,
    )
    assert desk.texts("prompt") == ["Make a jar", "Add\na lid"]
    desk.check_billed()
    turn = ["session.started", "turn.started", "turn.completed", "session.ended"]
    assert [kind for kind, _ in desk.events(("session", "turn"))] == turn * 2
    (_, asked), (_, settled) = desk.events("approval")
    assert "touch lid" in asked["command"]
    assert (settled["decision"], settled["by"]) == ("declined", "turnlog")
    assert "Private" not in str(desk.rows("events"))
    assert desk.rows("drift") == []


def test_a_terminal_is_asked_under_codexs_own_settings(desk):
    desk.configure('approval_policy = "on-request"\nsandbox_mode = "read-only"\n')
    desk.provider.replies += [
        shell(f"touch {name}", sandbox_permissions="require_escalated", justification="To write")
        for name in ("wanted", "last")
    ]
    patch = json.dumps("*** Begin Patch\n*** Add File: early\n+plum\n*** End Patch")
    desk.provider.replies.appendleft(
        Reply(tool_calls=[ToolCall("exec", f"await tools.apply_patch({patch})")])
    )
    keys, terminal = os.openpty()
    process = desk.spawn(
        desk.laptop.program, "task", "start", "Go", "--json", stdin=terminal, stderr=terminal
    )

    def question():
        shown = b""
        while not shown.endswith(b"[y/N] "):
            assert process.poll() is None, shown
            shown += os.read(keys, 4096) if select.select([keys], [], [], 0.2)[0] else b""
        return shown.decode()

    os.write(keys, b"y\n")  # before any question
    assert re.search("change files.*shop/early.*plum", question(), re.DOTALL)
    os.write(keys, b"\n")
    assert "touch wanted" in question()
    os.write(keys, b"y\n")
    assert "touch last" in question()
    wait_for(lambda: [row["approval"] for row in desk.rows("sessions")] == [{"kind": "approval"}])
    assert desk.order("interrupt", "latest")["status"] == "acknowledged"  # an open question blocks nothing
    assert result_of(process.communicate(timeout=60)[0])["error"]["code"] == "interrupted"
    os.close(keys), os.close(terminal)
    assert [path.name for path in desk.project.iterdir()] == ["wanted"]
    assert desk.events("approval.requested")[0][1]["paths"] == [str(desk.project / "early")]
    decisions = [payload["decision"] for _, payload in desk.events("approval.settled")]
    assert (process.returncode, decisions) == (130, ["declined", "accepted", "withdrawn"])


def test_steering_reaches_the_owner_and_its_timeout_stops_nothing(desk):
    desk.provider.replies += [Reply("Red."), Reply("Blue, then.")]
    process, session, turn = desk.stalled("start", "Pick a colour", *OPEN)
    assert {path.stat().st_mode & 0o077 for path in (desk.laptop.home / "tasks").rglob("*")} == {0}
    assert desk.order("interrupt", session, "--turn", "another")["error"]["code"] == "turn_over"
    assert result_of(desk.run("resume", session, "Me too", "--json").stdout)["error"]["code"] == "busy"
    owner_of(process).suspend()
    assert desk.order("steer", session, "Lost", "--timeout", "0.2")["error"]["code"] == "timeout"
    owner_of(process).resume()
    assert desk.order("steer", session[:13], "Not red")["turn_id"] == turn
    desk.provider.go.set()
    result = result_of(process.communicate(timeout=60)[0])
    assert (process.returncode, result["turn_id"], result["status"]) == (0, turn, "completed")
    assert desk.texts("prompt") == ["Pick a colour", "Not red"]
    assert desk.order("steer", session, "Too late")["error"]["code"] == "no_owner"


def test_a_timeout_and_ctrl_c_each_interrupt_their_turn(desk):
    desk.provider.go.clear()
    done = desk.run("start", "Think", *OPEN, "--timeout", "0.3", "--json")
    first = result_of(done.stdout)
    assert (done.returncode, first["status"], first["error"]["code"]) == (124, "interrupted", "timeout")

    process, _, turn = desk.stalled("resume", first["session_id"], "Think again")
    for each in psutil.Process(process.pid).children(recursive=True):
        if os.getpgid(each.pid) == process.pid:  # as a terminal does, but sparing the namespace's keeper
            each.send_signal(signal.SIGINT)
    assert result_of(process.communicate(timeout=60)[0])["error"]["code"] == "interrupted"
    assert [payload["turn_id"] for _, payload in desk.events("turn.interrupted")] == [first["turn_id"], turn]


def test_a_killed_owner_is_reported_and_leaves_no_codex_behind(desk):
    process, session, _ = desk.stalled("start", "Think", *OPEN)
    wait_for(lambda: desk.events("turn.started"))
    owner = owner_of(process)
    servers = [each for each in owner.children(recursive=True) if "app-server" in each.cmdline()]
    owner.kill()
    process.wait()
    assert desk.order("interrupt", session)["error"]["code"] == "owner_dead"
    assert len(servers) >= 2
    wait_for(lambda: not any(it.is_running() and it.status() != psutil.STATUS_ZOMBIE for it in servers))


def test_a_subagent_is_filed_under_its_root(desk):
    spawn = ToolCall(
        "spawn_agent", {"task_name": "count", "message": "Count jars"}, namespace="collaboration"
    )
    wait = Reply(tool_calls=[ToolCall("wait_agent", {}, namespace="collaboration")])
    script = iter([Reply(tool_calls=[spawn]), wait])

    def reply():
        of_child = "x-openai-subagent" in desk.provider.requests[-1].headers
        return Reply("Seven.") if of_child else next(script, Reply("It found seven."))

    desk.provider._next_reply = reply
    assert desk.run("start", "Delegate", *OPEN).stdout == "It found seven.\n"
    [child] = [thread["id"] for thread in desk.rows("threads") if thread["kind"] == "subagent"]
    spawned = [(row["type"], row["thread_id"]) for row in desk.rows("events") if row["thread_id"]]
    assert spawned == [("subagent.started", child), ("subagent.stopped", child)]
    assert (len(desk.rows("sessions")), desk.rows("drift")) == (1, [])


def test_a_broken_home_fails_no_task_and_a_failed_turn_does(desk):
    desk.laptop.home.write_text("not a folder")
    desk.provider.replies += [Reply("Fine.")]
    done = desk.run("start", "Hello", *OPEN)
    assert (done.returncode, done.stdout) == (0, "Fine.\n")
    assert "the task's record is incomplete" in done.stderr
    done = desk.run("start", "The provider has no reply left", *OPEN, "--json")
    assert (done.returncode, result_of(done.stdout)["error"]["code"]) == (1, "turn_failed")


def test_a_healthy_daemon_that_the_sdk_cannot_attach_to_is_passed_over(desk):
    desk.spawn("codex", "app-server", "--listen", "unix://", stderr=subprocess.DEVNULL)
    wait_for((desk.laptop.folder / ".codex/app-server-control/app-server-control.sock").exists)
    desk.provider.replies += [Reply("Fine.")]
    done = desk.run("start", "Hello", *OPEN, "--daemon")
    assert "the daemon is healthy, but the SDK cannot attach" in done.stderr
    assert [session["sources"] for session in desk.rows("sessions")] == [["app_server", "wire"]]


def test_a_turn_in_an_attached_daemon_comes_from_its_rollout(desk):
    """No daemon of today lets the SDK attach, so a plain app-server stands behind `proxy`."""
    wrapper = desk.laptop.folder / "bin/codex"
    wrapper.parent.mkdir()
    wrapper.write_text(
        """#!/bin/sh\n[ "$2" = daemon ] && exec echo '{"status": "running"}'\n"""
        f'[ "$2" = proxy ] && exec "{real_clients.install()}/codex" app-server\n'
    )
    wrapper.chmod(0o700)
    desk.laptop.env["PATH"] = f"{wrapper.parent}{os.pathsep}{desk.laptop.env['PATH']}"
    desk.provider.replies += [Reply("Fine.")]
    done = desk.run("start", "Hello", *OPEN, "--daemon")
    assert [session["sources"] for session in desk.rows("sessions")] == [["app_server", "transcript"]], done
    assert (desk.texts("prompt"), desk.texts("assistant")) == (["Hello"], ["Fine."])
    desk.check_billed()


def test_a_session_that_codex_does_not_have_is_refused(desk):
    done = desk.run("resume", NEVER_STARTED, "Hello", "--daemon", "--json")
    assert (done.returncode, result_of(done.stdout)["error"]["code"]) == (1, "refused")
    assert "the daemon is not running" in done.stderr
    assert desk.rows("sessions") == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["start", " "], "the prompt is empty"),
        (["start", "Hello", "--timeout", "nan"], "must be a number of seconds"),
        (["start", "Hello"], "no `codex` on PATH"),
        (["interrupt", ""], "the session's id is empty"),
    ],
)
def test_what_cannot_run_says_why(embedded, words, cause):
    done = embedded.run("task", *words, check=False, env={"PATH": str(embedded.folder)})
    assert (done.returncode > 0, cause in done.stderr) == (True, True), done.stderr
