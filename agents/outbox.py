"""Puts changes on the topics, in messages that a broker with default limits takes."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from operator import attrgetter

import xxhash

from ..sinks import tables
from ..sinks.database import Database
from ..topics import codec
from ..topics.kafka import Outgoing, Publisher, Topic
from ..topics.rows import AnyRow, Changes, Fault, Item, Piece, Preamble, table_of
from . import metrics
from .cost import priced
from .pricing import Prices

CUT_TEXT = 100_000  # characters, each of which can take six bytes in JSON
PIECE_TEXT = 200_000  # characters of JSON, each of which can take four bytes
JOINED_BYTES = 50_000  # roughly, and small: readers buffer hundreds of messages
ROW_BYTES = 1000  # beside its text
CUT_MARK = "\n[cut: the table has the whole text]"

_fold = attrgetter("generation", "user_id", "session_id", "stamp", "stored", "reset")
log = logging.getLogger("turnlog.worker")


class Outbox:
    def __init__(self, publisher: Publisher, prices: Prices) -> None:
        self._publisher, self._prices = publisher, prices
        self._loop = asyncio.get_running_loop()

    def prepare(self, db: Database, batch: Sequence[Changes]) -> list[Outgoing]:
        """In the thread of a transaction. Returns the messages to publish once it has committed.

        Stored changes are published now, since nothing would make them again after the commit.
        """
        now: list[Outgoing] = []
        later: list[Outgoing] = []
        for changes in joined(batch):
            calls = [row for row in changes.rows if table_of(row) == "calls"]
            others = [row for row in changes.rows if table_of(row) != "calls"]
            outgoing = now if changes.stored else later
            outgoing += self._fitted(db, "items", changes, others)
            outgoing += self._fitted(db, "calls" if changes.stored else "usage", changes, calls)
            faults = (row for row in others if isinstance(row, Fault))
            outgoing += (dead_letter(row.cause, b"", row.user_id, row.record_id) for row in faults)
        if now:
            asyncio.run_coroutine_threadsafe(self._publisher.publish(now), self._loop).result()
        return later

    def _fitted(
        self, db: Database, topic: Topic, changes: Changes, rows: Sequence[AnyRow]
    ) -> Iterator[Outgoing]:
        if not rows and not changes.reset:
            return
        changes = changes.model_copy(update={"rows": rows})
        if len(value := changes.model_dump_json().encode()) <= codec.PART_BYTES:
            yield Outgoing(topic, changes.user_id, value)
        elif half := len(rows) // 2:
            yield from self._fitted(db, topic, changes, rows[:half])
            yield from self._fitted(db, topic, changes, rows[half:])
        else:
            if not changes.stored:
                changes = priced(self._prices, changes).model_copy(update={"stored": True})
                tables.write(db, tables.still_current(db, [changes]))
            if isinstance(row := rows[0], Item | Preamble) and len(row.text) > CUT_TEXT + len(CUT_MARK):
                cut = row.model_copy(update={"text": row.text[:CUT_TEXT] + CUT_MARK})
                value = changes.model_copy(update={"rows": [cut], "cut": True}).model_dump_json().encode()
                if len(value) <= codec.PART_BYTES:
                    yield Outgoing(topic, changes.user_id, value)
            yield from _pieces("items" if topic == "items" else "calls", changes)


def joined(batch: Sequence[Changes]) -> Iterator[Changes]:
    """Consecutive records of one fold as one change, with each row as it stood after the last of them."""
    rows: dict[tuple[str, str], AnyRow] = {}
    size = 0
    for changes, following in zip_longest(batch, batch[1:]):
        rows |= {(table_of(row), row.id): row for row in changes.rows}
        size += sum(ROW_BYTES + len(vars(row).get("text") or "") for row in changes.rows)
        # A record between the two may have changed a row, which the later revision would then undo.
        adjoins = (
            following and _fold(following) == _fold(changes) and following.revision == changes.revision + 1
        )
        if not adjoins or size > JOINED_BYTES:
            yield changes.model_copy(update={"rows": list(rows.values())})
            rows, size = {}, 0


def _pieces(topic: Topic, changes: Changes) -> Iterator[Outgoing]:
    whole = changes.rows[0].model_dump_json()
    starts, digest = range(0, len(whole), PIECE_TEXT), xxhash.xxh3_128_hexdigest(whole.encode())
    for index, start in enumerate(starts):
        piece = Piece(row=digest, index=index, count=len(starts), text=whole[start : start + PIECE_TEXT])
        value = changes.model_copy(update={"rows": [], "piece": piece}).model_dump_json().encode()
        yield Outgoing(topic, changes.user_id, value)


def dead_letter(cause: str, message: bytes, user: str = "", record_id: str = "") -> Outgoing:
    """The message is empty if the archive holds the record."""
    log.warning("dead letter %s: %s", record_id, cause)
    metrics.DEAD_LETTERS.inc()
    headers = (("cause", cause.encode()), ("record", record_id.encode()))
    return Outgoing("dead", user, message[: codec.PART_BYTES + 10_000], headers)
