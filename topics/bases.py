"""Restores one session's request bodies from their deltas, holding the same bases as each writer did."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import zstandard

from . import delta
from .codec import Head
from .errors import BadRecord

STREAMS = 16  # writers of one session at one time


@dataclass(slots=True)
class Held:
    seq: int | None
    body: bytes
    parsed: Any = None  # for the reader's own use
    packed: bool = False


class Bases:
    def __init__(self) -> None:
        self._streams: dict[str, dict[int, Held]] = {}

    @property
    def size(self) -> int:
        """A parsed body takes about twice its own size more."""
        return sum(len(held.body) * (3 if held.parsed else 1) for held in self._all())

    def pack(self) -> None:
        """Compresses each body until it is a base again, and drops what it was parsed into."""
        for held in self._all():
            if not held.packed:
                # Copied, because zstandard's result keeps a buffer as large as its input.
                small = bytes(memoryview(zstandard.compress(held.body, 1)))
                held.body, held.parsed, held.packed = small, None, True

    def _all(self) -> Iterator[Held]:
        return (held for slots in self._streams.values() for held in slots.values())

    def restore(self, head: Head, change: delta.Delta, patch: bytes) -> tuple[Held, Held]:
        """The body, and its base."""
        slots = self._streams[head.stream] = self._streams.pop(head.stream, {})
        if len(self._streams) > STREAMS:
            del self._streams[next(iter(self._streams))]
        base = next((held for held in slots.values() if held.seq == change.base), Held(None, b""))
        if base.seq != change.base:
            raise BadRecord(f"it is stored against record {head.stream}:{change.base}, which is missing")
        if base.packed:
            base.body, base.packed = delta.unpack(base.body), False
        slots[change.slot] = Held(head.seq, delta.decode(change, patch, base.body))
        return slots[change.slot], base
