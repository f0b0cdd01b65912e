"""Launches in real processes, with a recorder that only notes what it is given."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from wire_ends import PATIENCE_S, End

from turnlog.proxy_edge import witness

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")

TURNLOG = """
import os, sys, types

class Recorder:
    trouble = os.environ.get("TROUBLE")

    def __init__(self, settings, program):
        assert self.trouble != "crash"

    def submit(self, seen):
        self.note(seen.ending)

    def close(self, status):
        self.note(status)
        return self.trouble

    def note(self, word):
        with open("notes", "a") as notes:
            print(word, file=notes)

sys.modules["turnlog.proxy_edge.recorder"] = types.SimpleNamespace(Recorder=Recorder)
from turnlog.proxy_edge.launch import launch, serve
from turnlog.topics.settings import Settings
settings = Settings({"TURNLOG_HOME": "unused"})
sys.exit(serve(settings, 0) if sys.argv[1] == "edge" else launch(settings, sys.argv[1], sys.argv[2:]))
"""
CALL = """
import os, urllib.request
print(urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", b"{}").status, flush=True)
"""
# Runs a job in the foreground of its terminal, and answers each stop with `fg`.
SHELL = """
import fcntl, os, signal, subprocess, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
job = subprocess.Popen(sys.argv[1:], process_group=0, preexec_fn=lambda: os.tcsetpgrp(0, os.getpid()))
while os.WIFSTOPPED(status := os.waitpid(job.pid, os.WUNTRACED)[1]):
    print("stopped", flush=True)
    os.killpg(job.pid, signal.SIGCONT)
os._exit(os.waitstatus_to_exitcode(status))
"""


def python(code):
    return [sys.executable, "-c", code]


def run(code, *words):
    return [*python(TURNLOG), "run", *python(code), *words]


@pytest.fixture
def upstream():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_S)
        yield listener


@pytest.fixture
def start(tmp_path, upstream):
    environ = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    environ |= dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR"), str(tmp_path))
    environ["ANTHROPIC_BASE_URL"] = f"http://127.0.0.1:{upstream.getsockname()[1]}"
    with contextlib.ExitStack() as stack:

        def start(command, env=(), **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            options = pipes | {"start_new_session": True} | options
            process = subprocess.Popen(command, cwd=tmp_path, env=environ | dict(env), text=True, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def notes(tmp_path):
    return lambda: (tmp_path / "notes").read_text().split()


def finish(process, text=None):
    return (*process.communicate(text, PATIENCE_S), process.returncode)


def answer(upstream):
    with contextlib.closing(End(upstream.accept()[0])) as server:
        assert (server.head()[0], server.read(2)) == ("POST /v1/messages HTTP/1.1", b"{}")
        server.send("HTTP/1.1 200 OK", "Content-Length: 0")


def test_the_child_keeps_its_arguments_streams_and_status(start, notes):
    words = ["--help", "", "a 'b' \"c\" $d %e%", "--"]
    code = "import json, sys; print(json.dumps([input(), *sys.argv[1:]])); sys.exit(7)"
    assert finish(start(run(code, *words)), "typed") == (json.dumps(["typed", *words]) + "\n", "", 7)
    assert notes() == ["7"]


def test_nothing_slow_is_imported_before_the_child_starts(start):
    out, _, _ = finish(start(python("import sys, turnlog.proxy_edge.launch; print(*sys.modules)")))
    assert "subprocess" in out
    assert not {"aiohttp", "asyncio", "dataclasses", "logging", "pydantic", "ssl"} & set(out.split())


def test_a_launch_inside_a_launch_records_once(start, upstream, notes):
    process = start([*python(TURNLOG), "run", *run(CALL)])
    answer(upstream)
    assert (finish(process), notes()) == (("200\n", "", 0), ["complete", "0", "0"])


def test_a_broken_recorder_costs_one_line_and_no_call(start, upstream):
    process = start(run(CALL), {"TROUBLE": "crash"})
    answer(upstream)
    assert finish(process) == ("200\n", "turnlog: nothing was recorded: AssertionError()\n", 0)


def test_all_troubles_share_one_line(start):
    _, err, _ = finish(start(run(""), {"TROUBLE": "the broker\nis down", "CLAUDE_CODE_USE_BEDROCK": "1"}))
    assert err.count("\n") == 1 and "Bedrock; the broker is down" in err


def test_a_missing_command_exits_127(start):
    process = start([*python(TURNLOG), "run", "no-such-command"])
    assert finish(process) == ("", "turnlog: no-such-command: command not found\n", 127)


@posix
def test_a_file_that_is_not_executable_exits_126(start, tmp_path):
    (tmp_path / "plain").touch()
    process = start([*python(TURNLOG), "run", "./plain"])
    assert finish(process) == ("", "turnlog: ./plain: Permission denied\n", 126)


@posix
def test_settings_from_a_pipe_reach_claude_and_leave_no_file(start, tmp_path):
    (tmp_path / "claude").write_text('#!/bin/sh\n/bin/cat "$2"')
    (tmp_path / "claude").chmod(0o755)
    process = start([*python(TURNLOG), "claude", "--settings", "/dev/stdin"], {"PATH": str(tmp_path)})
    assert finish(process, '{"model": "m"}') == ('{"model": "m"}', "", 0)
    assert list(tmp_path.glob("turnlog-*")) == []


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_a_signal_is_forwarded_and_turnlog_drains_before_it_dies_alike(start, upstream, notes, name):
    number = getattr(signal, name)
    process = start(run(f"import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)\n{CALL}"))
    with contextlib.closing(End(upstream.accept()[0])) as server:
        server.head()
        process.send_signal(number)
        assert finish(process) == ("", "", -number)
    assert notes() == ["client_abort", str(128 + number)]


@posix
def test_an_ignored_signal_and_an_open_descriptor_are_inherited(start):
    code = "import os, signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, os.write(5, b'5 '))"
    process = start(["sh", "-c", "trap '' HUP; exec \"$@\" 5>&1", "sh", *run(code)])
    assert finish(process) == ("5 True 2\n", "", 0)


@pytest.fixture
def in_terminal(start):
    keyboard, terminal = os.openpty()

    def in_terminal(code):
        process = start([*python(SHELL), *run(code)], stdin=terminal, start_new_session=False)
        assert process.stdout.readline() == "ready\n"
        return process, lambda keys: os.write(keyboard, keys)

    yield in_terminal
    os.close(keyboard)
    os.close(terminal)


@posix
def test_ctrl_c_is_not_repeated_and_leaves_the_edge_running(in_terminal, upstream):
    # Outside the terminal's group, the child can get SIGINT only from turnlog.
    code = "import os; os.setpgid(0, 0); print('ready', flush=True)"
    process, press = in_terminal(f"{code}\n{CALL}\n{CALL}")
    press(b"\x03")
    answer(upstream)
    answer(upstream)
    assert finish(process) == ("200\n200\n", "", 0)


@posix
def test_ctrl_c_reaches_the_child(in_terminal):
    code = "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [2]); print('ready', flush=True)"
    process, press = in_terminal(f"{code}; print(int(s.sigwait([2])))")
    press(b"\x03")
    assert finish(process) == ("2\n", "", 0)


@posix
@pytest.mark.parametrize(
    ("suspend", "keys"),
    [("input()", b"\x1a"), ("os.kill(0, signal.SIGTSTP)", b""), ("signal.raise_signal(signal.SIGSTOP)", b"")],
)
def test_a_suspended_job_stops_once_and_resumes(in_terminal, upstream, suspend, keys):
    process, press = in_terminal(f"import os, signal; print('ready', flush=True); {suspend}; input()\n{CALL}")
    press(keys)
    assert process.stdout.readline() == "stopped\n"
    press(b"\n\n")
    answer(upstream)
    assert finish(process) == ("200\n", "", 0)


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_the_edge_alone_reports_trouble_once_and_drains_on_a_signal(start, upstream, notes, name):
    edge = start([*python(TURNLOG), "edge"], {"TROUBLE": "the broker is down"})
    address = edge.stderr.readline().split()[-1]
    assert edge.stderr.readline() == "turnlog: the broker is down\n"
    caller = start(python(CALL), {"ANTHROPIC_BASE_URL": address})
    answer(upstream)
    assert finish(caller) == ("200\n", "", 0)
    edge.send_signal(getattr(signal, name))
    assert (finish(edge), notes()) == (("", "", 0), ["complete", "0"])


def test_the_edge_alone_does_not_guess_whether_an_alias_is_meant_for_it(start):
    _, err, status = finish(start([*python(TURNLOG), "edge"], {"OPENAI_API_BASE": "http://127.0.0.1:9"}))
    assert status and "only OPENAI_API_BASE is set; set OPENAI_BASE_URL" in err


# Prints the number of each signal. SIGUSR2 ends it.
LISTEN = """
import os, signal
numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print(os.getpid(), flush=True)
while True:
    number = signal.sigwait(numbers)
    print(int(number), flush=True)
    if number == signal.SIGUSR2 and not signal.sigpending():
        break
"""


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_to_the_group_reaches_the_child_once(start, name):
    process, number = start(run(LISTEN)), getattr(signal, name)
    process.stdout.readline()
    # While turnlog is stopped, a repeat cannot merge with the first delivery.
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    os.killpg(process.pid, number)
    assert int(process.stdout.readline()) == number
    process.send_signal(signal.SIGCONT)
    process.send_signal(signal.SIGUSR2)
    assert finish(process) == (f"{signal.SIGUSR2:d}\n", "", 0)


@posix
def test_an_earlier_death_of_the_witness_swallows_no_signal(monkeypatch):
    with contextlib.closing(witness.Witness()) as watching:
        for window, seen in ((3600, True), (0, False)):
            monkeypatch.setattr(witness, "SAME_SIGNAL_S", window)
            os.kill(watching._cat[0], signal.SIGTERM)
            assert not watching.saw(signal.SIGCHLD)
            assert [watching.saw(signal.SIGTERM), watching.saw(signal.SIGTERM)] == [seen, False]


@posix
def test_a_signal_to_the_group_follows_a_child_that_left_it(start):
    process = start(run(f"import os; os.setpgid(0, 0)\n{LISTEN}"))
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGUSR2)
    assert finish(process) == (f"{signal.SIGUSR2:d}\n", "", 0)


@posix
@pytest.mark.parametrize("kill", ["killpg", "kill"])
def test_sigkill_leaves_no_orphan(start, kill):
    if kill == "kill" and sys.platform != "linux":
        pytest.skip("only Linux ends a child with its parent")
    process = start(run(LISTEN))
    process.stdout.readline()
    getattr(os, kill)(process.pid, signal.SIGKILL)
    assert finish(process) == ("", "", -signal.SIGKILL)  # an orphan would hold the pipes open


@posix
def test_an_ignored_sigchld_is_inherited_and_keeps_the_status(start):
    code = "import signal, sys; print(signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN); sys.exit(7)"
    process = start(run(code), preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
    assert finish(process) == ("True\n", "", 7)


@posix
@pytest.mark.parametrize(("content", "out", "status"), [("echo $1", "ran\n", 0), ("\0\1", "", 126)])
def test_a_script_needs_no_shebang(start, tmp_path, content, out, status):
    (tmp_path / "script").write_text(content)
    (tmp_path / "script").chmod(0o755)
    process = start([*python(TURNLOG), "run", "script", "ran"], {"PATH": str(tmp_path)})
    assert finish(process)[::2] == (out, status)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_the_child_keeps_its_locale(start, locale):
    process = start([*python(TURNLOG), "run", "sh", "-c", "echo $LC_CTYPE"], locale)
    assert finish(process) == (locale.get("LC_CTYPE", "") + "\n", "", 0)


def test_no_exit_handler_runs_beside_a_thread_that_is_still_loading(embedded):
    """OpenSSL's would crash the launch, and lose the child's status."""
    watched = "import atexit, turnlog.cli.main as m; atexit.register(print, 1); m.program()"
    busy = f"import threading as t; t.Thread(target=t.Event().wait, daemon=True).start(); {watched}"
    words = [sys.executable, "-c", busy, "run", "--", sys.executable, "-c", "print('child'); exit(3)"]
    done = subprocess.run(words, env=embedded.env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (3, "child\n")
