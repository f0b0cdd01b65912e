"""What a reader would see change between two generations. Ids, positions and times do not count."""

from collections.abc import Iterator
from decimal import Decimal
from difflib import SequenceMatcher
from typing import Any

from .database import Database

# The columns that people read, and those that only order the rows.
VISIBLE = {
    "items": "kind, text, call_id, name, tool, skill, is_error, recovered",
    "calls": """response_id, model, purpose, status, input_tokens, output_tokens, cache_read_tokens,
        cache_write_5m_tokens, cache_write_1h_tokens, cost_usd, repository, branch, client""",
    "threads": "kind, agent_type",
    "sessions": "title, forked_from, directory, repository, branch, client",
}
ORDER = {
    "items": "thread_id, position",
    "calls": "started_at, id",
    "threads": "started_at, id",
    "sessions": "id",
}
_OF_GENERATION = "generation = ? AND NOT deleted"

Row = dict[str, Any]


def compare(db: Database, old: int, new: int) -> Iterator[Row]:
    """One row for each session that differs."""
    for user, session in sorted(_suspects(db, old, new) | _suspects(db, new, old)):
        before, after = (_visible(db, generation, user, session) for generation in (old, new))
        if before != after:
            costs = [[call["cost_usd"] for call in side["calls"]] for side in (before, after)]
            yield {
                "user_id": user,
                "session_id": session,
                **_item_changes(before["items"], after["items"]),
                "calls_gained": len(costs[1]) - len(costs[0]),
                "cost_before_usd": sum(filter(None, costs[0]), Decimal(0)),
                "cost_after_usd": sum(filter(None, costs[1]), Decimal(0)),
                "unpriced_before": costs[0].count(None),
                "unpriced_after": costs[1].count(None),
                "differs_in": [table for table in VISIBLE if before[table] != after[table]],
            }


def _session_column(table: str) -> str:
    return "id" if table == "sessions" else "session_id"


def _suspects(db: Database, one: int, other: int) -> set[tuple[str, str]]:
    """The database rules out the sessions whose rows are equal, so that only the rest is read."""
    found = set()
    for table, columns in VISIBLE.items():
        named = f"user_id, {_session_column(table)} AS session, {ORDER[table]}, {columns}"
        rows = f"SELECT {named} FROM {table}_rows WHERE {_OF_GENERATION}"
        query = f"SELECT DISTINCT user_id, session FROM ({rows} EXCEPT {rows}) AS odd"
        found |= {(row["user_id"], row["session"]) for row in db.rows(query, [one, other])}
    return found


def _visible(db: Database, generation: int, user: str, session: str) -> dict[str, list[Row]]:
    def rows(table: str, more: str = "") -> list[Row]:
        query = f"""SELECT {more}{VISIBLE[table]} FROM {table}_rows
            WHERE {_OF_GENERATION} AND user_id = ? AND {_session_column(table)} = ? ORDER BY {ORDER[table]}"""
        return db.rows(query, [generation, user, session])

    threads, items = rows("threads", "id, "), rows("items", "thread_id, ")
    numbers = {thread.pop("id"): number for number, thread in enumerate(threads)}
    for item in items:
        item["thread_id"] = numbers.get(item["thread_id"], -1)
    items.sort(key=lambda item: item["thread_id"])
    return {"items": items, "calls": rows("calls"), "threads": threads, "sessions": rows("sessions")}


def _item_changes(before: list[Row], after: list[Row]) -> dict[str, int]:
    gained = lost = changed = 0
    old, new = ([tuple(item.values()) for item in items] for items in (before, after))
    for action, old_start, old_end, new_start, new_end in SequenceMatcher(
        None, old, new, False
    ).get_opcodes():
        if action != "equal":
            both = min(old_end - old_start, new_end - new_start)
            gained, lost = gained + new_end - new_start - both, lost + old_end - old_start - both
            changed += both
    return {"items_gained": gained, "items_lost": lost, "items_changed": changed}
