"""Restores one session's request bodies from their deltas, holding the same bases as each writer did."""

from dataclasses import dataclass
from typing import Any

from . import delta
from .codec import Head
from .errors import BadRecord

STREAMS = 16  # writers of one session at one time


@dataclass(slots=True)
class Held:
    seq: int | None
    body: bytes
    parsed: Any = None  # for the reader's own use


class Bases:
    def __init__(self) -> None:
        self._streams: dict[str, dict[int, Held]] = {}

    @property
    def size(self) -> int:
        return sum(len(held.body) for slots in self._streams.values() for held in slots.values())

    def restore(self, head: Head, change: delta.Delta, patch: bytes) -> tuple[Held, Held]:
        """The body, and its base."""
        slots = self._streams[head.stream] = self._streams.pop(head.stream, {})
        if len(self._streams) > STREAMS:
            del self._streams[next(iter(self._streams))]
        base = next((held for held in slots.values() if held.seq == change.base), Held(None, b""))
        if base.seq != change.base:
            raise BadRecord(f"it is stored against record {head.stream}:{change.base}, which is missing")
        slots[change.slot] = Held(head.seq, delta.decode(change, patch, base.body))
        return slots[change.slot], base
