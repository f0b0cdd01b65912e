"""What the sink has written: a context for each thread, and its visible turns."""

from collections.abc import Iterable
from typing import NamedTuple

from ..database import Database
from .history import Checkpoint
from .items import Parent
from .source import Change

_ONE = "user_id = ? AND thread_id = ?"


class Written(NamedTuple):
    depth: int
    turn_id: int
    item_id: str
    record_id: str | None = None
    refusal: str | None = None
    checkpoint: Checkpoint | None = None


class Cursor:
    """One thread's."""

    def __init__(self, db: Database, user: str, thread: str) -> None:
        self._db, self._key = db, (user, thread)

    def context(self) -> Parent | None:
        rows = self._db.rows(f"SELECT context_id, root_id FROM cxdb_contexts WHERE {_ONE}", self._key)
        return Parent(**rows[0]) if rows else None

    def begin(self, session: str, context: Parent) -> None:
        with self._db.transaction():
            self._drop()
            self._db.rows("INSERT INTO cxdb_contexts VALUES (?, ?, ?, ?, ?)", (*self._key, session, *context))

    def drop(self) -> None:
        with self._db.transaction():
            self._drop()

    def has(self, depth: int, turn_id: int, item_id: str) -> bool:
        query = f"SELECT 1 FROM cxdb_turns WHERE {_ONE} AND depth = ? AND turn_id = ? AND item_id = ?"
        return bool(self._db.rows(query, (*self._key, depth, turn_id, item_id)))

    def length(self) -> int:
        query = f"SELECT coalesce(max(depth) + 1, 0) AS n FROM cxdb_turns WHERE {_ONE}"
        return self._db.rows(query, self._key)[0]["n"]

    def before(self, change: Change) -> int:
        """The depth after which to resume: one checkpoint early, since a response can have grown."""
        query = f"""SELECT depth FROM cxdb_turns WHERE {_ONE} AND position < ? AND reached < ?
            ORDER BY depth DESC LIMIT 1 OFFSET 1"""
        return next((row["depth"] for row in self._db.rows(query, (*self._key, *change))), 0)

    def turns(self, depth: int) -> list[Written]:
        """From that depth on."""
        query = f"SELECT * FROM cxdb_turns WHERE {_ONE} AND depth >= ? ORDER BY depth"
        return [
            Written(
                *(row[name] for name in Written._fields[:-1]),
            )._replace(
                checkpoint=row["reached"] and Checkpoint(row["position"], row["reached"], row["asked"])
            )
            for row in self._db.rows(query, (*self._key, depth))
        ]

    def save(self, turns: Iterable[Written], length: int | None) -> None:
        """Replaces these turns. With a `length`, the history ends there."""
        rows = [(*self._key, *turn[:-1], *(turn.checkpoint or (None, None, None))) for turn in turns]
        with self._db.transaction():
            self._db.many(f"DELETE FROM cxdb_turns WHERE {_ONE} AND depth = ?", [row[:3] for row in rows])
            self._db.many("INSERT INTO cxdb_turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            if length is not None:
                self._db.rows(f"DELETE FROM cxdb_turns WHERE {_ONE} AND depth >= ?", (*self._key, length))

    def _drop(self) -> None:
        for table in ("cxdb_turns", "cxdb_contexts"):
            self._db.rows(f"DELETE FROM {table} WHERE {_ONE}", self._key)


def contexts(db: Database, user: str, session: str) -> dict[str, int]:
    """By thread."""
    query = "SELECT thread_id, context_id FROM cxdb_contexts WHERE user_id = ? AND session_id = ?"
    return {row["thread_id"]: row["context_id"] for row in db.rows(query, [user, session])}


def drop_launches(db: Database, user: str, session: str) -> None:
    db.rows("DELETE FROM cxdb_launches WHERE user_id = ? AND session_id = ?", [user, session])


class Server(NamedTuple):
    url: str
    trouble: str | None  # how the last pass failed


def server(db: Database) -> Server | None:
    """The one that was written to last. None if the sink has never been on."""
    return next((Server(**row) for row in db.rows("SELECT url, trouble FROM cxdb_server")), None)


def note_server(db: Database, now: Server) -> None:
    query = """INSERT INTO cxdb_server VALUES (1, ?, ?)
        ON CONFLICT (id) DO UPDATE SET url = excluded.url, trouble = excluded.trouble"""
    db.rows(query, now)
