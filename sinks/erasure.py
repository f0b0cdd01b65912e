"""Removes sessions from the archive, and keeps them out."""

from collections.abc import Iterable
from datetime import datetime

from .database import Database

EVERY_SESSION = ""


def erase(db: Database, user: str, session: str) -> None:
    for table in ("archive", "archive_sessions", "unreadable"):
        db.rows(f"DELETE FROM {table} WHERE user_id = ? AND session_id = ?", [user, session])
    db.rows("DELETE FROM heirs WHERE user_id = ? AND origin = ?", [user, session])


def ban(db: Database, user: str, session: str, until: datetime | None) -> None:
    """Refuses a session's records for ever, or those up to a time."""
    query = """INSERT INTO forgotten VALUES (?, ?, ?) ON CONFLICT (user_id, session_id)
        DO UPDATE SET until = excluded.until
        WHERE excluded.until IS NULL OR excluded.until > forgotten.until"""
    db.rows(query, [user, session, until])


def is_banned(db: Database, user: str, session: str, at: datetime) -> bool:
    query = "SELECT 1 FROM forgotten WHERE user_id = ? AND session_id = ? AND (until IS NULL OR until >= ?)"
    return bool(db.rows(query, [user, session, at]))


def bans(db: Database, user: str, sessions: Iterable[str]) -> dict[str, datetime | None]:
    """Those of these sessions, and under EVERY_SESSION the user's own."""
    names = [EVERY_SESSION, *sessions]
    query = f"SELECT * FROM forgotten WHERE user_id = ? AND session_id IN ({', '.join('?' * len(names))})"
    return {row["session_id"]: row["until"] for row in db.rows(query, [user, *names])}


def sessions_of(db: Database, user: str) -> list[str]:
    query = "SELECT session_id FROM archive_sessions WHERE user_id = ?"
    return [row["session_id"] for row in db.rows(query, [user])]


def begun_after(db: Database, user: str, at: datetime) -> list[str]:
    query = "SELECT session_id FROM archive_sessions WHERE user_id = ? AND first_at > ?"
    return [row["session_id"] for row in db.rows(query, [user, at])]


def erase_unreadable(db: Database, user: str) -> None:
    db.rows("DELETE FROM unreadable WHERE user_id = ?", [user])


def idle_sessions(
    db: Database, since: datetime, limit: int, user: str | None = None
) -> list[tuple[str, str]]:
    """With their users. A hidden thread that titled a session lasts as long as that session."""
    query = """SELECT user_id, session_id FROM archive_sessions a
        WHERE last_at < ? AND user_id = coalesce(?, user_id) AND NOT EXISTS (
            SELECT 1 FROM titles t JOIN sessions_rows s ON s.user_id = t.user_id AND s.title_id = t.id
            WHERE t.user_id = a.user_id AND t.session_id = a.session_id AND s.last_at >= ?
        ) ORDER BY last_at LIMIT ?"""
    return [(row["user_id"], row["session_id"]) for row in db.rows(query, [since, user, since, limit])]


def has_expired(db: Database, since: datetime) -> bool:
    return bool(
        idle_sessions(db, since, 1) or db.rows("SELECT 1 FROM unreadable WHERE at < ? LIMIT 1", [since])
    )


def expire_unreadable(db: Database, since: datetime) -> None:
    db.rows("DELETE FROM unreadable WHERE at < ?", [since])
