"""Folds filed records into one generation. Session state is only a cache of the archive."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile

from ..sinks import archive, folds
from ..sinks.anchors import Anchors
from ..sinks.archive import Filed
from ..sinks.database import Database
from ..sinks.folds import Key
from ..topics.rows import Anchor, Changes
from ..topics.settings import DEFAULTS
from . import overview
from .session import Outcome, SessionFold

CACHE_BYTES = DEFAULTS["cache_mb"] * 2**20
# The heap that bodies leave is not reused for small objects, so their share counts twice in a process's size.
UNPACKED_SHARE = 0.4
TAKING_TURNS = 4  # this few sessions may take twice that share


@dataclass
class State:
    fold: SessionFold
    stamp: int
    ordinal: int = 0  # of the last record in it
    size: int = 0
    silent: int = 0  # the last ordinal that was folded only to restore the state


class Cache:
    """The states that were used last. It keeps one even if that one alone is over the limit."""

    def __init__(self, limit: int = CACHE_BYTES) -> None:
        self._states: OrderedDict[Key, State] = OrderedDict()
        self._unpacked: OrderedDict[Key, State] = OrderedDict()
        self.size, self._unpacked_size, self._limit = 0, 0, limit

    def take(self, key: Key, stamp: int, ordinal: int) -> State:
        """A state that is before the record at `ordinal`, or that has delivered its rows."""
        state = self._remove(key)
        usable = state and state.stamp == stamp and state.silent < ordinal
        return state if state and usable else State(SessionFold(key.user, key.session), stamp)

    def put(self, key: Key, state: State) -> None:
        state.size = state.fold.size
        self._states[key] = self._unpacked[key] = state
        self.size += state.size
        self._unpacked_size += state.size
        while self._unpacked and self._is_crowded():  # unpacking costs far less than a refold
            oldest = self._unpacked.popitem(last=False)[1]
            self._unpacked_size -= oldest.size
            oldest.fold.pack()
            self.size += oldest.fold.size - oldest.size
            oldest.size = oldest.fold.size
        while self.size > self._limit and len(self._states) > 1:
            # Any of the older half: with always the oldest, sessions that take turns would all miss.
            self._remove(next(islice(self._states, random.randrange(len(self._states) // 2), None)))

    def _is_crowded(self) -> bool:
        share = UNPACKED_SHARE * (2 if len(self._unpacked) <= TAKING_TURNS else 1)
        return self._unpacked_size > share * self._limit

    def _remove(self, key: Key) -> State | None:
        if state := self._states.pop(key, None):
            self.size -= state.size
            self._unpacked_size -= state.size if self._unpacked.pop(key, None) else 0
        return state


class Folding:
    """One user and one generation, for one transaction in which that user is locked."""

    def __init__(self, db: Database, cache: Cache, generation: int, user: str, cursor: int) -> None:
        self._db, self._cache, self._generation, self._user = db, cache, generation, user
        self.cursor = cursor
        self.anchors = Anchors(db, generation, user)
        self._stamps: dict[str, int] = {}

    def fold(self, filed: Filed) -> Iterator[Changes]:
        """The record's rows. Before them, all the session's rows anew if another parser made them."""
        session = filed.head.session
        key = Key(self._generation, self._user, session)
        if session not in self._stamps:
            known = folds.current(self._db, key) or folds.begin(self._db, key, overview.PARSER_VERSION)
            self._stamps[session] = known.stamp
            if known.parser_version != overview.PARSER_VERSION:
                yield from self.refold([session, *folds.heirs(self._db, self._user, [session])])
        self.cursor = max(self.cursor, filed.position)
        state = self._cache.take(key, self._stamps[session], filed.ordinal)
        if state.ordinal < filed.ordinal - 1:  # their rows were delivered by whoever folded them first
            missed = archive.session_records(self._db, self._user, session, state.ordinal)
            for earlier in takewhile(lambda each: each.ordinal < filed.ordinal, missed):
                self._step(state, earlier)
                state.silent = earlier.ordinal
        if state.ordinal < filed.ordinal:  # or it repeats a record that this process has delivered
            yield self._changes(state, filed)
        self._cache.put(key, state)

    def refold(self, sessions: Iterable[str]) -> Iterator[Changes]:
        """Replaces these sessions' rows. They are marked as stored: the caller writes them at once."""
        for session in sessions:
            key = Key(self._generation, self._user, session)
            if not folds.current(self._db, key):
                continue
            yield self.drop(session)
            self._stamps[session] = stamp = folds.begin(self._db, key, overview.PARSER_VERSION).stamp
            state, records = (
                self._cache.take(key, stamp, 1),
                archive.session_records(self._db, self._user, session),
            )
            for filed in takewhile(lambda each: each.position <= self.cursor, records):
                yield self._changes(state, filed).model_copy(update={"stored": True})
            self._cache.put(key, state)

    def drop(self, session: str) -> Changes:
        self.anchors.flush()
        folds.drop(self._db, Key(self._generation, self._user, session))
        self._stamps.pop(session, None)
        return Changes(
            generation=self._generation,
            user_id=self._user,
            session_id=session,
            stamp=self._db.serial(),  # so that a reader can tell which rows it voids, in any order
            reset=True,
            stored=True,
        )

    def _changes(self, state: State, filed: Filed) -> Changes:
        outcome = self._step(state, filed)
        self.anchors.add(filed.position, outcome.anchors)
        preambles = [row_id for table, row_id in outcome.rows if table == "preambles"]
        folds.note_preambles(self._db, Key(self._generation, self._user, filed.head.session), preambles)
        return Changes.model_construct(
            generation=self._generation,
            user_id=self._user,
            session_id=filed.head.session,
            stamp=state.stamp,
            revision=filed.position,
            rows=list(outcome.rows.values()),
        )

    def _step(self, state: State, filed: Filed) -> Outcome:
        state.ordinal = filed.ordinal
        return state.fold.fold(filed.head, filed.payload, partial(self._find, filed))

    def _find(self, filed: Filed, keys: list[str]) -> dict[str, Anchor]:
        found = self.anchors.find(filed.position, keys)
        folds.note_heir(
            self._db, self._user, {each.session_id for each in found.values()}, filed.head.session
        )
        return found
