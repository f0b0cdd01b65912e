"""Which sessions CXDB is behind on.

A mark commits with the rows that it stands for, so no change is missed, whoever writes it and
whenever the sink is woken. No lock on a mark is held while CXDB is called. Until the sink is first
turned on, nothing is marked.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from ..database import Database

if TYPE_CHECKING:  # every report imports this module, and pydantic takes long to load
    from ...topics.rows import Changes

EVERYTHING = 0  # a revision below all others
# A request whose reply never came can still arrive, and move a head. Proxies give up sooner than this.
RECHECK_AFTER = timedelta(minutes=2)

_ONE = "user_id = ? AND session_id = ?"
_INSERT = "INSERT INTO cxdb_pending (user_id, session_id, since)"
_LOWER = """ON CONFLICT (user_id, session_id) DO UPDATE SET since = excluded.since
    WHERE cxdb_pending.since IS NULL OR excluded.since < cxdb_pending.since"""


class Work(NamedTuple):
    user: str
    session: str
    since: int | None  # rows of this revision or a later one may have changed
    recheck: bool  # every context's head is to be looked at
    settled: bool  # no request of an earlier pass can still arrive


def note(db: Database, batch: Iterable["Changes"]) -> None:
    """For rows that this transaction writes."""
    lowest: dict[tuple[str, str, int], int] = {}
    for changes in batch:
        key = changes.user_id, changes.session_id, changes.generation
        # A tombstone does not say where its row stood.
        since = EVERYTHING if any(row.table == "tombstones" for row in changes.rows) else changes.revision
        lowest[key] = min(since, lowest.get(key, since))
    query = f"{_INSERT} SELECT ?, ?, ? FROM cxdb_server, generations g WHERE live AND g.id = ? {_LOWER}"
    db.many(query, [(*key[:2], lowest[key], key[2]) for key in sorted(lowest)])


def mark(db: Database, user: str, session: str, since: int = EVERYTHING) -> None:
    db.rows(f"{_INSERT} VALUES (?, ?, ?) {_LOWER}", [user, session, since])


def mark_all(db: Database) -> None:
    known = "SELECT user_id, id FROM sessions UNION SELECT user_id, session_id FROM cxdb_contexts"
    each = f"SELECT user_id, known.id, {EVERYTHING} FROM cxdb_server, ({known}) AS known WHERE TRUE"
    db.rows(f"{_INSERT} {each} {_LOWER}")


def due(db: Database, now: datetime) -> list[tuple[str, str]]:
    """Users and sessions, the oldest first. Those that keep failing come last, and take turns."""
    query = """SELECT user_id, session_id FROM cxdb_pending
        LEFT JOIN archive_sessions USING (user_id, session_id)
        WHERE coalesce(since, taken) IS NOT NULL OR recheck_at <= ?
        ORDER BY CASE WHEN taken IS NOT NULL THEN recheck_at END NULLS FIRST, first_at NULLS FIRST, 1, 2"""
    return [(row["user_id"], row["session_id"]) for row in db.rows(query, [now])]


def backlog(db: Database) -> int:
    """How many sessions wait. A launch's mark stands for the sessions that ran in it."""
    query = """WITH marks AS (SELECT * FROM cxdb_pending WHERE coalesce(since, taken) IS NOT NULL)
        SELECT count(*) AS n FROM (
            SELECT m.user_id, id FROM marks m JOIN sessions s ON s.user_id = m.user_id AND id = session_id
            UNION SELECT user_id, session_id FROM marks JOIN cxdb_contexts USING (user_id, session_id)
            UNION SELECT m.user_id, l.session_id FROM marks m
                JOIN cxdb_launches l ON l.user_id = m.user_id AND launch_id = m.session_id) AS waiting"""
    return db.rows(query)[0]["n"]


def take(db: Database, user: str, session: str, now: datetime) -> Work:
    """Begins a pass. What changes from here on is marked afresh, so a busy session still moves on."""
    query = f"""UPDATE cxdb_pending SET since = NULL,
        taken = CASE WHEN taken IS NULL OR since < taken THEN since ELSE taken END,
        recheck_at = CASE WHEN taken IS NULL THEN recheck_at ELSE ? END
        WHERE {_ONE} RETURNING taken, recheck_at <= ? AS recheck"""
    [row] = db.rows(query, [now + RECHECK_AFTER, user, session, now])
    return Work(
        user, session, row["taken"], bool(row["recheck"]), row["recheck"] is None or bool(row["recheck"])
    )


def finish(db: Database, work: Work) -> None:
    key = [work.user, work.session]
    with db.transaction():
        db.rows(
            f"UPDATE cxdb_pending SET taken = NULL{', recheck_at = NULL' * work.recheck} WHERE {_ONE}", key
        )
        db.rows(f"DELETE FROM cxdb_pending WHERE {_ONE} AND since IS NULL AND recheck_at IS NULL", key)
