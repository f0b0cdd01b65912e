"""Removes sessions from the archive, and keeps them out."""

from datetime import datetime

from .archive import Message
from .database import Database

EVERY_SESSION = ""


def erase(db: Database, user: str, session: str) -> None:
    for table in ("archive", "archive_sessions"):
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


def admitted(db: Database, user: str, messages: list[Message]) -> list[Message]:
    names = sorted({EVERY_SESSION, *(message.head.session for message in messages)})
    query = f"SELECT * FROM forgotten WHERE user_id = ? AND session_id IN ({', '.join('?' * len(names))})"
    bans = {row["session_id"]: row["until"] for row in db.rows(query, [user, *names])}
    kept = []
    for message in messages:
        head = message.head
        if EVERY_SESSION in bans and head.at <= bans[EVERY_SESSION]:
            # The archive had not seen this session. Its later requests would repeat what was forgotten.
            ban(db, user, head.session, None)
            bans[head.session] = None
        if head.session not in bans or (bans[head.session] and head.at > bans[head.session]):
            kept.append(message)
    return kept


def sessions_begun_by(db: Database, user: str, moment: datetime) -> list[str]:
    query = "SELECT session_id FROM archive_sessions WHERE user_id = ? AND first_at <= ?"
    return [row["session_id"] for row in db.rows(query, [user, moment])]


def idle_sessions(db: Database, since: datetime, user: str, limit: int) -> list[str]:
    query = (
        "SELECT session_id FROM archive_sessions WHERE last_at < ? AND user_id = ? ORDER BY last_at LIMIT ?"
    )
    return [row["session_id"] for row in db.rows(query, [since, user, limit])]


def idle_user(db: Database, since: datetime) -> str | None:
    """One who has a session with no record since then."""
    rows = db.rows("SELECT user_id FROM archive_sessions WHERE last_at < ? LIMIT 1", [since])
    return rows[0]["user_id"] if rows else None
