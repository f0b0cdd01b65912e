"""Reads one session's stored rows, and of a long one only the end."""

from collections import defaultdict
from datetime import UTC, datetime
from itertools import takewhile
from typing import NamedTuple

from ..database import Database
from .history import Checkpoint, Window
from .items import INPUTS, TEXT_LIMIT, Row
from .pending import EVERYTHING

_CALL = f"""id, record_id, model, status, http_status, stop_reason, error, started_at, duration_ms,
    last_input_id, output_tokens, reasoning_tokens, {", ".join(INPUTS)}"""
_LIVE = "generation = (SELECT id FROM generations WHERE live) AND NOT deleted AND user_id = ?"


class Change(NamedTuple):
    """Nothing in a thread has changed before this position and this time."""

    position: int = 2**62
    at: datetime = datetime.max.replace(tzinfo=UTC)


class Source:
    def __init__(self, db: Database, user: str, session: str) -> None:
        self._db, self._user, self._session = db, user, session

    def session(self) -> Row | None:
        query = "SELECT * FROM sessions WHERE user_id = ? AND id = ?"
        return next(iter(self._db.rows(query, [self._user, self._session])), None)

    def is_erased(self) -> bool:
        query = "SELECT 1 FROM archive_sessions WHERE user_id = ? AND session_id = ?"
        return not self._db.rows(query, [self._user, self._session])

    def threads(self) -> list[Row]:
        query = "SELECT * FROM threads WHERE user_id = ? AND session_id = ? AND kind <> 'side'"
        found = self._db.rows(query, [self._user, self._session])
        return sorted(found, key=lambda thread: (thread["started_at"], thread["kind"], thread["id"]))

    def parent_of(self, thread: Row) -> Row | None:
        """It can be in another session, or gone."""
        query = "SELECT * FROM threads WHERE user_id = ? AND id = ? AND kind <> 'side'"
        return next(iter(self._db.rows(query, [self._user, thread["parent_thread_id"]])), None)

    def first_record(self, thread: Row) -> str | None:
        for table, order in (("items", "position"), ("calls", "started_at")):
            query = f"SELECT record_id FROM {table}_rows WHERE {_LIVE} AND thread_id = ? ORDER BY {order}"
            if found := self._rows(f"{query} LIMIT 1", thread["id"]):
                return found[0]["record_id"]
        return None

    def changes(self, threads: list[Row], since: int) -> dict[str, Change]:
        """By thread. It also notes the launches that the changed calls ran in."""
        found: dict[str, Change] = defaultdict(Change)

        def lower(thread: str, at: datetime, position: int = Change().position) -> None:
            found[thread] = Change(min(position, found[thread].position), min(at, found[thread].at))

        main, launches = {thread["id"] for thread in threads if thread["kind"] == "main"}, set()
        recent, values = f"WHERE {_LIVE} AND session_id = ? AND revision >= ?", (self._session, since)
        for row in self._rows(f"SELECT thread_id, position, at FROM items_rows {recent}", *values):
            lower(row["thread_id"], row["at"], row["position"])
        for row in self._rows(f"SELECT thread_id, started_at, record_id FROM calls_rows {recent}", *values):
            lower(row["thread_id"], row["started_at"])
            if row["thread_id"] in main:
                launches.add(row["record_id"].rpartition(":")[0])  # a launch's id names its stream
        query = "INSERT INTO cxdb_launches VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        self._db.many(query, [(self._user, self._session, launch) for launch in launches])
        for launch in self._launches("revision", since):
            for thread in main:
                lower(thread, launch["ended_at"])
        return {thread["id"]: Change(0) for thread in threads} if since == EVERYTHING else dict(found)

    def sessions_of_launch(self) -> list[tuple[str, int]]:
        """If this is a launch that has ended: those that ran in it, each with the revision of its end."""
        query = f"""SELECT session_id, revision FROM cxdb_launches JOIN launches_rows USING (user_id)
            WHERE {_LIVE} AND launch_id = ? AND id = launch_id AND id <> session_id
            AND ended_at IS NOT NULL"""
        return [(row["session_id"], row["revision"]) for row in self._rows(query, self._session)]

    def window(self, thread: Row, after: Checkpoint) -> Window:
        # The calls of a user arrive in order, but apart from the items. This is read before both.
        newest = f"SELECT revision FROM calls_rows WHERE {_LIVE} AND session_id = ? ORDER BY 1 DESC LIMIT 1"
        priced = max((row["revision"] for row in self._rows(newest, self._session)), default=0)
        later = f"FROM items_rows i WHERE {_LIVE} AND thread_id = ? AND position > ?"
        items = self._rows(
            f"""SELECT id, revision, position, kind, call_id, name, is_error, duration_ms, model_call_id,
                record_id, at, substr(text, 1, {TEXT_LIMIT + 1}) AS text,
                coalesce((SELECT CASE WHEN p.thread_id = i.thread_id THEN p.position END FROM items_rows p
                    WHERE p.generation = i.generation AND p.user_id = i.user_id AND p.id = i.parent_id), 0)
                    AS follows
            {later} ORDER BY position""",
            thread["id"],
            after.position,
        )
        select = f"SELECT {_CALL} FROM calls_rows WHERE {_LIVE}"
        begun = self._rows(f"{select} AND thread_id = ? AND started_at >= ?", thread["id"], after.reached)
        calls = {call["id"]: call for call in begun}
        for name in {item["model_call_id"] for item in items} - {None, *calls}:
            calls |= {call["id"]: call for call in self._rows(f"{select} AND id = ?", name)}

        def is_ready(item: Row) -> bool:
            return not item["model_call_id"] or item["model_call_id"] in calls or item["revision"] <= priced

        ready = list(takewhile(is_ready, items))
        launches = self._launches("ended_at", after.reached) if thread["kind"] == "main" else []
        return Window(ready, calls, launches, len(ready) == len(items))

    def _launches(self, column: str, least: object) -> list[Row]:
        query = f"""SELECT id, ended_at, exit_status FROM launches_rows WHERE {_LIVE} AND ended_at IS NOT NULL
            AND id IN (SELECT launch_id FROM cxdb_launches WHERE user_id = ? AND session_id = ?)
            AND {column} >= ?"""
        return self._rows(query, self._user, self._session, least)

    def _rows(self, query: str, *values: object) -> list[Row]:
        return self._db.rows(query, [self._user, *values])
