"""One server of the local cluster as a child process, and what every kind of server shares."""

import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

LOOPBACK = "127.0.0.1"
START_SECONDS = 120
STOP_SECONDS = 30


class ClusterError(Exception):
    """A fault that the user can mend. Its message is shown without a traceback."""


class Server(Protocol):
    def running(self) -> bool: ...

    def output(self) -> str: ...

    def stop(self) -> None: ...

    def kill(self) -> None: ...


class Process:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        stop_signal: str = "SIGTERM",
        kill_signal: str = "SIGKILL",
        **options: Any,
    ) -> None:
        self._log = log
        self._stop_signal = stop_signal
        self._kill_signal = kill_signal
        with log.open("ab") as output:
            self._log_start = output.tell()
            # A session of its own keeps Ctrl-C away, so that the owner decides the order of stopping.
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    def running(self) -> bool:
        return self._child.poll() is None

    def output(self) -> str:
        """What this run has printed, without earlier runs."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def stop(self) -> None:
        self._end(self._stop_signal)

    def kill(self) -> None:
        self._end(self._kill_signal)

    def _end(self, signal_name: str) -> None:
        self._child.send_signal(getattr(signal, signal_name) if os.name == "posix" else signal.SIGTERM)
        try:
            self._child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()


def run(what: str, command: Sequence[str], **options: Any) -> str:
    """Runs a set-up step to its end and returns what it printed."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise ClusterError(f"could not {what}:\n{last_lines(output)}")
    return output


def wait_until_ready(name: str, server: Server, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not ready():
        if not server.running():
            raise ClusterError(f"{name} exited while starting:\n{last_lines(server.output())}")
        if time.monotonic() > deadline:
            raise ClusterError(f"{name} was not ready in {START_SECONDS} s:\n{last_lines(server.output())}")
        time.sleep(0.1)


def last_lines(output: str) -> str:
    return "\n".join(output.splitlines()[-30:])


def is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def free_ports(count: int) -> list[int]:
    """Ports below the ephemeral range, so that no outgoing connection takes one during a restart."""
    candidates = filter(is_free, random.SystemRandom().sample(range(20_000, 32_000), 1000))
    return [next(candidates) for _ in range(count)]
