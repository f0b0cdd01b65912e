"""Tells a signal that was sent to turnlog's process group from one that was sent to turnlog alone.

No system reports the difference. So an idle `cat` stands in the group: if a signal killed it, the
child got that signal too. A group of its own for the child would also prevent repeats, but would
hide the child and its descendants from a SIGKILL or SIGSTOP to the group.
"""

import contextlib
import os
import signal
import socket
import sys
import time

ANSWER_WAIT_S = 1
SAME_SIGNAL_S = 1  # an older death had another cause, such as `pkill cat`

if sys.platform == "win32":

    class Witness:
        """Windows has no such signals."""

        def saw(self, number: int) -> bool:
            return False

        def close(self) -> None:
            pass

else:
    WATCHED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

    class Witness:
        """Ask it about each signal, one at a time, and about SIGCHLD, which dates its death."""

        def __init__(self) -> None:
            self._cat = _start()
            self._deaths: dict[int, float] = {}  # when, by signal

        def saw(self, number: int) -> bool:
            """False if in doubt: a repeated signal does less harm than a lost one."""
            if (cat := self._cat) and not _answers(cat[1]):
                self._cat = None
                if (cause := -_end(*cat)) in WATCHED:
                    self._cat, self._deaths[cause] = _start(), time.monotonic()
            died = self._deaths.pop(number, None)
            return died is not None and time.monotonic() - died < SAME_SIGNAL_S

        def close(self) -> None:
            cat, self._cat = self._cat, None
            if cat:
                _end(*cat)

    def _start() -> tuple[int, socket.socket] | None:
        """It ends with turnlog, when its input closes."""
        with contextlib.suppress(OSError):
            ours, theirs = socket.socketpair()
            with theirs:
                streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), stream) for stream in (0, 1, 2)]
                # These would make it dump core or stop.
                blocked = (signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
                pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=streams, setsigmask=blocked)
            ours.settimeout(ANSWER_WAIT_S)
            return pid, ours
        return None

    def _answers(line: socket.socket) -> bool:
        """A process with a fatal signal pending cannot."""
        try:
            line.send(b"?")
            return bool(line.recv(1))
        except OSError:
            return False

    def _end(pid: int, line: socket.socket) -> int:
        os.kill(pid, signal.SIGKILL)
        line.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
