"""The durable queue between capture and its reader: the shipper, or the embedded runner.

It is a SQLite file, so every terminal of a home can share it, in one order, on every platform.
Readers need no lock: each goes from the oldest message on, and a message read twice is filed once.

A joined home cannot read the team's tables, so each message for the team is copied to its embedded spool.
"""

import contextlib
import json
import sqlite3
import time
from collections.abc import Container, Iterator, Sequence
from typing import Literal, NamedTuple

from ..topics import sqlite
from ..topics.errors import TooNew, UserError
from ..topics.settings import Settings
from . import membership
from .detached import detach

Mode = Literal["embedded", "team"]

VERSION = 1
# A record stays in the mode that captured it, whatever variables a later command happens to have.
FILES: dict[Mode, str] = {"embedded": "spool.db", "team": "team-spool.db"}
BATCH_BYTES = 4 * 2**20
BATCH_MESSAGES = 1000
RESERVE_BYTES = 2**20  # above the cap, for the launch records that report what the cap dropped
COPY_BACKLOG_BYTES = 4 * 2**20


class SpoolFull(UserError):
    """The messages would take the spool over its cap."""


class Spooled(NamedTuple):
    id: int
    user: str
    message: bytes


def mode_of(settings: Settings) -> Mode:
    return "team" if settings.kafka else "embedded"


def waiting(settings: Settings, mode: Mode) -> int:
    """The depth of one mode's spool. Creates nothing."""
    if not (spool := Spool.existing(settings, mode)):
        return 0
    with spool:
        return spool.depth()


def fold_in_background(settings: Settings) -> None:
    """A joined home's own copy. It never waits."""
    if not membership.runs(settings.home, "tables"):
        detach(settings, "turnlog.cli.daemon", "tables", str(settings.home))


class Spool:
    def __init__(self, settings: Settings, mode: Mode | None = None, create: bool = True) -> None:
        name = FILES[mode or mode_of(settings)]
        self._settings, self._is_team = settings, name == FILES["team"]
        self._copy: Spool | None = None
        self._path = settings.private_file(name) if create else settings.home / name
        self._cap_mb = settings.spool_cap_mb
        self._db = sqlite.connect(self._path, create=False)
        (self._page_bytes,) = self._db.execute("PRAGMA page_size").fetchone()
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise TooNew(f"{self._path} was written by a later release: upgrade turnlog")
        if version == 0:
            self._db.executescript(
                f"""BEGIN IMMEDIATE;
                CREATE TABLE IF NOT EXISTS messages (
                    id INTEGER PRIMARY KEY AUTOINCREMENT,
                    user_id TEXT NOT NULL,
                    spooled_at REAL NOT NULL,
                    message BLOB NOT NULL
                );
                PRAGMA user_version = {VERSION};
                COMMIT"""
            )

    @classmethod
    def existing(cls, settings: Settings, mode: Mode | None = None) -> "Spool | None":
        """For readers, which must not bring a deleted home back."""
        found = (settings.home / FILES[mode or mode_of(settings)]).exists()
        return cls(settings, mode, create=False) if found else None

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(self, user: str, messages: Sequence[bytes], reserve: bool = False) -> None:
        """Returns once all of them are on the disk. Otherwise it raises, and none is."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if self.size() + sum(map(len, messages)) > self._cap_mb * 2**20 + reserve * RESERVE_BYTES:
                raise SpoolFull(f"the spool is at its cap of {self._cap_mb} MiB")
            self._db.executemany(
                "INSERT INTO messages (user_id, spooled_at, message) VALUES (?, ?, ?)",
                [(user, time.time(), each) for each in messages],
            )
        if self._is_team and (member := membership.read(self._settings.home)):
            with contextlib.suppress(OSError, sqlite3.Error, UserError):  # the team has them all the same
                self._keep_copy(member.local_user, user, messages, reserve)

    def withdraw(self, sessions: Container[str]) -> None:
        """Removes what was captured of these sessions."""
        from ..topics.records import ORDERS

        unwanted = []
        for number, message in self._db.execute("SELECT id, message FROM messages"):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                head = json.loads(message.partition(b"\n")[0])
                if head["session"] in sessions and head["kind"] not in ORDERS:
                    unwanted.append((number,))
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.executemany("DELETE FROM messages WHERE id = ?", unwanted)
        sqlite.empty_log(self._db)

    def batches(self, size: int = BATCH_BYTES) -> Iterator[list[Spooled]]:
        """What the spool holds now, oldest first. Asking for the next batch removes the last."""
        (newest,) = self._db.execute("SELECT max(id) FROM messages").fetchone()
        while batch := self._oldest(newest or 0, size):
            yield batch
            self._db.execute("DELETE FROM messages WHERE id <= ?", (batch[-1].id,))
        if newest:
            sqlite.empty_log(self._db)

    def depth(self) -> int:
        return self._db.execute("SELECT count(*) FROM messages").fetchone()[0]

    def size(self) -> int:
        return self._db.execute("PRAGMA page_count").fetchone()[0] * self._page_bytes

    def oldest_age(self) -> float | None:
        """How many seconds the oldest message has waited."""
        row = self._db.execute("SELECT spooled_at FROM messages ORDER BY id LIMIT 1").fetchone()
        return row and max(0.0, time.time() - row[0])

    def close(self) -> None:
        self._db.close()
        if self._copy:
            self._copy.close()

    def _keep_copy(self, local_user: str, user: str, messages: Sequence[bytes], reserve: bool) -> None:
        if user == self._settings.user != local_user:
            user, messages = local_user, [_renamed(each, local_user) for each in messages]
        copy = self._copy = self._copy or Spool(self._settings, "embedded")
        step = max(1, min(COPY_BACKLOG_BYTES, self._cap_mb * 2**19))
        before = copy.size() // step
        copy.append(user, messages, reserve)
        if copy.size() // step > before:
            fold_in_background(self._settings)

    def _oldest(self, up_to: int, enough: int) -> list[Spooled]:
        batch, size = [], 0
        rows = self._db.execute(
            "SELECT id, user_id, message FROM messages WHERE id <= ? ORDER BY id", (up_to,)
        )
        for row in rows:
            batch.append(Spooled(*row))
            size += len(batch[-1].message)
            if size >= enough or len(batch) == BATCH_MESSAGES:
                break
        rows.close()
        return batch


def _renamed(message: bytes, user: str) -> bytes:
    head, _, piece = message.partition(b"\n")
    return json.dumps(json.loads(head) | {"user": user}).encode() + b"\n" + piece
