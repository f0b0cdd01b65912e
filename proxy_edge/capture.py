"""Turns what the relay saw into the messages of one stream of raw records."""

import re
from datetime import UTC, datetime

from ..topics import codec
from ..topics.records import FRAME_SEPARATOR, Exchange, Provenance, Record
from .chains import Chains
from .encodings import decoded
from .headers import by_name, kept_headers, kept_url
from .observed import MAX_BODY_BYTES, Observed
from .redact import Redactor
from .sessions import session_of, thread_hint

STREAMED_OUTPUT = re.compile(rb'"delta" ?:')


class Capture:
    def __init__(self, user: str, stream: str, redactor: Redactor) -> None:
        self._user, self._stream, self._redactor = user, stream, redactor
        self._seq = 0
        self.chains = Chains(redactor)

    def clean(self, text: str) -> str:
        """Redacted, and free of the surrogates that stand for undecodable bytes in paths and headers."""
        return self._redactor.text(text.encode(errors="replace").decode())

    def launch(self, record: Record) -> list[bytes]:
        return self._messages(record.provenance.launch_id, record)

    def exchange(self, seen: Observed, provenance: Provenance) -> list[bytes]:
        asked, answered = by_name(seen.request_headers), by_name(seen.response_headers)
        separator = FRAME_SEPARATOR if seen.socket else b""
        bodies = (
            decoded(b"".join(seen.request), asked.get("content-encoding", "")),
            decoded(
                separator.join(piece for _, piece in seen.response), answered.get("content-encoding", "")
            ),
        )
        # What cannot be decoded cannot be redacted, so it is left out.
        request, response = (body if body and len(body) <= MAX_BODY_BYTES else b"" for body in bodies)
        record = Exchange(
            provenance=provenance,
            method=seen.method,
            url=self.clean(kept_url(seen.url)),
            request_headers=kept_headers(asked, self.clean),
            status=seen.status,
            response_headers=kept_headers(answered, self.clean),
            started_at=_moment(seen.started),
            first_token_at=_first_token(seen),
            ended_at=_moment(seen.ended),
            ending=seen.ending,
            socket=seen.socket,
            omitted=seen.omitted,
        )
        if None in bodies:
            record.omitted = "undecodable"
        if any(body and len(body) > MAX_BODY_BYTES for body in bodies):
            record.omitted = "too_large"
        session, patch = session_of(asked, request) or provenance.launch_id, b""
        if request:
            record.request, patch = self.chains.encode(
                session, thread_hint(asked), self._seq, request, seen.started
            )
        return self._messages(session, record, self._redactor.stream(response), patch)

    def _messages(
        self, session: str, record: Record, response: bytes = b"", patch: bytes = b""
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
