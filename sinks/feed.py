"""A session's events, items and calls as one stream, in which each row appears once.

Revisions do not say what is new: a better source revises a row, a refold rewrites old ones, and in a
team the tables fill at different speeds. So a reader remembers ids.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from ..topics.jsontext import bounded
from .database import Database
from .queries import Filter, Row

VERSION = 1
CHUNK = 200  # rows read at once
PAYLOADS = {
    "items": "text name tool skill call_id is_error duration_ms recovered parent_id model_call_id",
    "calls": "response_id purpose model status http_status stop_reason error duration_ms input_tokens "
    "output_tokens cache_read_tokens cache_write_5m_tokens cache_write_1h_tokens cost_usd price_note",
}
_OF_SESSION = "user_id = ? AND session_id IN (?, ?)"
# What puts a table's rows in order. A call takes its place when it ends, after the items that it wrote.
_INDEXES = {
    "events": f"SELECT id, at, 0 AS late_ms, 0 AS position FROM events WHERE {_OF_SESSION}",
    "items": f"""SELECT id, at, 0 AS late_ms, position, model_call_id FROM items
        WHERE {_OF_SESSION} AND kind <> 'reasoning'""",
    "calls": f"""SELECT id, started_at AS at, duration_ms + 1 AS late_ms, 0 AS position FROM calls
        WHERE {_OF_SESSION}""",
}


class Feed:
    def __init__(self, user: str, session: str, since: datetime | None = None) -> None:
        self._user, self._id, self._since = user, session, since
        self._seen: dict[str, set[str]] = {table: set() for table in _INDEXES}
        self._wanted_calls: set[str] = set()

    @property
    def lacks_calls(self) -> bool:
        """Whether an item has come before the call that wrote it."""
        return not self._wanted_calls <= self._seen["calls"]

    def session(self, db: Database) -> Row | None:
        found = db.rows("SELECT * FROM sessions WHERE user_id = ? AND id = ?", [self._user, self._id])
        return found[0] if found else None

    def news(self, db: Database, session: Row) -> Iterator[Row]:
        """The envelopes of rows that it has not given before, oldest first."""
        new: list[tuple[datetime, str, int, str]] = []
        self._wanted_calls.clear()
        for table, query in _INDEXES.items():
            for row in db.rows(query, [self._user, self._id, session["title_session_id"]]):
                self._wanted_calls.update(filter(None, [row.get("model_call_id")]))
                at = row["at"] + timedelta(milliseconds=row["late_ms"] or 0)
                if self._since and at < self._since:
                    self._seen[table].add(row["id"])
                elif row["id"] not in self._seen[table]:
                    new.append((at, table, row["position"], row["id"]))
        new.sort()
        for start in range(0, len(new), CHUNK):
            chunk = new[start : start + CHUNK]
            rows = {
                table: self._rows(db, table, [it[3] for it in chunk if it[1] == table]) for table in _INDEXES
            }
            for at, table, _, row_id in chunk:
                if row := rows[table].get(row_id):  # or it was erased just now
                    self._seen[table].add(row_id)
                    yield envelope(
                        session, row_id, at, row["source"], *_content(table, row), row["thread_id"]
                    )

    def _rows(self, db: Database, table: str, ids: list[str]) -> dict[str, Row]:
        query = f"SELECT * FROM {table} WHERE user_id = ? AND id IN ({', '.join('?' * len(ids))})"
        return {row["id"]: row for row in db.rows(query, [self._user, *ids])} if ids else {}


def envelope(
    session: Row,
    row_id: str | None,
    at: datetime,
    source: str,
    kind: str,
    payload: Row,
    thread: str | None = None,
) -> Row:
    whose = {"user_id": session["user_id"], "session_id": session["id"], "thread_id": thread}
    return {"version": VERSION, "id": row_id, "type": kind, "at": at, "source": source, **whose} | {
        "payload": bounded(payload)
    }


def _content(table: str, row: Row) -> tuple[str, Row]:
    if table == "events":
        return row["type"], row["payload"]
    values = {name: row[name] for name in PAYLOADS[table].split()}
    payload = {name: float(value) if isinstance(value, Decimal) else value for name, value in values.items()}
    return f"item.{row['kind']}" if table == "items" else "call", payload


def pulse(db: Database) -> tuple[Any, ...]:
    """It differs after any record or any message of a topic was taken in. It reads only tiny tables."""
    query = """SELECT (SELECT sum(last_position) FROM archive_users) AS filed,
        (SELECT sum(position) FROM cursors) AS folded, (SELECT sum(next_offset) FROM offsets) AS written,
        (SELECT id FROM generations WHERE live) AS generation"""
    return tuple(db.rows(query)[0].values())


def all_sessions(db: Database, user: str | None) -> list[tuple[str, str]]:
    where, values = Filter(user).sql()
    rows = db.rows(f"SELECT user_id, id FROM sessions WHERE {where} ORDER BY started_at, id", values)
    return [(row["user_id"], row["id"]) for row in rows]


class Arrivals:
    """Says which sessions have had a record since it last looked. One user's are filed in order."""

    def __init__(self, db: Database, user: str | None) -> None:
        self._where, self._values = Filter(user).sql()
        self._positions = self._last_positions(db)

    def since(self, db: Database, at: datetime) -> list[tuple[str, str]]:
        query = f"""SELECT user_id, session_id FROM archive_sessions WHERE {self._where} AND last_at >= ?
            UNION SELECT user_id, id FROM sessions WHERE {self._where} AND last_at >= ?"""
        return [(row["user_id"], row["session_id"]) for row in db.rows(query, [*self._values, at] * 2)]

    def new(self, db: Database) -> list[tuple[str, str]]:
        before, self._positions = self._positions, self._last_positions(db)
        query = "SELECT DISTINCT session_id FROM archive WHERE user_id = ? AND position > ?"
        return [
            (user, row["session_id"])
            for user, position in self._positions.items()
            if position != before.get(user)
            for row in db.rows(query, [user, before.get(user, 0)])
        ]

    def _last_positions(self, db: Database) -> dict[str, int]:
        rows = db.rows(f"SELECT * FROM archive_users WHERE {self._where}", self._values)
        return {row["user_id"]: row["last_position"] for row in rows}
