"""Reads the files that clients write. Each reader tells its threads' scribes what happened, line by line."""

from ...topics.codec import Head
from ...topics.jsontext import as_object, loads
from ...topics.records import Transcript
from ..conversation import Find
from ..desk import Desk
from .claude import ClaudeCode
from .codex import Codex
from .scribe import Page

READERS = {"claude-code": ClaudeCode, "codex": Codex}


class Transcripts:
    """All of one session's. A line may be delivered again, in any record, and then changes nothing."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._readers: dict[str, ClaudeCode | Codex] = {}

    @property
    def line_count(self) -> int:
        return sum(len(reader.seen) for reader in self._readers.values())

    def read(self, head: Head, record: Transcript, body: bytes, find: Find) -> None:
        if record.client not in self._readers:
            self._readers[record.client] = READERS[record.client](self._desk)
        lines = [as_object(loads(line)) for line in body.split(b"\n") if line]
        self._readers[record.client].read(Page(head.record_id, record, find), lines)
