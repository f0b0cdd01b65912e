"""Joins the pieces of a streamed text, so that it gets the same stand-in as its replay."""

from collections.abc import Iterator
from typing import Any

from ..agents.wire import anthropic, chat
from ..agents.wire.model import Json, count, string
from ..topics.jsontext import as_object, dumps, objects

Slot = tuple[Any, Json, str]  # what a piece belongs to, the object that holds it, and its field


def joined(events: list[Json]) -> list[Json]:
    """The events, with each text whole in the place of its first piece."""
    firsts: dict[Any, tuple[Json, str, list[str]]] = {}
    kept, rounds = [], {}
    for event in events:
        adds_nothing = False
        for owner, holder, field in _slots(event, rounds):
            if not isinstance(piece := holder.get(field), str):
                continue
            first, _, pieces = firsts.setdefault(owner, (holder, field, []))
            pieces.append(piece)
            if first is not holder:
                holder[field], adds_nothing = "", "choices" not in event
        if not adds_nothing:
            kept.append(event)
    for holder, field, pieces in firsts.values():
        holder[field] = "".join(pieces)
    return kept


def _slots(event: Json, rounds: dict[Any, Any]) -> Iterator[Slot]:
    """`rounds` tells apart the blocks and the calls that reuse an index."""
    kind, index, delta = string(event.get("type")), count(event.get("index")), event.get("delta")
    if kind == "content_block_start":
        rounds[index] = id(event)
        if (block := as_object(event.get("content_block"))).get("text"):
            yield (id(event), "text"), block, "text"
    elif kind == "content_block_delta" and isinstance(delta, dict):
        if fields := anthropic.DELTAS.get(string(delta.get("type"))):
            yield (rounds.get(index), fields[1]), delta, fields[0]
    elif kind.endswith(".delta"):
        yield dumps([kind, event.get("item_id"), event.get("output_index")]), event, "delta"
    for choice in objects(event.get("choices")):
        number, delta = count(choice.get("index")), as_object(choice.get("delta"))
        yield from (((number, field), delta, field) for field in chat.TEXT_FIELDS)
        for call in [*objects(delta.get("tool_calls")), {"function": delta.get("function_call")}]:
            place = number, count(call.get("index"))
            rounds[place] = string(call.get("id")) or rounds.get(place)
            tool = as_object(call.get("function") or call.get("custom"))
            yield from (((place, rounds[place], field), tool, field) for field in ("arguments", "input"))
