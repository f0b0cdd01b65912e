"""Parses a request body, and in its history only the messages that its base did not hold."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import xxhash

from ...topics.jsontext import loads, mend, objects
from .model import Block, Drift, Family

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])


class Message(NamedTuple):
    blocks: list[Block]
    role: str | None
    cache_point: bool  # the client asked for the history up to here to be cached
    mark: int  # a hash of the history's bytes up to here


@dataclass(slots=True)
class Request:
    family: Family
    fields: dict[str, msgspec.Raw] = field(default_factory=dict)  # all but the history, still unparsed
    history: list[Message] = field(default_factory=list)
    reused: int = 0  # how many messages came from the base
    start: int = 0  # where the first message begins in the body
    ends: list[int] = field(default_factory=list)
    rest: int = 0  # bytes after the last message

    def get(self, name: str) -> Any:
        return loads(self.fields[name]) if name in self.fields else None


class Found(NamedTuple):
    """The elements of a history, and where in `text` the search for the first new one begins."""

    text: bytes
    elements: list[bytes]
    start: int


def read_request(
    family: Family, body: bytes, base: Request | None, shared: tuple[int, int], drift: Drift
) -> Request:
    """`shared` has the numbers of bytes, at the start and at the end, that the base's body also has."""
    request, found = Request(family), None
    if base and base.family is family and (kept := bisect_right(base.ends, shared[0])):
        request = Request(family, base.fields, base.history[:kept], kept, base.start, base.ends[:kept])
        # Only a parse with the zero proves that the base's offsets are those of its history.
        if base.reused and shared[1] >= base.rest:
            found = _only_messages(body[request.ends[-1] : len(body) - base.rest])
    text, elements, end = found or _whole(request, body, drift)
    if request.reused and elements[:1] != [b"0"]:
        return read_request(family, body, None, (0, 0), drift)
    shift = request.ends[-1] - end if request.reused else 0
    for element in elements[bool(request.reused) :]:
        end = text.index(element[:1], end) + len(element)
        request.ends.append(end + shift)
        _append(request, element, drift)
    request.rest = len(body) - end - shift
    for name in request.fields.keys() - family.FIELDS:
        drift(f"field {name}")
    return request


def _only_messages(new: bytes) -> Found | None:
    """If nothing else has changed, the system prompt and the tools need no new parse."""
    text = b"[0%b]" % new
    try:
        return None if b"\\u0000" in new else Found(text, list(map(bytes, _ELEMENTS.decode(text))), 2)
    except ValueError:
        return None


def _whole(request: Request, body: bytes, drift: Drift) -> Found:
    """Also fills in the request's other fields."""
    # A zero stands in for the known messages, so that no parser passes over them again.
    text = b"0".join((body[: request.start], body[request.ends[-1] :])) if request.reused else body
    if b"\\u0000" in text:  # also in the name of a field, which drift would store
        text = mend(text)
    try:
        request.fields = _FIELDS.decode(text)
    except ValueError:
        request.fields = _FIELDS.decode(text := mend(text))
    array = bytes(request.fields.pop(request.family.HISTORY, b"[]"))
    elements = list(map(bytes, _ELEMENTS.decode(array))) if array[:1] == b"[" else []
    if array[:1] == b'"' and not request.reused:
        _append(request, b'{"role":"user","content":%b}' % array, drift)
    if not request.reused and elements:
        request.start = text.index(elements[0][:1], text.index(array) + 1)
    return Found(text, elements, request.start + bool(request.reused))


def _append(request: Request, element: bytes, drift: Drift) -> None:
    message = next(iter(objects([loads(element)])), {})
    mark = xxhash.xxh3_64_intdigest(element, request.history[-1].mark if request.history else 0)
    cache_point = any("cache_control" in part for part in objects(message.get("content")))
    blocks = request.family.read_message(message, drift)
    request.history.append(Message(blocks, message.get("role"), cache_point, mark))
