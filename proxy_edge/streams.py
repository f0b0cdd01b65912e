"""Cuts a response stream into events, and finds the pieces of streamed text in them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from ..topics.jsontext import objects
from ..topics.records import FRAME_SEPARATOR

STARTS_AS_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*+[\[{][\s\[{]*+"')
_SSE_DATA = re.compile(rb"(data:(?<![^\r\n\xbf]data:) ?+)([^\r\n]*+(?:(?:\r\n?|\n)data:[^\r\n]*+)*+)")
_SSE_CONTINUATION = re.compile(rb"(?:\r\n?|\n)data:")

# Where streamed text sits inside a `delta`.
ANTHROPIC_DELTAS = ("text", "thinking", "partial_json")
CHAT_DELTAS = ("content", "reasoning_content", "reasoning", "refusal")
# What tells one streamed text of a Responses call from another.
RESPONSES_PLACE = ("type", "item_id", "output_index", "content_index", "summary_index")

_decode_json = msgspec.json.Decoder().decode


def split(data: bytes) -> list[bytes]:
    """Framing and payloads in turn, with framing at both ends."""
    if FRAME_SEPARATOR in data and not data.startswith((b"event:", b"data:", b":")):
        parts = [FRAME_SEPARATOR] * (2 * data.count(FRAME_SEPARATOR) + 3)
        parts[1::2] = data.split(FRAME_SEPARATOR)
        parts[0] = parts[-1] = b""
        return parts
    if STARTS_AS_JSON.match(data):
        return [data]
    parts = _SSE_DATA.split(data)
    parts[:-1:3] = map(bytes.__add__, parts[:-1:3], parts[1::3])
    del parts[1::3]
    return parts


def payloads(parts: list[bytes]) -> list[bytes]:
    """Of what `split` gave, with an event that spans several `data:` lines on one."""
    return [_SSE_CONTINUATION.sub(b" ", p) if b"\ndata:" in p or b"\rdata:" in p else p for p in parts[1::2]]


def delta_event(payload: bytes) -> dict[str, Any] | None:
    if b'"delta"' not in payload:
        return None
    try:
        try:
            event = _decode_json(payload)
        except ValueError:  # msgspec refuses lone surrogates
            event = json.loads(payload.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) else None


def fragments(event: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each piece of streamed text in an event: which text it belongs to, and its object and key."""
    if isinstance(delta := event.get("delta"), str):
        yield repr([*map(event.get, RESPONSES_PLACE)]), event, "delta"
    elif isinstance(delta, dict):
        yield from _strings(str(event.get("index")), delta, ANTHROPIC_DELTAS)
    for choice in objects(event.get("choices")):
        if isinstance(delta := choice.get("delta"), dict):
            place = f"choice {choice.get('index', 0)}"
            yield from _strings(place, delta, CHAT_DELTAS)
            yield from _strings(place, delta.get("function_call"), ("arguments",))
            for call in objects(delta.get("tool_calls")):
                yield from _strings(
                    f"{place} call {call.get('index', 0)}", call.get("function"), ("arguments",)
                )
            for detail in objects(delta.get("reasoning_details")):
                yield from _strings(f"{place} detail {detail.get('index', 0)}", detail, ("text", "summary"))


def _strings(place: str, holder: Any, keys: Sequence[str]) -> list[tuple[str, dict[str, Any], str]]:
    if not isinstance(holder, dict):
        return []
    return [(f"{place} {key}", holder, key) for key in keys if isinstance(holder.get(key), str)]
