"""The archive of raw records. It gives each its position, once, however often it is delivered."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ..topics import codec
from .database import Database

PAGE = 100
_INSERT = "INSERT INTO archive VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_ONE_RECORD = "user_id = ? AND stream = ? AND seq = ?"


class Message(NamedTuple):
    head: codec.Head
    piece: bytes
    whole: bytes


class Filed(NamedTuple):
    head: codec.Head
    payload: bytes
    position: int  # among its user's records
    ordinal: int  # among its session's


def file(db: Database, messages: list[Message]) -> Iterator[Filed]:
    """Inside a transaction: the records that these messages complete or repeat, in order for each user."""
    # Sorted, so that two workers lock users in one order.
    for user, theirs in groupby(sorted(messages, key=lambda m: m.head.user), lambda m: m.head.user):
        yield from _file_for(db, user, list(theirs))


def _file_for(db: Database, user: str, messages: list[Message]) -> list[Filed]:
    lock = """INSERT INTO archive_users VALUES (?, 0)
        ON CONFLICT (user_id) DO UPDATE SET last_position = archive_users.last_position
        RETURNING last_position"""
    position = db.rows(lock, [user])[0]["last_position"]
    known = _known(db, user, [message.head for message in messages])
    ordinals = {name: last_ordinal(db, user, name) for name in {message.head.session for message in messages}}
    filed, inserts, taken = [], [], set()
    for head, payload, whole in messages:
        key = user, head.stream, head.seq
        if key in taken:
            continue
        if key in known:
            filed += _records(db.rows(f"SELECT * FROM archive WHERE {_ONE_RECORD} ORDER BY part", key))
            taken.add(key)
            continue
        row = (*key, head.part, head.session, head.kind, head.at)
        place = position + 1, ordinals[head.session] + 1
        if head.parts == 1:
            inserts.append((*row, *place, whole))
        else:
            db.rows(_INSERT, (*row, None, None, whole))
            if db.rows(f"SELECT count(*) AS n FROM archive WHERE {_ONE_RECORD}", key)[0]["n"] < head.parts:
                continue
            db.rows(f"UPDATE archive SET position = ?, ordinal = ? WHERE {_ONE_RECORD}", (*place, *key))
            payload = _joined(
                db.rows(f"SELECT * FROM archive WHERE {_ONE_RECORD} ORDER BY part", key)
            ).payload
        position, ordinals[head.session] = place
        filed.append(Filed(head, payload, *place))
        taken.add(key)
    db.many(_INSERT, inserts)
    db.rows("UPDATE archive_users SET last_position = ? WHERE user_id = ?", [position, user])
    return filed


def _known(db: Database, user: str, heads: list[codec.Head]) -> set[tuple[str, str, int]]:
    query = """SELECT seq FROM archive
        WHERE user_id = ? AND stream = ? AND seq BETWEEN ? AND ? AND position IS NOT NULL"""
    known = set()
    for stream, same in groupby(sorted((head.stream, head.seq) for head in heads), lambda pair: pair[0]):
        seqs = [seq for _, seq in same]
        known |= {(user, stream, row["seq"]) for row in db.rows(query, [user, stream, seqs[0], seqs[-1]])}
    return known


def last_ordinal(db: Database, user: str, session: str) -> int:
    query = "SELECT max(ordinal) AS last FROM archive WHERE user_id = ? AND session_id = ?"
    return db.rows(query, [user, session])[0]["last"] or 0


def session_records(db: Database, user: str, session: str, ordinals: range) -> Iterator[Filed]:
    query = """SELECT * FROM archive
        WHERE user_id = ? AND session_id = ? AND ordinal >= ? AND ordinal < ? ORDER BY ordinal, part"""
    for first in ordinals[::PAGE]:
        yield from _records(db.rows(query, [user, session, first, min(first + PAGE, ordinals.stop)]))


def _records(rows: Iterable[dict[str, Any]]) -> Iterator[Filed]:
    return (_joined(list(parts)) for _, parts in groupby(rows, lambda row: row["position"]))


def _joined(parts: list[dict[str, Any]]) -> Filed:
    heads, pieces = zip(*(codec.split(part["message"]) for part in parts), strict=True)
    return Filed(heads[0], b"".join(pieces), parts[0]["position"], parts[0]["ordinal"])
