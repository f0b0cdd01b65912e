"""Finds items by their text."""

import re

from ..database import Database
from .filters import Filter, Row, storable


def search(db: Database, text: str, only: Filter, limit: int = 20) -> list[Row]:
    """The latest items that hold every term of `text`, in any case. Restrict it with `only.user_ids`.

    A hit has the item's user_id, id, session_id, thread_id, kind, name and at, its session's title, and
    a `snippet` of three plain strings: what comes before the match, the match, and what follows.
    """
    if not (terms := storable(text).lower().split()):
        return []
    where, values = only._replace(since=None, until=None).of_sessions()
    when, times = Filter(None, only.since, only.until).sql("at")
    query = f"""SELECT user_id, id, session_id, thread_id, kind, name, at, title, text FROM items
        JOIN (SELECT user_id, id AS session_id, title FROM sessions WHERE {where}) s
        USING (user_id, session_id) WHERE {when} ORDER BY at DESC"""
    hits = [row for row in db.rows(query, values + times) if all(t in row["text"].lower() for t in terms)]
    for hit in hits:
        whole = hit.pop("text")
        start, end = next(re.finditer(re.escape(terms[0]), whole.lower())).span()
        hit["snippet"] = [whole[max(0, start - 60) : start], whole[start:end], whole[end : end + 60]]
    return hits[:limit]
