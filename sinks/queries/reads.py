"""The log of admins' reads."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from ..database import Database
from .filters import Filter, Row


def log_reads(
    db: Database, reader: str, what: str, targets: Iterable[tuple[str, str]], unless_within: timedelta
) -> None:
    """Commits a row for each user id and target, unless the same read was logged that recently."""
    if not (new := set(targets)):
        return
    now = datetime.now(UTC)
    if unless_within:
        query = "SELECT user_id, target FROM admin_reads WHERE at > ? AND reader = ? AND what = ?"
        new -= {
            (row["user_id"], row["target"]) for row in db.rows(query, [now - unless_within, reader, what])
        }
    if new:
        with db.transaction():
            rows = [(now, reader, user, what, target) for user, target in sorted(new)]
            db.many("INSERT INTO admin_reads VALUES (?, ?, ?, ?, ?)", rows)


def admin_reads(db: Database, only: Filter, limit: int, offset: int = 0) -> list[Row]:
    """The latest first. `only` chooses whose text was read."""
    where, values = only.whose()
    query = f"SELECT * FROM admin_reads WHERE {where} ORDER BY at DESC, user_id, target LIMIT ? OFFSET ?"
    return db.rows(query, [*values, limit, offset])
