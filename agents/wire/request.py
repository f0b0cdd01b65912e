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

    def get(self, name: str) -> Any:
        return loads(self.fields[name]) if name in self.fields else None


def read_request(family: Family, body: bytes, base: Request | None, shared: int, drift: Drift) -> Request:
    """`shared` is the number of bytes at the start that the body has in common with the base's."""
    request = Request(family)
    if base and base.family is family and (kept := bisect_right(base.ends, shared)):
        request = Request(family, {}, base.history[:kept], kept, base.start, base.ends[:kept])
    # A zero stands in for the known messages, so that no parser passes over them again.
    text = b"0".join((body[: request.start], body[request.ends[-1] :])) if request.reused else body
    shift = len(body) - len(text)
    if b"\\u0000" in text:  # also in the name of a field, which drift would store
        text = mend(text)
    try:
        request.fields = _FIELDS.decode(text)
    except ValueError:
        request.fields = _FIELDS.decode(text := mend(text))
    array = bytes(request.fields.pop(family.HISTORY, b"[]"))
    elements = [bytes(element) for element in _ELEMENTS.decode(array)] if array[:1] == b"[" else []
    if request.reused and elements[:1] != [b"0"]:
        return read_request(family, body, None, 0, drift)
    if array[:1] == b'"':
        _append(request, b'{"role":"user","content":%b}' % array, drift)
    if not request.reused and elements:
        request.start = text.index(elements[0][:1], text.index(array) + 1)
    end = request.start + bool(request.reused)
    for element in elements[bool(request.reused) :]:
        end = text.index(element[:1], end) + len(element)
        request.ends.append(end + shift)
        _append(request, element, drift)
    for name in request.fields.keys() - family.FIELDS:
        drift(f"field {name}")
    return request


def _append(request: Request, element: bytes, drift: Drift) -> None:
    message = next(iter(objects([loads(element)])), {})
    mark = xxhash.xxh3_64_intdigest(element, request.history[-1].mark if request.history else 0)
    cache_point = any("cache_control" in part for part in objects(message.get("content")))
    blocks = request.family.read_message(message, drift)
    request.history.append(Message(blocks, message.get("role"), cache_point, mark))
