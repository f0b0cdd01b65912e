"""Which fold made each session's rows.

A session's rows in a generation all come from one fold, named by a stamp. Folding it anew
changes the stamp, which voids cached state in every worker, and rows that are still on a topic.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..topics.rows import Changes
from .cxdb import pending
from .database import Database
from .generations import ROW_TABLES, SUM_TABLES

_ONE = "generation = ? AND user_id = ? AND session_id = ?"
_NAMED_BY_SESSION = ("sessions", "launches")  # a launch's records are a session of their own


class Key(NamedTuple):
    generation: int
    user: str
    session: str


class Fold(NamedTuple):
    stamp: int
    parser_version: int


def current(db: Database, key: Key) -> Fold | None:
    rows = db.rows(f"SELECT stamp, parser_version FROM folds WHERE {_ONE}", key)
    return Fold(**rows[0]) if rows else None


def begin(db: Database, key: Key, parser_version: int) -> Fold:
    fold = Fold(db.serial(), parser_version)
    db.rows("INSERT INTO folds VALUES (?, ?, ?, ?, ?)", (*key, *fold))
    return fold


def hold(db: Database, users: Iterable[str]) -> None:
    """No fold of these users is dropped until the transaction ends."""
    for user in sorted(users):
        db.lock(f"folds {user}", shared=True)


def drop(db: Database, key: Key) -> None:
    """Removes a fold and all its rows."""
    db.lock(f"folds {key.user}")
    used = db.rows(f"DELETE FROM preamble_uses WHERE {_ONE} RETURNING preamble_id", key)
    for table in ("folds", "anchors", *SUM_TABLES):
        db.rows(f"DELETE FROM {table} WHERE {_ONE}", key)
    for table in ROW_TABLES:
        if table != "preambles":
            where = _ONE.replace("session_id", "id") if table in _NAMED_BY_SESSION else _ONE
            db.rows(f"DELETE FROM {table}_rows WHERE {where}", key)
    unused = """DELETE FROM preambles_rows WHERE generation = ? AND user_id = ? AND id = ? AND NOT EXISTS
        (SELECT 1 FROM preamble_uses WHERE generation = ? AND user_id = ? AND preamble_id = ?)"""
    db.many(unused, [(key.generation, key.user, row["preamble_id"]) * 2 for row in used])
    pending.note(db, [Changes(generation=key.generation, user_id=key.user, session_id=key.session)])


def note_preambles(db: Database, key: Key, ids: Iterable[str]) -> None:
    query = "INSERT INTO preamble_uses VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
    db.many(query, [(*key, each) for each in ids])


def note_heir(db: Database, user: str, origins: Iterable[str], heir: str) -> None:
    query = "INSERT INTO heirs VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    db.many(query, [(user, origin, heir) for origin in origins if origin != heir])


def heirs(db: Database, user: str, sessions: Iterable[str]) -> list[str]:
    """The sessions whose histories repeat part of these, forks of forks too, each after its origin."""
    given = set(sessions)
    found, pending = set(given), list(given)
    while pending:
        rows = db.rows("SELECT heir FROM heirs WHERE user_id = ? AND origin = ?", [user, pending.pop()])
        pending += {row["heir"] for row in rows} - found
        found.update(pending)
    first = "SELECT min(position) AS n FROM archive WHERE user_id = ? AND session_id = ?"
    starts = {name: db.rows(first, [user, name])[0]["n"] for name in found - given}
    return sorted((name for name, start in starts.items() if start), key=starts.__getitem__)
