"""Single rows, and the values that a filter can offer."""

from ..database import Database
from .filters import Row
from .people import People

RECENT = 2000  # rows, so that it takes the same time in any database


def row_of(db: Database, table: str, user: str, row_id: str) -> Row | None:
    return next(iter(db.rows(f"SELECT * FROM {table} WHERE user_id = ? AND id = ?", [user, row_id])), None)


def has_reported(db: Database, user: str) -> bool:
    return bool(db.rows("SELECT 1 FROM archive_sessions WHERE user_id = ? LIMIT 1", [user]))


def choices(db: Database, people: People) -> dict[str, list[str]]:
    """For each field of a filter, the values in recent use."""
    users = db.rows("SELECT user_id FROM archive_sessions GROUP BY 1")
    sessions = db.rows(
        f"SELECT repository, branch, client, labels FROM sessions ORDER BY last_at DESC LIMIT {RECENT}"
    )
    calls = db.rows(f"SELECT model FROM calls ORDER BY started_at DESC LIMIT {RECENT}")
    found = {
        "user": {people.person(row["user_id"]).name for row in users},
        "team": people.teams,
        **{name: {row[name] for row in sessions} for name in ("repository", "branch", "client")},
        "label": {f"{name}={value}" for row in sessions for name, value in (row["labels"] or {}).items()},
        "model": {row["model"] for row in calls},
    }
    return {name: sorted(filter(None, values)) for name, values in found.items()}
