"""What a home remembers about text that must not be recorded. Every source of records asks it.

It holds the times of pauses, and 64-bit digests of names and texts. It holds no text.
"""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import Literal

import xxhash

from ..topics import sqlite
from ..topics.errors import UserError
from ..topics.settings import Settings

Level = Literal["full", "usage_only", "nothing"]

FILE = "privacy.db"
UNSAVED = "privacy.unsaved"  # empty, so that a full disk still takes it
LOCK_WAIT_S = 10
SCHEMA = """
CREATE TABLE IF NOT EXISTS pauses (began REAL NOT NULL, ended REAL);
CREATE TABLE IF NOT EXISTS marks (digest INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS forgotten (digest INTEGER PRIMARY KEY);
"""


class Privacy:
    """Each call reads the file anew, and raises UserError rather than guess."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._path, self._flag = settings, settings.home / FILE, settings.home / UNSAVED
        self._unsaved = False

    def pause(self) -> bool:
        """False if capture was paused already."""
        with self._open(write=True) as db:
            query = """INSERT INTO pauses SELECT ?, NULL
                WHERE NOT EXISTS (SELECT 1 FROM pauses WHERE ended IS NULL)"""
            return bool(db.execute(query, [time.time()]).rowcount)

    def resume(self) -> bool:
        """False if capture was not paused."""
        with self._open() as db:
            return bool(db.execute("UPDATE pauses SET ended = ? WHERE ended IS NULL", [time.time()]).rowcount)

    def is_paused(self) -> bool:
        return self._any("SELECT 1 FROM pauses WHERE ended IS NULL")

    def was_paused(self, start: float, end: float) -> bool:
        """At any moment between these two Unix times."""
        # A pause that begins in the future shows that the clock was set back.
        query = """SELECT 1 FROM pauses
            WHERE (began <= ? AND (ended IS NULL OR ended >= ?)) OR (ended IS NULL AND began > ?)"""
        return self._any(query, end, start, time.time())

    def withhold(self, session_id: str) -> None:
        """Nothing of this session is recorded on this home again."""
        with self._open(write=True) as db:
            for table in ("marks", "forgotten"):
                db.execute(f"INSERT OR IGNORE INTO {table} VALUES (?)", [_digest(session_id)])

    def restrict(self, marks: Iterable[str]) -> None:
        """Makes usage-only each session that has one of these marks. A session's id is one of its marks."""
        try:
            with self._open(write=True) as db:
                db.execute("INSERT OR IGNORE INTO marks SELECT value FROM json_each(?)", [_digests(marks)])
        except UserError:
            self._unsaved = True
            with contextlib.suppress(OSError):
                self._settings.private_file(UNSAVED)

    def level(self, session_id: str, marks: Iterable[str] = ()) -> Level:
        """How much of a session may be recorded. `marks` is read only if it can matter."""
        if self._any("SELECT 1 FROM forgotten WHERE digest = ?", _digest(session_id)):
            return "nothing"
        if self._settings.usage_only or self.doubt():
            return "usage_only"
        query = "SELECT 1 FROM json_each(?) CROSS JOIN marks ON digest = value"
        marked = self.has_marks() and any(self._any(query, _digests(each)) for each in ([session_id], marks))
        return "usage_only" if marked else "full"

    def has_marks(self) -> bool:
        return self._any("SELECT 1 FROM marks")

    def doubt(self) -> str | None:
        """Why every session counts as usage-only, if it does."""
        if self._unsaved or self._flag.exists():
            return (
                f"a private session could not be noted, so all are usage-only until you delete {self._flag}"
            )
        return None

    def _any(self, query: str, *values: object) -> bool:
        with self._errors():
            if not self._path.exists():
                return False
        with self._open() as db:
            return db.execute(query + " LIMIT 1", values).fetchone() is not None

    @contextlib.contextmanager
    def _open(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        path = self._path
        with self._errors():
            if write:
                self._settings.private_file(FILE)
            # Not in WAL mode, whose readers need room on the disk.
            found = write or path.exists()
            db = sqlite.open_file(path, LOCK_WAIT_S, create=False) if found else sqlite3.connect(":memory:")
            with contextlib.closing(db):
                db.executescript(SCHEMA)
                yield db

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"cannot use {self._path}: {error}") from error


def _digest(mark: str) -> int:
    return xxhash.xxh3_64_intdigest(mark.encode(errors="replace")) - 2**63


def _digests(marks: Iterable[str]) -> str:
    return json.dumps(list({*map(_digest, marks)}))
