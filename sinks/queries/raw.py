"""The raw record behind a turn."""

import contextlib

from ...topics import codec
from ...topics.bases import Bases
from ...topics.errors import BadRecord
from ...topics.records import Exchange
from .. import archive, har
from ..database import Database
from .filters import Row


def raw_record(db: Database, user: str, record_id: str) -> Row | None:
    """Its `kind`, `session_id` and `at`, with an `exchange` as in HAR, or else a `record` and its `body`."""
    stream, _, seq = record_id.rpartition(":")
    if not (seq.isdecimal() and int(seq[:20]) < 2**63) or len(seq) > 19:
        return None
    if not (filed := archive.record(db, user, stream, int(seq))):
        return None
    head = filed.head
    row: Row = {
        "user_id": user,
        "id": record_id,
        "kind": head.kind,
        "session_id": head.session,
        "at": head.at,
    }
    try:
        record, body, _ = codec.decode(head, filed.payload)
        if isinstance(record, Exchange):
            return row | {"exchange": har.entry_of(_bases(db, head, record), filed)}
    except BadRecord as error:
        return row | {"fault": str(error)}
    return row | {"record": record.model_dump(mode="json"), "body": body.decode(errors="replace")}


def _bases(db: Database, head: codec.Head, exchange: Exchange) -> Bases:
    """Restores only the chain that leads to this request, and not the whole session."""
    chain, bases, delta, seq = [], Bases(), exchange.request, head.seq
    with contextlib.suppress(BadRecord):  # the entry then says which base is missing
        while delta and delta.base is not None and delta.base < seq:
            seq = delta.base
            if not (filed := archive.record(db, head.user, head.stream, seq)):
                break
            record, _, patch = codec.decode(filed.head, filed.payload)
            if delta := record.request if isinstance(record, Exchange) else None:
                chain.append((filed.head, delta, patch))
        for link in reversed(chain):
            bases.restore(*link)
    return bases
