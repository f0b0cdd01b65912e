"""Takes exchanges from the relay and records them in a thread. Nothing here can fail a call."""

import dataclasses
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from ..topics.errors import UserError
from ..topics.settings import Settings
from .gaps import GapNote
from .observed import Observed

if TYPE_CHECKING:
    from .gate import Gate
    from .plain import Reader
    from .writer import Writer

QUEUE_BYTES = 256 * 2**20
HEADS_BYTES = 16 * 2**20  # more, for the headers of exchanges that did not fit
OVERHEAD_BYTES = 128  # Python's, for each header and each piece of a body
SPOOL_WAIT_S = 15  # at exit, for the local disk


class Job(NamedTuple):
    seen: Observed
    size: int
    whole: bool


class Recorder:
    def __init__(self, settings: Settings, program: str) -> None:
        self._settings, self._program, self._started = settings, PurePath(program).name, time.time()
        self._directory = _working_directory()
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._queued_bytes = self._done_bytes = 0  # each has one writing thread, so no lock is needed
        self._submitted = self._handled = self._refused = self._failed = 0
        self._fault: str | None = None
        self._exit_status: int | None = None
        self._note = GapNote(settings, os.urandom(12).hex())
        self._writer: Writer | None = None
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def submit(self, seen: Observed) -> None:
        self._submitted += 1
        job, room = Job(seen, _size(seen), True), QUEUE_BYTES - self._queued_bytes + self._done_bytes
        if job.size > room:
            self._refused += 1
            self._fault = "capture fell behind"
            head = dataclasses.replace(seen, request=[], response=[])
            job = Job(head, _size(head), False)
            if job.size > room + HEADS_BYTES:
                return
        self._queued_bytes += job.size
        self._queue.put(job)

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
        lost, phrases = self._submitted - self._handled, []
        if self._thread.is_alive():
            self._fault = self._fault or "the spool is busy"
            self._note.count(lost)
        if self._writer:
            self._attempt(lambda writer: phrases.extend((writer.notice, writer.hand_over())))
        return "; ".join(filter(None, [self._fault and self._lost(lost), *phrases])) or None

    def _lost(self, count: int) -> str:
        return f"capture is incomplete ({self._fault}); exchanges not recorded: {count}"

    def _run(self) -> None:
        self._attempt(lambda writer: writer.begin())
        while job := self._queue.get():
            self._take(job)
            self._note.count(self._refused + self._failed)
            del job  # its bodies need not outlast the wait for the next
        lost = self._refused + self._failed
        self._note.close(
            lost, reported=bool(self._attempt(lambda writer: writer.end(self._exit_status, lost)))
        )

    def _take(self, job: Job) -> None:
        if (
            job.whole
            and self._attempt(lambda writer: writer.exchange(self._reader.read(job.seen))) is not False
        ):
            self._handled += 1
        else:
            self._failed += job.whole
            # Though the exchange is dropped, a pause or an exclusion makes its session private.
            self._guarded(lambda: self._gate.judge(self._reader.read(job.seen)))
        self._done_bytes += job.size

    # These modules are slow to import, so they are loaded in the recorder's thread.

    @cached_property
    def _reader(self) -> "Reader":
        from .plain import Reader

        return Reader(self._note.launch_id)

    @cached_property
    def _gate(self) -> "Gate":
        from .gate import Gate

        return Gate(self._settings, self._program, filter(None, (self._directory, os.environ.get("GIT_DIR"))))

    def _opened(self) -> "Writer":
        if self._writer is None:
            from .writer import Writer

            self._writer = Writer(
                self._settings, self._note, self._gate, self._program, self._directory, self._started
            )
        return self._writer

    def _attempt(self, step: "Callable[[Writer], object]") -> object:
        return self._guarded(lambda: step(self._opened()))

    def _guarded(self, step: Callable[[], object]) -> object:
        """What the step returns, or False if it fails."""
        try:
            return step()
        except Exception as error:
            # Only errors about files and settings are quoted: another one could quote captured text.
            quotable = isinstance(error, OSError | sqlite3.Error | UserError)
            self._fault = str(error) if quotable else type(error).__name__
            return False


def _working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return os.environ.get("PWD", "")


def _size(seen: Observed) -> int:
    headers = (text for pair in (*seen.request_headers, *seen.response_headers) for text in pair)
    parts = (seen.url, *headers, *seen.request, *(piece for _, piece in seen.response))
    return sum(len(part) + OVERHEAD_BYTES for part in parts)
