"""The questions that commands ask, on either database."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from ..topics.errors import UserError
from .database import Database

Row = dict[str, Any]

EXPORT_ORDER = {
    "sessions": "started_at",
    "threads": "started_at",
    "items": "session_id, thread_id, position",
    "calls": "started_at",
    "events": "session_id, at",
    "launches": "started_at",
    "preambles": "kind",
    "drift": "session_id, what",
    "dead_letters": "session_id",
}
GROUPS = {
    "day": "substr(CAST(started_at AS TEXT), 1, 10)",
    "user": "user_id",
    "session": "session_id",
    **{name: name for name in ("model", "repository", "branch", "client", "purpose")},
}
# Costs are added as whole numbers of their last decimal place, because SQLite has no decimals.
_COST = "CAST(round(cost_usd * 10000000000) AS BIGINT)"
_TOTALS = f"""count(*) AS calls,
    sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
    sum(cache_read_tokens) AS cache_read_tokens,
    sum(cache_write_5m_tokens + cache_write_1h_tokens) AS cache_write_tokens,
    sum({_COST}) AS cost_usd, sum(CASE WHEN subscription THEN {_COST} END) AS notional_usd,
    count(*) - count(cost_usd) AS unpriced_calls"""


class Filter(NamedTuple):
    user: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    def sql(self, time: str = "started_at") -> tuple[str, list[Any]]:
        given = {"user_id = ?": self.user, f"{time} >= ?": self.since, f"{time} < ?": self.until}
        tests = {test: value for test, value in given.items() if value is not None}
        return " AND ".join(tests) or "TRUE", list(tests.values())


def export(db: Database, table: str, user: str | None) -> Iterator[Row]:
    where, values = Filter(user).sql()
    return db.stream(
        f"SELECT * FROM {table} WHERE {where} ORDER BY user_id, {EXPORT_ORDER[table]}, id", values
    )


def usage(db: Database, group: str, only: Filter) -> list[Row]:
    where, values = only.sql()
    rows = db.rows(f"SELECT {GROUPS[group]} AS name, {_TOTALS} FROM calls WHERE {where} GROUP BY 1", values)
    totals = [{group: row["name"]} | _totals(row) for row in rows]
    return sorted(totals, key=lambda row: (0 if group == "day" else -row["cost_usd"], row[group] or ""))


def sessions(db: Database, only: Filter, limit: int) -> list[Row]:
    where, values = only.sql("last_at")
    rows = db.rows(
        f"SELECT * FROM sessions WHERE {where} ORDER BY last_at DESC, id LIMIT ?", [*values, limit]
    )
    return [_with_totals(db, row) for row in rows]


def find_session(db: Database, name: str, user: str | None) -> Row:
    """`name` is `latest`, an id, or the start of one."""
    where, values = Filter(user).sql()
    if name != "latest":
        where, values = f"{where} AND substr(id, 1, ?) = ?", [*values, len(name), name]
    rows = db.rows(f"SELECT * FROM sessions WHERE {where} ORDER BY last_at DESC, id LIMIT 5", values)
    rows = rows[:1] if name == "latest" else [row for row in rows if row["id"] == name] or rows
    if not rows:
        raise UserError("no sessions yet" if name == "latest" else f"no session id begins with {name!r}")
    if len(rows) > 1:
        choices = ", ".join(f"{row['id']!r} of {row['user_id']!r}" for row in rows)
        raise UserError(f"{name!r} fits several sessions; give more of the id, or --user: {choices}")
    return _with_totals(db, rows[0])


def session_rows(db: Database, table: str, session: Row) -> list[Row]:
    """With those of the hidden thread that titled the session, which is part of its cost."""
    query = (
        f"SELECT * FROM {table} WHERE user_id = ? AND session_id IN (?, ?) ORDER BY {EXPORT_ORDER[table]}, id"
    )
    return db.rows(query, _session_ids(session))


def context(db: Database, response_id: str, user: str | None) -> list[Row]:
    """What one call read, each part with its share of the input that the provider reported."""
    where, values = Filter(user).sql()
    calls = db.rows(f"SELECT * FROM calls WHERE {where} AND ? IN (response_id, id)", [*values, response_id])
    if not calls:
        raise UserError(f"no call has the id {response_id!r}; `turnlog show --full` prints the ids")
    if len(calls) > 1:
        raise UserError(f"{len(calls)} calls have the id {response_id!r}; add --user, or give the row's id")
    call = calls[0]
    if call["message_tokens"] is None:
        raise UserError("that call has no breakdown: its usage or its request was not recorded")
    query, read, parent = "SELECT * FROM items WHERE user_id = ? AND id = ?", [], call["last_input_id"]
    while parent and (found := db.rows(query, [call["user_id"], parent])):
        read += found
        parent = None if found[0]["kind"] == "summary" else found[0]["parent_id"]
    parts = [
        {"kind": kind, "tokens": call[f"{kind}_tokens"], "id": call[f"{kind}_id"]}
        for kind in ("system", "tools")
    ]
    whole, size, given = sum(item["size"] for item in read) or 1, 0, 0
    for item in reversed(read):
        size += item["size"]
        share = call["message_tokens"] * size // whole - given  # cumulative, so that the shares add up
        given += share
        parts.append({"kind": item["kind"], "tokens": share, "id": item["id"], "text": item["text"][:200]})
    if rest := call["message_tokens"] - given:  # a side request's history is not stored
        parts.append({"kind": "messages", "tokens": rest, "id": None})
    return parts


def _session_ids(session: Row) -> list[str | None]:
    return [session["user_id"], session["id"], session["title_session_id"]]


def _with_totals(db: Database, session: Row) -> Row:
    query = f"SELECT {_TOTALS} FROM calls WHERE user_id = ? AND session_id IN (?, ?)"
    return session | _totals(db.rows(query, _session_ids(session))[0])


def _totals(row: Row) -> Row:
    numbers = {name: int(value or 0) for name, value in row.items() if name != "name"}
    return {name: Decimal(n).scaleb(-10) if name.endswith("_usd") else n for name, n in numbers.items()}
