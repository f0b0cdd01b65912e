"""Messages that could not be filed. They are kept whole, for a later release to try again."""

import contextlib
from datetime import UTC, datetime
from typing import NamedTuple

import xxhash
from pydantic import TypeAdapter, ValidationError

from ..topics.jsontext import dig
from ..topics.records import Name
from .database import Database

_NAME = TypeAdapter(Name)


class Unreadable(NamedTuple):
    cause: str
    message: bytes


def keep(db: Database, found: list[Unreadable]) -> None:
    """With the owner that each one names, if any, so that erasure finds it."""
    rows = [
        (xxhash.xxh3_64_hexdigest(message), *_owner(message), datetime.now(UTC), cause, message)
        for cause, message in found
    ]
    db.many("INSERT INTO unreadable VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)


def _owner(message: bytes) -> tuple[str | None, str | None]:
    head = message.partition(b"\n")[0].decode(errors="replace")

    def named(field: str) -> str | None:
        with contextlib.suppress(ValidationError):
            return _NAME.validate_python(dig(head, field) or dig(head, f"{field}_id"))

    return named("user"), named("session")
