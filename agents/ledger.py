"""Gives each event of a thread one item, whether the wire, a transcript or both have seen it.

Each source reads the thread for itself. An event that the other has entered takes over its id and
position, and the better source writes the row. Two events are the same if their content is, and
nothing tells them apart: not their own ids, their responses, or a compaction between them. Each is
matched once, so a prompt that was typed twice stays two.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from ..topics.rows import Source
from .conversation import Event
from .facets import outranks
from .ids import row_id, unique
from .tree import LANDMARKS, MAX_TWINS, OUTPUT

STEP = 1_000_000  # between positions, so that what only the later source saw fits in between
NEAR = 2  # landmarks. The sources can differ by this much in where they put a summary or a note


@dataclass(slots=True)
class Entry:
    id: str
    position: int
    parent_id: str | None
    writer: str  # of the row
    kind: str
    number: int  # of landmarks that its first source had entered before it
    own_id: str | None
    response: str | None
    turn: str | None
    matched: bool = False


@dataclass
class Side:
    """What one source has entered."""

    entries: dict[str, Entry] = field(default_factory=dict)  # by the id that it gave them
    unmatched: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))  # by key
    cursor: int = 0  # the highest position of any of them
    reach: int = 0  # the same, of the landmarks that it entered first
    landmarks: int = 0
    met: int | None = None  # the other's number for the last landmark that both have


class Evidence(NamedTuple):
    """Where an event was seen."""

    source: Source
    record_id: str
    at: datetime
    turn: str | None = None  # the client's id of it
    call_id: str | None = None  # the row of the call that wrote it
    response_id: str | None = None
    broken: bool = False  # that response did not end well, so the client may have dropped it
    overtaken: bool = False  # a summary may follow at once, which the wire shows before it


class Placed(NamedTuple):
    id: str
    position: int
    parent_id: str | None
    is_new: bool
    wins: bool


class Ledger:
    def __init__(self) -> None:
        self._wire, self._transcript = Side(), Side()
        self._entries: dict[str, Entry] = {}
        self._summaries: list[int] = []
        self._awaited: list[int] = []  # positions of what the wire has, and a transcript is sure to have too
        self._own_from: int | None = None  # the position of the first output that the wire saw written
        self._is_fork = False
        self._inserted: set[int] = set()

    def has(self, source: Source) -> bool:
        return bool(self._sides(source)[0].entries)

    def begins_as_copy(self) -> None:
        """Its transcript passes over what it inherited, some of which the wire may have entered here."""
        self._is_fork = True
        self._awaited = [each for each in self._awaited if self._own_from and each >= self._own_from]

    def shared_id(self, source: Source, own: str | None) -> str | None:
        entry = self._sides(source)[0].entries.get(own or "")
        return entry.id if entry else own

    def enter(self, event: Event, evidence: Evidence) -> Placed:
        source = evidence.source
        mine = self._sides(source)[0]
        writer = "replay" if event.recovered else source
        parent_id = self.shared_id(source, event.parent_id)
        after = parent.position if (parent := self._entries.get(parent_id or "")) else 0
        entry = mine.entries.get(event.id) or self._match(event, evidence)
        if is_new := entry is None:
            entry = self._add(event, evidence, after)
            entry.parent_id, entry.writer = parent_id, writer
        if wins := not outranks("conversation", entry.writer, writer):
            entry.writer = writer
            # The sources can order a response's calls and their results differently.
            entry.parent_id = parent_id if after < entry.position else entry.parent_id
        mine.entries[event.id], mine.cursor = entry, max(mine.cursor, entry.position)
        mine.landmarks += event.block.kind in LANDMARKS
        return Placed(entry.id, entry.position, entry.parent_id, is_new, wins)

    def writes(self, source: Source, item_id: str) -> bool:
        return self._entries[item_id].writer == source

    def withdraw(self, item_id: str) -> bool:
        """Takes back an item that only one source has. Says whether it did."""
        entry = self._entries[item_id]
        was_alone, entry.matched = not entry.matched, True
        return was_alone

    def _sides(self, source: Source) -> tuple[Side, Side]:
        return (self._wire, self._transcript) if source == "wire" else (self._transcript, self._wire)

    def _match(self, event: Event, evidence: Evidence) -> Entry | None:
        (mine, other), response = self._sides(evidence.source), evidence.response_id
        if not other.entries:
            return None
        block, own_id, turn = event.block, _own_id(event), _turn(event, evidence)
        for key in _keys(event, response):
            equal = other.unmatched.get(key, [])
            equal[:MAX_TWINS] = [entry for entry in equal[:MAX_TWINS] if not entry.matched]
            possible = [
                entry
                for entry in equal[:MAX_TWINS] + equal[MAX_TWINS:][-MAX_TWINS:]
                if not (entry.matched or _differ(entry.own_id, own_id) or _differ(entry.response, response))
                and not (block.kind in OUTPUT and _differ(entry.turn, turn))
                and (key == block.key or "partial" in (block.kind, entry.kind))
            ]
            certain = chain(
                (it for it in possible if (own_id and it.own_id) or (response and it.response)),
                (it for it in possible if block.kind in LANDMARKS and turn and it.turn == turn),
                (it for it in possible if it.id == event.id),
            )
            # Nearest first, and what lies ahead before what was passed.
            likely = sorted(
                possible, key=lambda it: (it.position < mine.cursor, abs(it.position - mine.cursor))
            )
            if entry := next(certain, None) or next(
                (it for it in likely if self._is_in_reach(it, evidence)), None
            ):
                entry.matched = True
                if self._awaited[(index := bisect_left(self._awaited, entry.position)) : index + 1] == [
                    entry.position
                ]:
                    del self._awaited[index]
                if block.kind in LANDMARKS:
                    mine.met, other.met = entry.number + 1, max(other.met or 0, mine.landmarks + 1)
                return entry
        return None

    def _is_in_reach(self, entry: Entry, evidence: Evidence) -> bool:
        """For equal content that has no id. The wire can skip any part of a thread, and a transcript none."""
        mine = self._sides(evidence.source)[0]
        if evidence.source == "transcript" and entry.position > mine.cursor:
            first = bisect_right(self._awaited, mine.cursor)
            skipped = self._awaited[first : min(first + 2, bisect_left(self._awaited, entry.position))]
            return not skipped or (evidence.overtaken and len(skipped) == 1 and skipped[0] in self._summaries)
        if entry.kind not in LANDMARKS:
            return abs(entry.number - (mine.met or 0)) <= NEAR
        window, own = (bisect_right(self._summaries, at) for at in (entry.position, mine.cursor))
        return window == own or (mine.met is not None and abs(entry.number - mine.met) <= NEAR)

    def _add(self, event: Event, evidence: Evidence, after: int) -> Entry:
        source, response, turn = evidence.source, evidence.response_id, _turn(event, evidence)
        (mine, other), kind = self._sides(source), event.block.kind
        position = max(mine.cursor, after) + 1
        # What happened off the wire is in a transcript. If that lacks it, it has not been read so far yet.
        off_wire = source == "wire" and (kind == "summary" or (kind in LANDMARKS and event.recovered))
        if other.reach < position or off_wire:
            position = (max(mine.cursor, other.cursor) // STEP + 1) * STEP
        else:
            while position in self._inserted or not position % STEP:
                position += 1
            self._inserted.add(position)
        item_id = row_id(event.id, source) if event.id in self._entries else event.id
        entry = Entry(item_id, position, None, source, kind, mine.landmarks, _own_id(event), response, turn)
        self._entries[item_id] = entry
        for key in _keys(event, response):
            mine.unmatched[key].append(entry)
        if kind in LANDMARKS:
            mine.reach = position
        if kind == "summary":
            insort(self._summaries, position)
        if source == "wire" and kind in ("assistant", "tool_call", "summary") and not evidence.broken:
            self._own_from = self._own_from or (position if evidence.call_id else None)
            if self._own_from or not self._is_fork:
                insort(self._awaited, position)
        return entry


def _keys(event: Event, response: str | None) -> list[str]:
    """A client and the edge can stop reading an answer at different points."""
    is_text = response and event.block.kind in ("assistant", "partial")
    return [event.block.key, response] if is_text and response else [event.block.key]


def _own_id(event: Event) -> str | None:
    block = event.block
    return block.key if block.kind in ("summary", "reasoning") else block.id or unique(block.call_id)


def _turn(event: Event, evidence: Evidence) -> str | None:
    return None if event.recovered else evidence.turn


def _differ(one: str | None, other: str | None) -> bool:
    return bool(one and other and one != other)
