"""Reads the JSON that clients really send, into text that every database can hold."""

import json
import re
from typing import Any

import msgspec

PAYLOAD_BYTES = 64 * 1024
PAYLOAD_DEPTH = 16

_ANY = msgspec.json.Decoder()
# An escaped backslash and a whole pair are matched too, so that the scan never starts inside one.
_ESCAPES = re.compile(rb"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u0000|u[dD][89a-fA-F][0-9a-fA-F]{2}))")


def mend(data: bytes) -> bytes:
    """Puts U+FFFD for each NUL and lone surrogate. The length, and so every offset, stays."""
    return _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)


def loads(data: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[Any] = _ANY) -> Any:
    """Raises ValueError if it is not JSON, and RecursionError if it nests too deeply."""
    text = bytes(data)
    if b"\\u0000" not in text:
        try:
            return decoder.decode(text)
        except ValueError:
            pass
    return decoder.decode(mend(text).decode(errors="replace"))


def dumps(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def as_object(value: Any) -> dict[str, Any]:
    """A JSON object, also one that is wrapped in a string. Anything else is an empty one."""
    if type(value) is dict:
        return value
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = loads(value.encode())
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


def dig(value: Any, *path: str) -> Any:
    """The value at a path of keys, or None."""
    for key in path:
        value = as_object(value).get(key)
    return value


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in a JSON array. Anything else has none."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def pruned(value: Any, depth: int) -> Any:
    """Without what is nested deeper than that."""
    if isinstance(value, dict):
        return {name: pruned(each, depth - 1) for name, each in value.items()} if depth else None
    if isinstance(value, list):
        return [pruned(each, depth - 1) for each in value] if depth else None
    return value


def bounded(payload: dict[str, Any], limit: int = PAYLOAD_BYTES) -> dict[str, Any]:
    """At most `limit` bytes as ASCII JSON. If texts and lists had to be cut, `truncated` says so."""
    whole = payload = pruned(payload, PAYLOAD_DEPTH)
    length = limit
    while len(json.dumps(payload)) > limit:
        payload = (_cut(whole, length := length // 2) if length else {}) | {"truncated": True}
    return payload


def _cut(value: Any, length: int) -> Any:
    if isinstance(value, dict):
        return {name: _cut(each, length) for name, each in value.items()}
    if isinstance(value, list):
        return [_cut(each, length) for each in value[:length]]
    return value[:length] if isinstance(value, str) else value
