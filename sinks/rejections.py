"""Counts the raw messages that workers turned away."""

from collections import Counter
from datetime import UTC, datetime

from ..topics.signing import Incoming, Rejection
from . import offsets
from .database import Database


def note(db: Database, rejected: list[tuple[Incoming, Rejection]]) -> Counter[Rejection]:
    """Before their offsets are stored, which is how a redelivered one is not counted again."""
    stored = offsets.stored(db) if rejected else {}
    new = Counter(why for each, why in rejected if each.offset >= stored.get((each.topic, each.partition), 0))
    query = """INSERT INTO rejections VALUES (?, ?, ?, ?) ON CONFLICT (invitation, cause)
        DO UPDATE SET messages = rejections.messages + excluded.messages, last_at = excluded.last_at"""
    db.many(query, [(*why, count, datetime.now(UTC)) for why, count in sorted(new.items())])
    return new
