"""Splits a response body into JSON events: an SSE stream, the frames of a socket, or one document."""

import codecs
from collections.abc import Iterator

from ...topics.jsontext import loads
from ...topics.records import FRAME_SEPARATOR
from .model import Drift, Json


def events(body: bytes, drift: Drift) -> Iterator[Json]:
    body = body.removeprefix(codecs.BOM_UTF8)
    texts = body.split(FRAME_SEPARATOR) if body.lstrip()[:1] == b"{" else list(_data_fields(body))
    for index, text in enumerate(texts, 1):
        try:
            if isinstance(event := loads(text), dict):
                yield event
        except ValueError:
            # A stream that broke ends in half an event, and Chat Completions ends in [DONE].
            if index < len(texts):
                drift("event that is not JSON")


def _data_fields(stream: bytes) -> Iterator[bytes]:
    data: list[bytes] = []
    for line in stream.splitlines():  # on bytes, this knows exactly the three line endings of SSE
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif data and not line:
            yield b"\n".join(data)
            data = []
    if data:
        yield b"\n".join(data)
