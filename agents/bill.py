"""Keeps one row for each call of a session, whether the wire, a transcript or both have seen it."""

from collections import defaultdict
from collections.abc import Callable

from ..topics.rows import AnyRow, Call, Source, Tombstone
from .facets import outranks
from .ids import unique

Counts = tuple[int, ...]


class Bill:
    """Calls meet by their response id. Old rollouts have none, and theirs meet by their token counts."""

    def __init__(self, emit: Callable[[AnyRow], None], refuse: Callable[[], None]) -> None:
        self._emit, self._refuse = emit, refuse
        self._writers: dict[str, Source] = {}
        self._unmatched: dict[Counts, list[str]] = defaultdict(list)  # of the wire
        self._unnamed: dict[Counts, list[str]] = defaultdict(list)  # of transcripts
        self._twins: dict[str, str] = {}  # the wire's call for each of those

    def from_wire(self, call: Call) -> None:
        if call.id not in self._writers and call.usage:
            if provisional := self._unnamed.get(_counts(call)):
                self._twins[replaced := provisional.pop(0)] = call.id
                self._emit(Tombstone(user_id=call.user_id, id=replaced, of="calls"))
            else:
                self._unmatched[_counts(call)].append(call.id)
        self._writers[call.id] = "wire"
        self._emit(call)

    def from_transcript(self, call: Call) -> None:
        """It may be an update of an earlier one."""
        if not unique(call.response_id) and call.id not in self._writers:
            if seen := self._unmatched.get(_counts(call)):
                self._twins[call.id] = seen.pop(0)
            else:
                self._unnamed[_counts(call)].append(call.id)
        self._writers.setdefault(call.id, "transcript")
        if outranks("usage", self._writers[self.row_of(call)], "transcript"):
            self._refuse()
        else:
            self._emit(call)

    def row_of(self, call: Call) -> str:
        return self._twins.get(call.id, call.id)


def _counts(call: Call) -> Counts:
    return call.input_tokens + call.cache_write_5m_tokens, call.cache_read_tokens, call.output_tokens
