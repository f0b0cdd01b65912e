"""Sees that a process follows an embedded spool into CXDB. `cli.cxdb` is that process."""

import contextlib
import os
import sqlite3
import time
import zlib

from ..topics import sqlite
from ..topics.settings import Settings
from .detached import detach

START_S = 5  # a follower that was started this lately may not hold its lock yet


def lock_name(settings: Settings) -> str:
    """A follower with other settings does not count."""
    return f"follower-{zlib.crc32(f'{settings.cxdb_url} {settings.cxdb_token}'.encode()) & 0xFFFF:04x}.lock"


def dismiss(settings: Settings) -> None:
    """Ends the followers of earlier launches, which would send this launch's calls on too."""
    with contextlib.suppress(OSError):
        for lock in settings.home.glob("follower-*.lock"):
            lock.unlink(missing_ok=True)


class Caller:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._started = settings, None

    def call(self) -> None:
        """After a write to the spool. It never waits."""
        # It is locked by a follower. After any other failure, `turnlog flush` does the work.
        with contextlib.suppress(OSError, sqlite3.Error):
            lock = self._settings.private_file(lock_name(self._settings))
            os.utime(lock)  # the follower stays while this time is recent
            if self._started and time.monotonic() - self._started < START_S:
                return
            with contextlib.closing(sqlite.open_file(lock, 0, create=False)) as probe:
                probe.execute("PRAGMA user_version").fetchall()
            detach(self._settings, "turnlog.cli.cxdb")
            self._started = time.monotonic()
