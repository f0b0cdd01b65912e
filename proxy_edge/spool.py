"""The durable queue between capture and its reader: the shipper, or the embedded runner.

It is a SQLite file, so every terminal of a home can share it, in one order, on every platform.
Readers need no lock: each goes from the oldest message on, and a message read twice is filed once.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..topics import sqlite
from ..topics.errors import TooNew
from ..topics.settings import Settings

VERSION = 1
BATCH_BYTES = 4 * 2**20
BATCH_MESSAGES = 1000


class Spooled(NamedTuple):
    id: int
    user: str
    message: bytes


class Spool:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.private_file("spool.db")
        self._db = sqlite.connect(self._path)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise TooNew(f"{self._path} was written by a later release: upgrade turnlog")
        if version == 0:
            self._db.executescript(
                f"""BEGIN IMMEDIATE;
                CREATE TABLE IF NOT EXISTS messages (
                    id INTEGER PRIMARY KEY AUTOINCREMENT, user_id TEXT NOT NULL, message BLOB NOT NULL
                );
                PRAGMA user_version = {VERSION};
                COMMIT"""
            )

    def append(self, user: str, messages: Sequence[bytes]) -> None:
        """Returns once all of them are on the disk."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.executemany(
                "INSERT INTO messages (user_id, message) VALUES (?, ?)", [(user, each) for each in messages]
            )

    def batches(self) -> Iterator[list[Spooled]]:
        """What the spool holds now, oldest first. Asking for the next batch removes the last."""
        (newest,) = self._db.execute("SELECT max(id) FROM messages").fetchone()
        while batch := self._oldest(newest or 0):
            yield batch
            self._db.execute("DELETE FROM messages WHERE id <= ?", (batch[-1].id,))

    def depth(self) -> int:
        return self._db.execute("SELECT count(*) FROM messages").fetchone()[0]

    def size(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return self._db.execute(query).fetchone()[0]

    def close(self) -> None:
        self._db.close()

    def _oldest(self, up_to: int) -> list[Spooled]:
        batch, size = [], 0
        rows = self._db.execute("SELECT * FROM messages WHERE id <= ? ORDER BY id", (up_to,))
        for row in rows:
            batch.append(Spooled(*row))
            size += len(batch[-1].message)
            if size >= BATCH_BYTES or len(batch) == BATCH_MESSAGES:
                break
        rows.close()
        return batch
