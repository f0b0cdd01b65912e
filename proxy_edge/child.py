"""Runs the wrapped program so that it behaves as it would alone.

The child shares turnlog's terminal and process group. So the keys that send signals reach it
directly, and turnlog passes on only those signals that came some other way.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping

if sys.platform == "win32":
    from .windows import command_line

    FROM_KEYBOARD = (signal.SIGINT, signal.SIGBREAK)
    FORWARDED = ()
else:
    FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
    FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Child:
    """A context in which turnlog's signals belong to the child. Enter it on the main thread."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._asked_to_stop = False

    def __enter__(self) -> "Child":
        # An ignored signal (nohup) stays ignored, so that the child inherits that.
        self._handlers = {
            number: signal.signal(number, self._on_signal)
            for number in (*FROM_KEYBOARD, *FORWARDED)
            if signal.getsignal(number) != signal.SIG_IGN
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, command: list[str], environ: Mapping[str, str]) -> None:
        line = command_line(command) if sys.platform == "win32" else command
        # Inherited descriptors, as in `<(...)`, stay open. Python's own are never inherited.
        self._process = subprocess.Popen(line, env=environ, close_fds=False)
        for number in self._early:
            self._send(number)

    def wait(self) -> int:
        """The exit status, or minus the signal that killed the child."""
        assert self._process
        if sys.platform == "win32":
            return self._process.wait()
        while os.WIFSTOPPED(status := os.waitpid(self._process.pid, os.WUNTRACED)[1]):
            # The shell watches turnlog, so a suspended job needs turnlog to stop too. The terminal
            # sends SIGTTIN and SIGTTOU to both, and without a terminal no shell is watching.
            by_terminal = os.WSTOPSIG(status) in (signal.SIGTTIN, signal.SIGTTOU)
            if not by_terminal and (self._asked_to_stop or _in_foreground()):
                self._asked_to_stop = False
                handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
                signal.signal(signal.SIGTSTP, handler)
                self._send(signal.SIGCONT)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode

    def _on_signal(self, number: int, _frame: object) -> None:
        if sys.platform != "win32" and number == signal.SIGTSTP:
            self._asked_to_stop = True
        if not self._process:
            self._early.append(number)
        elif number in FORWARDED or not _in_foreground():
            self._send(number)

    def _send(self, number: int) -> None:
        # Popen.send_signal would reap the child behind the back of `wait`.
        if sys.platform != "win32" and self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self._process.pid, number)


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


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
