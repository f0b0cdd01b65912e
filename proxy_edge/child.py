"""Runs the wrapped program so that it behaves as it would alone.

The child shares turnlog's terminal and process group. So the keys that send signals, and signals to
the group, reach it directly. turnlog passes on only those that came some other way.
"""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial

from .witness import Witness

if sys.platform == "win32":
    from .windows import command_line

    FROM_KEYBOARD = (signal.SIGINT, signal.SIGBREAK)
    FORWARDED = ()
else:
    FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
    FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

PR_SET_PDEATHSIG = 1


class Child:
    """A context in which turnlog's signals belong to the child. Enter it on the main thread."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._asked_to_stop = False

    def __enter__(self) -> "Child":
        # Any thread may catch a signal, and then a handler would not run while the main one waits.
        # So signals are read from a socket, in the order of their arrival.
        self._signals, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._old_bell = signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        # An ignored signal (nohup) stays ignored, so that the child inherits that.
        caught = [n for n in (*FROM_KEYBOARD, *FORWARDED) if signal.getsignal(n) != signal.SIG_IGN]
        if sys.platform != "win32":
            caught.append(signal.SIGCHLD)  # if it stayed ignored, the child's status would be discarded
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in caught}
        self._witness = Witness()
        return self

    def __exit__(self, *_: object) -> None:
        self._witness.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._old_bell)
        self._signals.close()
        self._bell.close()

    def start(self, command: list[str], environ: Mapping[str, str]) -> None:
        """Call it before any thread starts: it runs Python between fork and exec."""
        if sys.platform == "win32":
            self._process = subprocess.Popen(command_line(command), env=environ, close_fds=False)
            return
        prepare = _preparation(self._handlers[signal.SIGCHLD] == signal.SIG_IGN)
        self._process = _spawn(command, environ, prepare)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._handle_unread(early=True)

    def wait(self) -> int:
        """The exit status, or minus the signal that killed the child."""
        assert self._process
        if sys.platform == "win32":
            return self._process.wait()
        while True:
            changed, status = os.waitpid(self._process.pid, os.WUNTRACED | os.WNOHANG)
            if not changed:
                self._signals.recv(1, socket.MSG_PEEK)
                self._handle_unread()
            elif not os.WIFSTOPPED(status):
                self._process.returncode = os.waitstatus_to_exitcode(status)
                return self._process.returncode
            # The shell watches turnlog, so a suspended job needs turnlog to stop too. The terminal
            # sends SIGTTIN and SIGTTOU to both, and without a terminal no shell is watching.
            elif os.WSTOPSIG(status) not in (signal.SIGTTIN, signal.SIGTTOU):
                self._stop_too()

    def _stop_too(self) -> None:
        if sys.platform == "win32":
            return
        self._handle_unread()  # the signal that stopped the child may be among them
        if self._asked_to_stop or _in_foreground():
            self._asked_to_stop = False
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
            self._send(signal.SIGCONT)

    def _handle_unread(self, *, early: bool = False) -> None:
        if sys.platform != "win32":
            with contextlib.suppress(BlockingIOError):
                for number in self._signals.recv(256, socket.MSG_DONTWAIT):
                    self._handle(number, early)

    def _handle(self, number: int, early: bool) -> None:
        """An early signal may have come before the child existed."""
        if sys.platform != "win32" and number == signal.SIGTSTP:
            self._asked_to_stop = True
        to_group = self._witness.saw(number)
        if number in (*FROM_KEYBOARD, *FORWARDED):
            typed = number in FROM_KEYBOARD and _in_foreground()
            if early or not (typed or (to_group and self._shares_group())):
                self._send(number)

    def _shares_group(self) -> bool:
        with contextlib.suppress(OSError):
            if sys.platform != "win32" and self._process:
                return os.getpgid(self._process.pid) == os.getpgrp()
        return False

    def _send(self, number: int) -> None:
        # Popen.send_signal would reap the child behind the back of `wait`.
        if sys.platform != "win32" and self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self._process.pid, number)


def inherited_environ() -> dict[str, str]:
    """The environment, without the LC_CTYPE that Python sets for itself in the C locale."""
    environ = dict(os.environ)
    if sys.platform == "linux" and "LC_CTYPE" in environ:
        with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
            del environ["LC_CTYPE"]
            environ |= {name: value for name, _, value in entries if name == "LC_CTYPE"}
    return environ


def end_like(status: int) -> int:
    """Dies by the signal that killed the child, if one did. Otherwise returns the status to exit with."""
    if sys.platform == "win32":
        return status - 2**32 if status >= 2**31 else status  # sys.exit takes a signed 32-bit number
    if status >= 0:
        return status
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of turnlog would overwrite the child's
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    return 128 - status  # as process 1 of a container, turnlog survives its own signal


def _spawn(
    command: list[str], environ: Mapping[str, str], prepare: Callable[[], None]
) -> subprocess.Popen[bytes]:
    # Inherited descriptors, as in `<(...)`, stay open. Python's own are never inherited.
    run = partial(subprocess.Popen, env=environ, close_fds=False, preexec_fn=prepare)
    try:
        return run(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        import shutil

        # As `env` and shells do, take a text file with no `#!` for a shell script.
        script = shutil.which(command[0]) or command[0]
        with open(script, "rb") as file:
            if b"\0" in file.readline(256):
                raise
        return run(["/bin/sh", "--", script, *command[1:]])


def _preparation(ignore_children: bool) -> Callable[[], None]:
    """What the child does between fork and exec."""
    parent, prctl = os.getpid(), None
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        if sys.platform != "win32":
            if ignore_children:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            if prctl:  # a SIGKILL is meant for the child, and cannot be passed on
                prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
                if os.getppid() != parent:
                    signal.raise_signal(signal.SIGKILL)

    return prepare


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
