"""Records a task's notifications on a thread of its own. No fault here can fail or delay the turn."""

import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import cached_property

from ..topics.errors import UserError
from ..topics.settings import Settings
from .hook_recorder import terminal_of
from .notifications import EXITED, Family, Notifications
from .outlet import Json, Outlet

SPOOL_WAIT_S = 15
READER_START_S = 1


class Recording:
    def __init__(self, settings: Settings, family: Family, directory: str) -> None:
        self._settings, self._family, self._directory = settings, family, directory
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._call_again = 0.0
        self.trouble: str | None = None
        threading.Thread(target=self._run, name="notifications", daemon=True).start()

    def note(self, at: float, method: str, params: Json) -> None:
        self._jobs.put(lambda: self._record(at, method, params))

    def drain(self) -> None:
        self._jobs.put((done := threading.Event()).set)
        if not done.wait(SPOOL_WAIT_S):
            self.trouble = self.trouble or "the spool is busy"

    def close(self, from_rollouts: bool) -> None:
        """After the server has ended, so that the session's end follows all that the edge saw."""
        if from_rollouts:
            self._guarded(self._import)
        self.note(time.time(), EXITED, {})
        self.drain()

    def _import(self) -> None:
        from .importer import import_paths

        if problems := import_paths(self._settings, self._family.rollouts()).problems:
            raise UserError(problems[0])

    def _record(self, at: float, method: str, params: Json) -> None:
        spooled = self._notifications.record(at, method, params)
        # A reader takes a while to start, and each call before that would start another.
        if method == EXITED or (spooled and time.monotonic() > self._call_again):
            self._outlet.call_reader()
            self._call_again = time.monotonic() + READER_START_S

    @cached_property
    def _outlet(self) -> Outlet:
        return Outlet(self._settings)

    @cached_property
    def _notifications(self) -> Notifications:
        return Notifications(
            self._outlet, self._family, self._directory, terminal_of(os.getpid(), os.environ)
        )

    def _run(self) -> None:
        while True:
            self._guarded(self._jobs.get())

    def _guarded(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:
            # Only errors about files and settings are quoted: another one could quote captured text.
            quotable = isinstance(error, OSError | sqlite3.Error | UserError)
            self.trouble = str(error) if quotable else type(error).__name__
