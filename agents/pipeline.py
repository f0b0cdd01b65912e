"""From raw messages to rows. Both runners use it.

Every method runs inside a transaction and returns changes. Those marked as stored are already in
the tables, and the caller delivers the rest. If the transaction or that delivery fails, the
pipeline's cache is ahead of the truth and the pipeline must be discarded.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from ..sinks import archive, erasure, folds, generations, tables, unreadable
from ..sinks.archive import Filed, Message
from ..sinks.database import Database
from ..sinks.generations import Generation
from ..sinks.unreadable import Unreadable
from ..topics import codec
from ..topics.errors import BadRecord, TooNew
from ..topics.records import ORDERS, Forget, Record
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
        done, records = Processed([], []), []
        active = generations.hold(db)
        for message in messages:
            try:
                head, piece = codec.split(message)
                order = codec.decode(head, piece).record if head.kind in ORDERS else None
            except (BadRecord, TooNew) as error:
                done.unreadable.append(Unreadable(str(error), message))
                unreadable.keep(db, done.unreadable[-1:])
                continue
            if order is None:
                records.append(Message(head, piece, message))
                continue
            done.changes.extend(self._take(db, active, records))  # an order covers all that came before it
            records.clear()
            done.changes.extend(self._obey(db, head, order))
        done.changes.extend(self._take(db, active, records))
        return done._replace(changes=_unless_reset(done.changes))

    def _take(self, db: Database, active: list[Generation], messages: list[Message]) -> list[Changes]:
        changes: list[Changes] = []
        # Sorted, so that two workers lock users in one order.
        for user, group in groupby(sorted(messages, key=lambda m: m.head.user), lambda m: m.head.user):
            archive.lock_user(db, user)
            theirs = list(group)
            bans = erasure.bans(db, user, {each.head.session for each in theirs})
            if until := bans.get(erasure.EVERY_SESSION):
                # These began before their user was forgotten, and their later requests repeat that text.
                late = {each.head.session for each in theirs if each.head.at <= until}
                changes += self._forget(db, user, [name for name in late if bans.get(name, until)])
                bans |= dict.fromkeys(late)
            filed = archive.file(db, user, [each for each in theirs if _is_admitted(each.head, bans)])
            for generation in filter(_is_ours, active):
                with _folding(db, self.cache, generation.id, user) as folding:
                    folded = (
                        each
                        for record in filed
                        if record.position <= folding.cursor + 1 and _is_readable(record)
                        for each in folding.fold(record)
                    )
                    # A promotion must never show fewer rows, so only the live generation's travel.
                    changes += self._store(db, folded, not generation.live)
        return changes

    def _obey(self, db: Database, head: codec.Head, order: Record) -> list[Changes]:
        user = head.user
        archive.lock_user(db, user)
        if not isinstance(order, Forget):
            return self._remake(db, user, refold=[head.session])
        if not order.whole_user:
            return self._forget(db, user, [head.session])
        if erasure.is_banned(db, user, erasure.EVERY_SESSION, head.at):  # a repeat must spare newer sessions
            return []
        erasure.ban(db, user, erasure.EVERY_SESSION, head.at)
        erasure.erase_unreadable(db, user)
        sessions = erasure.sessions_of(db, user)
        if order.ahead is not None:
            newer = set(erasure.begun_after(db, user, head.at))
            sessions = [each for each in sessions if each not in newer and each not in order.ahead]
            sessions += order.ahead
        return self._forget(db, user, sessions)

    def catch_up(self, db: Database, generation_id: int, user: str) -> list[Changes] | None:
        """Folds a few more of the user's archived records. None if there is no more to do here."""
        generation = next((each for each in generations.hold(db) if each.id == generation_id), None)
        if not generation or generation.paused or not _is_ours(generation):
            return None
        last, changes = archive.lock_user(db, user), []
        with _folding(db, self.cache, generation.id, user) as folding:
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
        generations.hold(db)
        erasure.expire_unreadable(db, before)
        if not (oldest := erasure.idle_sessions(db, before, 1)):
            return None
        archive.lock_user(db, user := oldest[0][0])
        sessions = [session for _, session in erasure.idle_sessions(db, before, EXPIRY_BATCH, user)]
        for session in sessions:
            erasure.ban(db, user, session, before)
        return self._remake(db, user, erase=sessions)

    def _forget(self, db: Database, user: str, sessions: list[str]) -> list[Changes]:
        for session in sessions:
            erasure.ban(db, user, session, None)
        return self._remake(db, user, erase=sessions) if sessions else []

    def _remake(
        self, db: Database, user: str, erase: Sequence[str] = (), refold: Sequence[str] = ()
    ) -> list[Changes]:
        """Forks are folded anew too: their rows point into their origin's."""
        heirs, changes = folds.heirs(db, user, [*erase, *refold]), []
        for session in erase:
            erasure.erase(db, user, session)
        for generation in generations.holding(db, user):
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
def _folding(db: Database, cache: Cache, generation: int, user: str) -> Iterator[Folding]:
    folding = Folding(db, cache, generation, user, generations.cursor(db, generation, user))
    yield folding
    folding.anchors.flush()
    generations.move_cursor(db, generation, user, folding.cursor)


def _unless_reset(batch: list[Changes]) -> list[Changes]:
    """Leaves out what a later change voids, so that erased text is not published again."""
    last_reset = {(c.generation, c.user_id, c.session_id): i for i, c in enumerate(batch) if c.reset}
    return [c for i, c in enumerate(batch) if i >= last_reset.get((c.generation, c.user_id, c.session_id), 0)]


def _is_admitted(head: codec.Head, bans: dict[str, datetime | None]) -> bool:
    return head.session not in bans or ((until := bans[head.session]) is not None and head.at > until)


def _is_ours(generation: Generation) -> bool:
    return generation.live or generation.parser_version <= overview.PARSER_VERSION


def _is_readable(record: Filed) -> bool:
    """A later format stays in the archive, and its user's cursor waits there for a newer worker."""
    return record.head.version <= codec.VERSION
