"""The archive of raw records. It gives each its position, once, however often it is delivered."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, NamedTuple

from ..topics import codec
from .database import Database, Values

PAGE_MESSAGES = 200
PAGE_BYTES = 8 * 2**20
_INSERT = "INSERT INTO archive VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_ONE_RECORD = "user_id = ? AND stream = ? AND seq = ?"
_NOTE_SESSION = """INSERT INTO archive_sessions VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (user_id, session_id)
    DO UPDATE SET last_ordinal = excluded.last_ordinal,
    first_at = excluded.first_at, last_at = excluded.last_at, filed_at = excluded.filed_at"""


class Message(NamedTuple):
    head: codec.Head
    piece: bytes
    whole: bytes


class Filed(NamedTuple):
    head: codec.Head
    payload: bytes
    position: int  # among its user's records
    ordinal: int  # among its session's


def lock_user(db: Database, user: str) -> int:
    """No one else files or folds this user's records in this transaction. Returns the last position."""
    query = """INSERT INTO archive_users VALUES (?, 0) ON CONFLICT (user_id)
        DO UPDATE SET last_position = archive_users.last_position RETURNING last_position"""
    return db.rows(query, [user])[0]["last_position"]


def file(db: Database, user: str, messages: list[Message]) -> list[Filed]:
    """Inside a transaction: the records that one user's messages complete or repeat, in their order."""
    position = lock_user(db, user)
    known = _known(db, user, [message.head for message in messages])
    sessions: dict[str, dict[str, Any]] = {}
    filed, inserts, taken = [], [], set()
    for head, payload, whole in messages:
        key = user, head.stream, head.seq
        if key in taken:
            continue
        if key in known:
            filed += _records(db, _ONE_RECORD, key)
            taken.add(key)
            continue
        session = sessions[head.session] = sessions.get(head.session) or _session(db, head)
        session["first_at"] = min(session["first_at"], head.at)
        session["last_at"] = max(session["last_at"], head.at)
        row = (*key, head.part, head.session, head.kind, head.at)
        place = position + 1, session["last_ordinal"] + 1
        if head.parts == 1:
            inserts.append((*row, *place, whole))
        else:
            db.rows(_INSERT, (*row, None, None, whole))
            if db.rows(f"SELECT count(*) AS n FROM archive WHERE {_ONE_RECORD}", key)[0]["n"] < head.parts:
                continue
            db.rows(f"UPDATE archive SET position = ?, ordinal = ? WHERE {_ONE_RECORD}", (*place, *key))
            payload = _records(db, _ONE_RECORD, key)[0].payload
        position, session["last_ordinal"] = place
        filed.append(Filed(head, payload, *place))
        taken.add(key)
    db.many(_INSERT, inserts)
    now = datetime.now(UTC)
    db.many(_NOTE_SESSION, [(user, name, *session.values(), now) for name, session in sessions.items()])
    db.rows("UPDATE archive_users SET last_position = ? WHERE user_id = ?", [position, user])
    return filed


def _session(db: Database, head: codec.Head) -> dict[str, Any]:
    query = (
        "SELECT last_ordinal, first_at, last_at FROM archive_sessions WHERE user_id = ? AND session_id = ?"
    )
    rows = db.rows(query, [head.user, head.session])
    return rows[0] if rows else {"last_ordinal": 0, "first_at": head.at, "last_at": head.at}


def _known(db: Database, user: str, heads: list[codec.Head]) -> set[tuple[str, str, int]]:
    query = """SELECT seq FROM archive
        WHERE user_id = ? AND stream = ? AND seq BETWEEN ? AND ? AND position IS NOT NULL"""
    known = set()
    for stream, same in groupby(sorted((head.stream, head.seq) for head in heads), lambda pair: pair[0]):
        seqs = [seq for _, seq in same]
        known |= {(user, stream, row["seq"]) for row in db.rows(query, [user, stream, seqs[0], seqs[-1]])}
    return known


def session_records(db: Database, user: str, session: str, after: int = 0) -> Iterator[Filed]:
    """Those with a higher ordinal than `after`."""
    while page := _page(db, "user_id = ? AND session_id = ?", [user, session], "ordinal", after):
        yield from page
        after = page[-1].ordinal


def record(db: Database, user: str, stream: str, seq: int) -> Filed | None:
    return next(iter(_records(db, f"{_ONE_RECORD} AND position IS NOT NULL", [user, stream, seq])), None)


def next_records(db: Database, user: str, after: int) -> list[Filed]:
    """The first few with a higher position than `after`."""
    return _page(db, "user_id = ?", [user], "position", after)


def _page(db: Database, where: str, values: Values, order: str, after: int) -> list[Filed]:
    """Whole records, bounded in bytes unless one alone is larger."""
    query = f"""SELECT {order} AS number, length(message) AS size FROM archive
        WHERE {where} AND {order} > ? ORDER BY {order} LIMIT {PAGE_MESSAGES}"""
    last, size = after, 0
    for row in db.rows(query, [*values, after]):
        last, size = row["number"], size + row["size"]
        if size > PAGE_BYTES:
            break
    return _records(db, f"{where} AND {order} > ? AND {order} <= ?", [*values, after, last]) if size else []


def _records(db: Database, where: str, values: Values) -> list[Filed]:
    rows = db.rows(f"SELECT position, ordinal, part, message FROM archive WHERE {where}", values)
    rows.sort(key=lambda row: (row["position"], row["part"]))
    return [_joined(place, parts) for place, parts in groupby(rows, lambda r: (r["position"], r["ordinal"]))]


def _joined(place: tuple[int, int], parts: Iterable[dict[str, Any]]) -> Filed:
    heads, pieces = zip(*(codec.split(part["message"]) for part in parts), strict=True)
    return Filed(heads[0], b"".join(pieces), *place)
