"""Splits a response body into JSON events: an SSE stream, the frames of a socket, or one document."""

import codecs
import contextlib
import re
from collections.abc import Iterator

import msgspec

from ...topics.jsontext import loads
from ...topics.records import FRAME_SEPARATOR
from ...topics.sse import data_fields
from .model import Drift, Json

_EVENTS = msgspec.json.Decoder(list[Json])
NO_EVENT = (b"", b"[DONE]")
# A gateway that slices UTF-16 text can end one delta, and begin the next, with half a character.
FIRST_HALF = re.compile(rb'\\u(?<!\\\\u)[dD][89abAB][0-9a-fA-F]{2}(?=")')
SECOND_HALF = re.compile(rb'(?<=")\\u[dD][c-fC-F][0-9a-fA-F]{2}')


def events(body: bytes, drift: Drift) -> Iterator[Json]:
    body = body.removeprefix(codecs.BOM_UTF8)
    texts = body.split(FRAME_SEPARATOR) if body.lstrip()[:1] == b"{" else list(data_fields(body))
    if FIRST_HALF.search(body):
        _rejoin_characters(texts)
    # One call for all, if all are well formed.
    with contextlib.suppress(ValueError):
        whole = b"[%b]" % b",".join(texts)
        if b"\\u0000" not in whole and len(found := _EVENTS.decode(whole)) == len(texts):
            return iter(found)
    return _one_by_one(texts, drift)


def _one_by_one(texts: list[bytes], drift: Drift) -> Iterator[Json]:
    for index, text in enumerate(texts, 1):
        try:
            if isinstance(event := loads(text), dict):
                yield event
        except ValueError:
            if index < len(texts) and text.strip() not in NO_EVENT:  # a broken stream ends in half an event
                drift("event that is not JSON")


def _rejoin_characters(texts: list[bytes]) -> None:
    for index in range(1, len(texts)):
        before, after = texts[index - 1], texts[index]
        if (first := FIRST_HALF.search(before)) and (second := SECOND_HALF.search(after)):
            texts[index - 1] = before[: first.start()] + before[first.end() :]
            texts[index] = after[: second.start()] + first[0] + after[second.start() :]
