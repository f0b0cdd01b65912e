"""Orders a thread's rows into a history of turns. No I/O and no clock.

Items keep the order of their positions, across branches. Errors and ends of launches fall between
them by time. Resuming from a checkpoint gives the same turns as starting over.
"""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple

from . import items
from .items import Draft, Row

WRITTEN = ("assistant", "partial", "reasoning", "tool_call")
FAILED = ("failed", "broken")


class Checkpoint(NamedTuple):
    position: int = 0  # of the last item
    reached: datetime = datetime(1970, 1, 1, tzinfo=UTC)  # all that fell before this time is placed
    asked: int = 0  # the position of the last prompt


class Window(NamedTuple):
    """A thread's rows after a checkpoint."""

    items: list[Row]
    calls: dict[str, Row]  # those that wrote the items, and all that began since
    launches: list[Row]  # that ended since
    whole: bool = True  # or it stops before an answer whose token counts are still on their way


class Turn(NamedTuple):
    draft: Draft
    checkpoint: Checkpoint | None = None


class Event(NamedTuple):
    at: datetime
    id: str
    draft: Draft


def turns(window: Window, state: Checkpoint) -> Iterator[Turn]:
    events = deque(sorted(_events(window, state.reached), key=lambda event: event[:2]))
    for _, group in groupby(window.items, _response):
        rows = list(group)
        first, call = rows[0], window.calls.get(rows[0]["model_call_id"])
        before: list[Draft] = []
        after: list[Draft] = []
        while events and events[0].at < first["at"]:
            event = events.popleft()
            (after if event.id == first["model_call_id"] else before).append(event.draft)
        if first["follows"] < state.asked:  # a branch that leaves out only a broken answer is a retry
            before.append(items.rewind(first))
        is_answer = first["model_call_id"] or first["kind"] in WRITTEN
        drafts = [*before, *(items.answered(rows, call) if is_answer else items.heard(first)), *after]
        asked = first["position"] if first["kind"] in ("prompt", "task") else state.asked
        state = Checkpoint(rows[-1]["position"], max(state.reached, first["at"]), asked)
        yield from map(Turn, drafts[:-1])
        yield from (Turn(draft, state) for draft in drafts[-1:])
    # A session of usage only, or of errors, has nothing else. So these have checkpoints too.
    while window.whole and events:
        event = events.popleft()
        if events and events[0].at > event.at:
            yield Turn(event.draft, state._replace(reached=max(state.reached, events[0].at)))
        else:
            yield Turn(event.draft)


def _response(item: Row) -> str:
    """Output that was recovered from a history has no call. A run of it counts as one response."""
    return item["model_call_id"] or ("recovered" if item["kind"] in WRITTEN else item["id"])


def _events(window: Window, since: datetime) -> Iterator[Event]:
    wrote = {item["model_call_id"] for item in window.items}
    for call in window.calls.values():
        if call["started_at"] < since:
            continue
        if call["status"] in FAILED:
            yield Event(call["started_at"], call["id"], items.failure(call))
        elif call["last_input_id"] is None and call["id"] not in wrote:  # captured as usage only
            yield Event(call["started_at"], call["id"], items.answered([], call)[0])
    for launch in window.launches:
        yield Event(launch["ended_at"], launch["id"], items.end(launch))
