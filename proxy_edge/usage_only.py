"""Reduces an exchange to what its call needs. Only what a table here names is kept.

A shape is a function that reduces a value, a dict of shapes for an object's fields, or a list with
the shape of each element. The three wire families share the tables.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..topics.jsontext import as_object, dumps, objects
from ..topics.records import FRAME_SEPARATOR
from .plain import TURN_METADATA, Json, Plain

Shape = Callable[[Any], Any] | Mapping[str, "Shape"] | list["Shape"]

WORD = re.compile(r"[\w.:/@+=\[\]-]{1,200}", re.ASCII)  # an id or a label, never a sentence
WORDS_AMONG_NUMBERS = {"type", "model", "service_tier", "speed", "inference_geo", "plan_type"}
DEEPEST = 6


def keep(shape: Shape, value: Any) -> Any:
    if isinstance(shape, list):
        return [keep(shape[0], each) for each in objects(value)]
    if callable(shape):
        return shape(value)
    if not isinstance(value, dict):
        return None
    return {name: keep(shape[name], each) for name, each in value.items() if name in shape}


def _word(value: Any) -> Any:
    fits = isinstance(value, int | float) or (isinstance(value, str) and WORD.fullmatch(value))
    return value if fits else None


def words(names: str) -> dict[str, Shape]:
    return dict.fromkeys(names.split(), _word)


def numbers(value: Any, depth: int = 0) -> Any:
    """Providers keep adding counters, so any number stays."""
    if depth < DEEPEST and isinstance(value, list):
        return [numbers(each, depth + 1) for each in value]
    if depth < DEEPEST and isinstance(value, dict):
        return {
            name: _word(each) if name in WORDS_AMONG_NUMBERS else numbers(each, depth + 1)
            for name, each in value.items()
            if WORD.fullmatch(name)
        }
    return value if isinstance(value, int | float) else None


def _error(value: Any) -> Json | None:
    """A message can quote the request, so the error's code takes its place."""
    names = (_word(as_object(value).get(name)) for name in ("code", "type"))
    return {"message": str(next(filter(None, names), "error"))} if value else None


def _searches(output: Any) -> list[Json]:
    return [keep(SEARCH, item) for item in objects(output) if _is_search(item)]


def _is_search(item: Any) -> bool:
    return as_object(item).get("type") == "web_search_call"


def _turn(value: Any) -> str:
    return dumps(keep(TURN, as_object(value)))


AGENT = words("session_id thread_id agent_type agentType agent_role is_subagent isSubagent")
TURN = AGENT | words(
    "turn_id parent_thread_id forked_from_thread_id subagent_kind request_kind thread_source"
)
REQUEST: Shape = words("type model stream generate max_tokens previous_response_id service_tier") | {
    "metadata": AGENT,
    "client_metadata": words("session_id thread_id") | {TURN_METADATA: _turn},
}
SEARCH: Shape = {"type": _word, "action": words("type")}
DETAILS: Shape = {"reason": _word, "error": _error}
ANSWER = words("type object id model status service_tier stop_reason") | {
    "usage": numbers,
    "error": _error,
    "detail": _error,
    "incomplete_details": DETAILS,
    "status_details": DETAILS,
    "output": _searches,
    "choices": [words("index finish_reason") | {"delta": {}, "message": {}}],
}
# By the event's type. Chat chunks, and whole responses of OpenAI, have none.
EVENTS: dict[str | None, Shape] = {
    None: ANSWER,
    "message": ANSWER,
    "message_start": {"type": _word, "message": ANSWER},
    "message_delta": {"type": _word, "delta": words("stop_reason"), "usage": numbers},
    "message_stop": words("type"),
    "error": lambda event: {"type": "error", "error": _error(event.get("error") or event)},
    "codex.rate_limits": numbers,
    "response.output_item.done": lambda event: (
        keep({"type": _word, "item": SEARCH}, event) if _is_search(event.get("item")) else None
    ),
    **{
        f"response.{stage}": {"type": _word, "response": ANSWER}
        for stage in "created queued in_progress completed done incomplete failed cancelled".split()
    },
}
# Of the headers that a full record keeps, these say more than ids, versions and limits.
HEADERS: dict[str, Callable[[str], str]] = {
    TURN_METADATA: _turn,
    "x-claude-code-prev-tool-durations": lambda _: "",
}


def headers(named: dict[str, str]) -> dict[str, str]:
    return {name: HEADERS.get(name, str)(value) for name, value in named.items()}


def request(plain: Plain) -> bytes:
    return dumps(keep(REQUEST, plain.fields)).encode() if plain.fields else b""


def response(plain: Plain) -> bytes:
    kept: list[Json] = []
    for event in filter(None, map(_event, plain.events())):
        if "choices" not in event or [event] != kept[-1:]:  # chat chunks are all alike without their text
            kept.append(event)
    events = [dumps(event).encode() for event in kept]
    if plain.is_sse:
        return b"".join(b"data: %b\n\n" % each for each in events)
    return FRAME_SEPARATOR.join(events)


def _event(event: Json) -> Json | None:
    kind = event.get("type")
    shape = EVENTS.get(kind if isinstance(kind, str) else None)
    if shape is None and event.get("error"):
        shape = EVENTS["error"]
    return None if shape is None else keep(shape, event)
