"""From raw messages to rows. Both runners use it.

Every method runs inside a transaction and returns changes. Those marked as stored are already in
the tables, and the caller delivers the rest. If the transaction or that delivery fails, the
pipeline's cache is ahead of the truth and the pipeline must be discarded.
"""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from ..sinks import archive, erasure, folds, generations, tables
from ..sinks.archive import Filed, Message
from ..sinks.database import Database
from ..sinks.generations import Generation
from ..sinks.tables import Unreadable
from ..topics import codec
from ..topics.errors import BadRecord
from ..topics.records import ORDERS, Forget
from ..topics.rows import Changes
from . import overview
from .cost import priced
from .folding import CACHE_BYTES, Cache, Folding
from .pricing import Prices

EXPIRY_BATCH = 50  # sessions


class Processed(NamedTuple):
    changes: list[Changes]
    unreadable: list[Unreadable]


class Pipeline:
    def __init__(self, prices: Prices, cache_bytes: int = CACHE_BYTES) -> None:
        self._prices, self.cache = prices, Cache(cache_bytes)

    def process(self, db: Database, messages: Iterable[bytes]) -> Processed:
        """Files messages from the spool or the raw topic, and folds them into each generation."""
        done, readable, orders = Processed([], []), [], []
        for message in messages:
            try:
                head, piece = codec.split(message)
                if head.kind in ORDERS:
                    orders.append((head, codec.decode(head, piece).record))
                else:
                    readable.append(Message(head, piece, message))
            except BadRecord as error:
                done.unreadable.append(Unreadable(str(error), message))
        tables.write_unreadable(db, done.unreadable)
        active = generations.hold(db)
        # Sorted, so that two workers lock users in one order.
        for user, theirs in groupby(sorted(readable, key=lambda m: m.head.user), lambda m: m.head.user):
            archive.lock_user(db, user)
            filed = archive.file(db, user, erasure.admitted(db, user, list(theirs)))
            for generation in filter(_is_ours, active):
                with _folding(db, self.cache, generation, user) as folding:
                    for record in filed:
                        if record.position <= folding.cursor + 1 and _is_readable(record):
                            # A promotion must never show fewer rows, so only the live generation's travel.
                            done.changes.extend(self._store(db, folding.fold(record), not generation.live))
        for head, order in orders:
            archive.lock_user(db, head.user)
            if isinstance(order, Forget):
                done.changes.extend(self._forget(db, active, head, order))
            else:
                done.changes.extend(self._remake(db, active, head.user, refold=[head.session]))
        return done

    def catch_up(self, db: Database, generation_id: int, user: str) -> list[Changes] | None:
        """Folds a few more of the user's archived records. None if there is no more to do here."""
        generation = next((each for each in generations.hold(db) if each.id == generation_id), None)
        if not generation or generation.paused or not _is_ours(generation):
            return None
        last, changes = archive.lock_user(db, user), []
        with _folding(db, self.cache, generation, user) as folding:
            records = archive.next_records(db, user, folding.cursor)
            for record in records:
                if not _is_readable(record):
                    break
                changes += folding.fold(record)
            if not records:  # the last ones were erased
                folding.cursor = last
        return self._store(db, changes, True) or None

    def expire(self, db: Database, before: datetime) -> list[Changes] | None:
        """Erases a few sessions that have had no record since `before`. None if there are none."""
        active = generations.hold(db)
        if (user := erasure.idle_user(db, before)) is None:
            return None
        archive.lock_user(db, user)
        sessions = erasure.idle_sessions(db, before, user, EXPIRY_BATCH)
        for session in sessions:
            erasure.ban(db, user, session, before)
        return self._remake(db, active, user, erase=sessions)

    def _forget(
        self, db: Database, active: list[Generation], head: codec.Head, order: Forget
    ) -> list[Changes]:
        sessions = [head.session]
        if order.whole_user:
            erasure.ban(db, head.user, erasure.EVERY_SESSION, head.at)
            sessions = erasure.sessions_begun_by(db, head.user, head.at)
        for session in sessions:
            erasure.ban(db, head.user, session, None)
        return self._remake(db, active, head.user, erase=sessions)

    def _remake(
        self,
        db: Database,
        active: list[Generation],
        user: str,
        erase: Iterable[str] = (),
        refold: Iterable[str] = (),
    ) -> list[Changes]:
        """Forks are folded anew too: their rows point into their origin's."""
        heirs, changes = folds.heirs(db, user, [*erase, *refold]), []
        for session in erase:
            erasure.erase(db, user, session)
        for generation in active:
            with _folding(db, self.cache, generation, user) as folding:
                changes += map(folding.drop, erase)
                changes += self._store(db, folding.refold([*refold, *heirs]), True)
        return changes

    def _store(self, db: Database, batch: Iterable[Changes], everything: bool) -> list[Changes]:
        done = [
            priced(self._prices, each).model_copy(update={"stored": True})
            if everything or each.stored
            else each
            for each in batch
        ]
        tables.write(db, tables.still_current(db, [each for each in done if each.stored]))
        return done


@contextlib.contextmanager
def _folding(db: Database, cache: Cache, generation: Generation, user: str) -> Iterator[Folding]:
    folding = Folding(db, cache, generation.id, user, generations.cursor(db, generation.id, user))
    yield folding
    folding.anchors.flush()
    generations.move_cursor(db, generation.id, user, folding.cursor)


def _is_ours(generation: Generation) -> bool:
    return generation.live or generation.parser_version <= overview.PARSER_VERSION


def _is_readable(record: Filed) -> bool:
    """A later format stays in the archive, and its user's cursor waits there for a newer worker."""
    return record.head.version <= codec.VERSION
