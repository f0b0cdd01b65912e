"""An exchange with its encodings undone. It is not yet redacted, and never leaves memory."""

import codecs
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

from ..topics.jsontext import as_object, dig, loads
from ..topics.records import FRAME_SEPARATOR
from ..topics.sse import data_fields
from .encodings import decoded
from .headers import by_name
from .observed import MAX_BODY_BYTES, Observed
from .sessions import session_of

Json = dict[str, Any]

TURN_METADATA = "x-codex-turn-metadata"
MAX_SOCKETS = 10_000


class Plain:
    def __init__(self, seen: Observed, default_session: str) -> None:
        self.seen = seen
        self.asked, self.answered = by_name(seen.request_headers), by_name(seen.response_headers)
        separator = FRAME_SEPARATOR if seen.socket else b""
        response = separator.join(piece for _, piece in seen.response)
        bodies = (
            decoded(b"".join(seen.request), self.asked.get("content-encoding", "")),
            decoded(response, self.answered.get("content-encoding", "")),
        )
        # What cannot be decoded cannot be redacted, so it is left out.
        self.request, self.response = (
            body if body and len(body) <= MAX_BODY_BYTES else b"" for body in bodies
        )
        self.omitted: Literal["too_large", "binary", "undecodable"] | None = seen.omitted
        if None in bodies:
            self.omitted = "undecodable"
        if any(body and len(body) > MAX_BODY_BYTES for body in bodies):
            self.omitted = "too_large"
        self.session = session_of(self.asked, self.request) or default_session

    @cached_property
    def fields(self) -> Json:
        """Of the request. Empty if it is no JSON object."""
        return _object(self.request)

    @cached_property
    def turn(self) -> Json:
        """Codex's turn metadata."""
        return as_object(dig(self.fields, "client_metadata", TURN_METADATA) or self.asked.get(TURN_METADATA))

    @cached_property
    def is_sse(self) -> bool:
        return not self.response.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")

    def events(self) -> Iterator[Json]:
        """Of the response: server-sent events, the frames of a socket, or one document."""
        body = self.response.removeprefix(codecs.BOM_UTF8)
        return filter(None, map(_object, data_fields(body) if self.is_sse else body.split(FRAME_SEPARATOR)))


class Reader:
    """Reads the exchanges of one launch, in order. A socket stays in the session that it last named."""

    def __init__(self, launch_id: str) -> None:
        self._launch_id = launch_id
        self._sessions: dict[str, str] = {}  # by socket, least recently used first

    def read(self, seen: Observed) -> Plain:
        if not seen.socket:
            return Plain(seen, self._launch_id)
        plain = Plain(seen, self._sessions.get(seen.socket, self._launch_id))
        self._sessions.pop(seen.socket, None)
        self._sessions[seen.socket] = plain.session
        if len(self._sessions) > MAX_SOCKETS:
            del self._sessions[next(iter(self._sessions))]
        return plain


def _object(data: bytes) -> Json:
    try:
        return as_object(loads(data.removeprefix(codecs.BOM_UTF8)))
    except (ValueError, RecursionError):
        return {}
