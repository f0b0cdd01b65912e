"""Turns what the relay saw into the messages of one stream of raw records."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from ..topics import codec
from ..topics.records import Captured, Exchange, Provenance
from . import usage_only
from .chains import Chains
from .headers import kept_headers, kept_url
from .observed import Observed
from .plain import Plain
from .redact import Redactor
from .sessions import thread_hint

# Chat Completions opens with a delta that holds only the role.
STREAMED_OUTPUT = re.compile(rb'"delta" ?: ?+(?!\{"role": ?"assistant"(?:, ?"\w+": ?(?:""|null))*\})')


class Capture:
    def __init__(self, user: str, stream: str, redactor: Redactor) -> None:
        self._user, self._stream, self._redactor = user, stream, redactor
        self._seq = 0
        self.chains = Chains(redactor)
        self._clean_header = lru_cache(256)(self.clean)  # most of them repeat

    def clean(self, text: str) -> str:
        """Redacted, and free of the surrogates that stand for undecodable bytes in paths and headers."""
        return self._redactor.text(text.encode(errors="replace").decode())

    def launch(self, record: Captured) -> list[bytes]:
        return self._messages(record.provenance.launch_id, record)

    def plain(self, plain: Plain, provenance: Provenance, reduced: bool = False) -> list[bytes]:
        """With `reduced`, the record is usage-only."""
        seen, asked, request, response = plain.seen, plain.asked, plain.request, plain.response
        if reduced:
            asked = usage_only.headers(asked)
            request, response = usage_only.request(plain), usage_only.response(plain)
        record = Exchange(
            provenance=provenance,
            method=seen.method,
            url=self._clean_header(kept_url(seen.url)),
            request_headers=kept_headers(asked, self._clean_header),
            status=seen.status,
            response_headers=kept_headers(plain.answered, self._clean_header),
            started_at=_moment(seen.started),
            first_token_at=_first_token(seen),
            ended_at=_moment(seen.ended),
            ending=seen.ending,
            socket=seen.socket,
            omitted="usage_only" if reduced else plain.omitted,
        )
        patch = b""
        if request:
            record.request, patch = self.chains.encode(
                plain.session, thread_hint(asked), self._seq, request, seen.started
            )
        return self._messages(plain.session, record, self._redactor.stream(response), patch)

    def _messages(
        self, session: str, record: Captured, response: bytes = b"", patch: bytes = b""
    ) -> list[bytes]:
        head = codec.Head(
            user=self._user,
            stream=self._stream,
            seq=self._seq,
            session=session,
            kind=record.kind,
            at=record.started_at,
        )
        self._seq += 1
        return list(codec.encode(head, record, response, patch))


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)


def _first_token(seen: Observed) -> datetime | None:
    """When streamed output began. For a whole or compressed response, its first byte stands in."""
    if not seen.response:
        return None
    streamed = (at for at, piece in seen.response if STREAMED_OUTPUT.search(piece))
    return _moment(next(streamed, seen.response[0][0]))
