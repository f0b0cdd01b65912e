"""Chooses the earlier body that each request is stored against."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..topics import delta
from .redact import Redacted, Redactor

RESTART_S = 3600  # bounds what one missing record can take with it
MEMORY_BYTES = 128 * 2**20
OVERHEAD_BYTES = 160  # Python's, for each small object


class Base(NamedTuple):
    seq: int
    thread: str | None
    body: Redacted

    @property
    def size(self) -> int:
        original, clean, spans = self.body.original, self.body.clean, self.body.spans
        return len(original) + len(clean) * (clean is not original) + OVERHEAD_BYTES * (4 + len(spans))


@dataclass
class Chain:
    """One session's recent bodies by slot, least recently written first."""

    started: float
    slots: dict[int, Base] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(base.size for base in self.slots.values())

    def closest(self, body: bytes) -> tuple[int, int | None]:
        """The most bytes that the body shares with one slot, and that slot."""
        shared = (
            (sum(delta.overlap(base.body.original, body)), slot)
            for slot, base in reversed(self.slots.items())
        )
        return max(shared, key=lambda pair: pair[0], default=(0, None))

    def spare_slot(self) -> int:
        return len(self.slots) if len(self.slots) < delta.SLOTS else next(iter(self.slots))


class Chains:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._chains: OrderedDict[str, Chain] = OrderedDict()
        self._size = 0

    def encode(
        self, session: str, thread: str | None, seq: int, body: bytes, now: float
    ) -> tuple[delta.Delta, bytes]:
        chain = self._take(session)
        if chain is None or now - chain.started > RESTART_S:
            chain = Chain(now)
        shared, slot = chain.closest(body)
        base = None if slot is None else chain.slots[slot]
        redacted = self._redactor.body(body, base and base.body)
        # A body replaces its base only when it continues it, so threads never displace each other.
        if slot is None or base is None or base.thread != thread or shared * 2 < len(base.body.original):
            slot = chain.spare_slot()
        encoded = delta.encode(redacted.clean, base.body.clean if base else b"", base and base.seq, slot)
        chain.slots.pop(slot, None)
        chain.slots[slot] = Base(seq, thread, redacted)
        self._keep(session, chain)
        return encoded

    def restart(self) -> None:
        """After a record was dropped: no later one may depend on it."""
        self._chains.clear()
        self._size = 0

    def _take(self, session: str) -> Chain | None:
        if chain := self._chains.pop(session, None):
            self._size -= chain.size
        return chain

    def _keep(self, session: str, chain: Chain) -> None:
        if chain.size > MEMORY_BYTES:
            return
        self._chains[session] = chain
        self._size += chain.size
        while self._size > MEMORY_BYTES:
            self._take(next(iter(self._chains)))
