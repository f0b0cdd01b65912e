"""From raw messages to rows: files them, and folds each into its session. Both runners use it."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import xxhash

from ..sinks import archive, tables
from ..sinks.anchors import Anchors
from ..sinks.database import Database
from ..sinks.tables import DeadLetter
from ..topics import codec
from ..topics.errors import BadRecord
from ..topics.rows import Changes
from .ids import row_id
from .session import Outcome, SessionFold

CACHE_BYTES = 128 * 2**20


class Processed(NamedTuple):
    changes: list[Changes]  # their calls are unpriced
    dead: list[DeadLetter]


@dataclass
class Cached:
    fold: SessionFold
    ordinal: int = 0  # of the last record in it
    size: int = 0


class Pipeline:
    """Session state is only a cache: what is missing from it is folded again from the archive."""

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        self._cache: OrderedDict[tuple[int, str, str], Cached] = OrderedDict()
        self._size, self._limit = 0, cache_bytes

    def process(self, db: Database, messages: Iterable[bytes]) -> Processed:
        """Inside a transaction. Unless it commits and the changes are delivered, discard this pipeline."""
        done, readable = Processed([], []), []
        for message in messages:
            try:
                readable.append(archive.Message(*codec.split(message), message))
            except BadRecord as error:
                done.dead.append(unreadable(message, error))
        generation = tables.live_generation(db)
        anchors = Anchors(db, generation)
        for filed in archive.file(db, readable):
            user, record_id = filed.head.user, filed.head.record_id
            outcome = self._fold(db, anchors, generation, filed)
            anchors.add(user, filed.position, outcome.anchors)
            if rows := list(outcome.rows.values()):
                changes = Changes.model_construct(
                    generation=generation, user_id=user, revision=filed.position, rows=rows
                )
                done.changes.append(changes)
            if outcome.fault:
                done.dead.append(DeadLetter(row_id(user, record_id), user, record_id, outcome.fault, None))
        anchors.flush()
        tables.write_dead_letters(db, done.dead)
        return done

    def _fold(self, db: Database, anchors: Anchors, generation: int, filed: archive.Filed) -> Outcome:
        user, session = filed.head.user, filed.head.session
        key = generation, user, session
        cached = self._cache[key] = self._cache.pop(key, None) or Cached(SessionFold(user, session))
        outcome = Outcome()
        if filed.ordinal <= cached.ordinal:  # a repeat of a record whose rows were delivered
            return outcome
        missed = archive.session_records(db, user, session, range(cached.ordinal + 1, filed.ordinal))
        for each in chain(missed, [filed]):
            outcome = cached.fold.fold(each.head, each.payload, partial(anchors.find, user, each.position))
        size = cached.fold.size
        self._size += size - cached.size
        cached.ordinal, cached.size = filed.ordinal, size
        while self._size > self._limit and len(self._cache) > 1:
            self._size -= self._cache.popitem(last=False)[1].size
        return outcome


def unreadable(message: bytes, error: BadRecord) -> DeadLetter:
    return DeadLetter(xxhash.xxh3_128_hexdigest(message), None, None, str(error), message)
