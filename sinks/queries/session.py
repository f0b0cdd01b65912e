"""Sessions, and the rows that they hold."""

from collections.abc import Iterator
from datetime import UTC, datetime
from operator import itemgetter

from ...topics import liveness
from ...topics.errors import UserError
from ..database import Database
from .amounts import SUMS_OF_CALLS, totals
from .filters import Filter, Row, storable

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


def export(db: Database, table: str, user: str | None) -> Iterator[Row]:
    """A table's rows as they are stored."""
    where, values = Filter(user).sql()
    return db.stream(
        f"SELECT * FROM {table} WHERE {where} ORDER BY user_id, {EXPORT_ORDER[table]}, id", values
    )


def sessions(db: Database, only: Filter, limit: int, offset: int = 0) -> list[Row]:
    """The latest first. Each has its state as of now, its whole totals as in `usage`, `user` and `team`."""
    where, values = only.of_sessions()
    query = f"SELECT * FROM sessions WHERE {where} ORDER BY last_at DESC, id LIMIT ? OFFSET ?"
    return [_described(db, row, only) for row in db.rows(query, [*values, limit, offset])]


def find_session(db: Database, name: str, user: str | Filter | None) -> Row:
    """A row as in `sessions`. `name` is `latest`, an id, or the start of one. `user` is a user id."""
    only = user if isinstance(user, Filter) else Filter(user)
    where, values = only.of_sessions()
    if name != "latest":
        where, values = f"{where} AND substr(id, 1, ?) = ?", [*values, len(name), storable(name)]
    rows = db.rows(f"SELECT * FROM sessions WHERE {where} ORDER BY last_at DESC, id LIMIT 5", values)
    rows = rows[:1] if name == "latest" else [row for row in rows if row["id"] == name] or rows
    if len({row["id"] for row in rows}) == 1:  # one session, under several of a person's aliases
        rows = [row for row in rows if row["user_id"] == only.user] or rows
    if not rows:
        raise UserError("no sessions yet" if name == "latest" else f"no session id begins with {name!r}")
    if len(rows) > 1:
        choices = ", ".join(f"{row['id']!r} of {row['user_id']!r}" for row in rows)
        raise UserError(f"{name!r} fits several sessions; give more of the id, or --user: {choices}")
    return _described(db, rows[0], only)


def session_rows(db: Database, table: str, session: Row) -> list[Row]:
    """With those of the hidden thread that titled the session, which is part of its cost."""
    rows = db.rows(f"SELECT * FROM {table} WHERE user_id = ? AND session_id IN (?, ?)", _session_ids(session))
    # Sorted here: SQLite would walk a whole index to save the sorting, or sort through a temporary file.
    return sorted(rows, key=itemgetter(*EXPORT_ORDER[table].split(", "), "id"))


def context(db: Database, response_id: str, user: str | None) -> list[Row]:
    """What one call read, each part with its share of the input that the provider reported."""
    where, values = Filter(user).sql()
    calls = db.rows(f"SELECT * FROM calls WHERE {where} AND ? IN (response_id, id)", [*values, response_id])
    if not calls:
        raise UserError(f"no call has the id {response_id!r}; `turnlog show --full` prints the ids")
    if len(calls) > 1:
        raise UserError(f"{len(calls)} calls have the id {response_id!r}; add --user, or give the row's id")
    if calls[0]["message_tokens"] is None:
        raise UserError("that call has no breakdown: its usage or its request was not recorded")
    return context_of(db, calls[0])


def context_of(db: Database, call: Row) -> list[Row]:
    """The same, for a row of `calls` that has `message_tokens`."""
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


def _described(db: Database, session: Row, only: Filter) -> Row:
    query = f"SELECT {SUMS_OF_CALLS} FROM calls WHERE user_id = ? AND session_id IN (?, ?)"
    person = only.people.person(session["user_id"])
    return (
        liveness.as_of(datetime.now(UTC), session)
        | {"user": person.name, "team": person.team}
        | totals(db.rows(query, _session_ids(session))[0])
    )
