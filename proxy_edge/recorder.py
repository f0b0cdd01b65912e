"""Takes exchanges from the relay and records them in a thread. Nothing here can fail a call."""

import os
import queue
import threading
import time
from pathlib import PurePath
from typing import TYPE_CHECKING

from ..topics.settings import Settings
from .observed import Observed

if TYPE_CHECKING:
    from .writer import Writer

QUEUE_BYTES = 512 * 2**20
SPOOL_WAIT_S = 30  # at exit, for the local disk
SHIP_WAIT_S = 3  # at exit, for the broker


class Recorder:
    def __init__(self, settings: Settings, program: str) -> None:
        self._queue: queue.SimpleQueue[tuple[Observed, int] | None] = queue.SimpleQueue()
        self._queued_bytes = self._done_bytes = 0  # each has one writing thread, so no lock is needed
        self._submitted = self._recorded = self._refused = self._failed = 0
        self._fault: str | None = None
        self._exit_status: int | None = None
        self._writer: Writer | None = None
        self._thread = threading.Thread(target=self._run, args=(settings, program, time.time()), daemon=True)
        self._thread.start()

    def submit(self, seen: Observed) -> None:
        size = sum(map(len, seen.request)) + sum(len(piece) for _, piece in seen.response)
        self._submitted += 1
        if self._queued_bytes - self._done_bytes + size > QUEUE_BYTES:
            self._refused += 1
            self._fault = "capture fell behind"
            return
        self._queued_bytes += size
        self._queue.put((seen, size))

    @property
    def trouble(self) -> str | None:
        """A phrase about degraded capture so far."""
        if self._fault:
            return self._lost(self._refused + self._failed)
        return self._writer.trouble if self._writer else None

    def close(self, exit_status: int | None) -> str | None:
        self._exit_status = exit_status
        self._queue.put(None)
        self._thread.join(SPOOL_WAIT_S)
        if self._fault or self._thread.is_alive() or not self._writer:
            return self._lost(self._submitted - self._recorded)
        return self._writer.hand_over(SHIP_WAIT_S)

    def _lost(self, count: int) -> str:
        return (
            f"capture is incomplete ({self._fault or 'the spool is busy'}); exchanges not recorded: {count}"
        )

    def _run(self, settings: Settings, program: str, started: float) -> None:
        def attempt(seen: Observed | None = None) -> bool:
            try:
                if self._writer is None:
                    from .writer import Writer  # slow to import, so not before the child starts

                    self._writer = Writer(settings, PurePath(program).name, os.getcwd(), started)
                if seen:
                    self._writer.exchange(seen)
            except Exception as error:
                self._fault = _cause(error)
                return False
            return True

        attempt()
        while job := self._queue.get():
            recorded = attempt(job[0])
            self._recorded += recorded
            self._failed += not recorded
            self._done_bytes += job[1]
        try:
            if self._writer:
                self._writer.end(self._exit_status, self._refused + self._failed)
        except Exception as error:
            self._fault = _cause(error)


def _cause(error: Exception) -> str:
    """Only errors about files and settings are quoted: another one could quote captured text."""
    quotable = isinstance(error, OSError) or type(error).__module__.endswith(("sqlite3", "topics.errors"))
    return str(error) if quotable else type(error).__name__
