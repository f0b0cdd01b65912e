"""Lays a session out: its tree as a flat list of lines, and its threads as lanes on one clock."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

from ..sinks.queries import Row
from .words import read_by

PAGE_LINES = 10_000  # 5,000 items and their calls fit
PAGE_CHARACTERS = 2_000_000  # of captured text. A long session shows less of each item
MOST_SHOWN, LEAST_SHOWN = 6000, 300
MOST_DEPTH = 4
COLOURS = (1, 4, 5)  # of lanes. The others mark new input, branches and compactions
MOST_LANES = 24
MOST_MARKS = 300  # in a chart. More could not be told apart
IDLE = timedelta(seconds=20)  # a longer pause takes no more room


class Line(NamedTuple):
    kind: str  # lane, step or call
    row: Row
    depth: int
    colour: int


def layout(session: Row, page: int, at: str | None) -> Row:
    """`at` is the id of a row, whose page is wanted."""
    colours = {thread["id"]: 0 for thread in session["threads"] if thread["kind"] == "main"}
    lines = list(_lines(session, colours))
    places = {row_id: index // PAGE_LINES + 1 for index, line in enumerate(lines) for row_id in _ids(line)}
    page = places.get(at or "", page)
    shown = lines[(page - 1) * PAGE_LINES : page * PAGE_LINES]
    return {
        "lines": shown,
        "page": page,
        "more": len(lines) > page * PAGE_LINES,
        "places": places,
        "room": max(LEAST_SHOWN, min(MOST_SHOWN, PAGE_CHARACTERS // (len(shown) or 1))),
        "chart": _chart(session, lines, colours),
    }


def _ids(line: Line) -> list[str]:
    rows = (line.row["item"], line.row["result"]) if line.kind == "step" else (line.row,)
    return [row["id"] for row in rows if row]


def _lines(session: Row, colours: dict[str, int]) -> Iterator[Line]:
    """Without recursion: subagents can nest without limit."""

    def of(lane: Row, depth: int) -> Iterator[Any]:
        colour = colours.setdefault(lane["id"], COLOURS[(len(colours) - 1) % len(COLOURS)])
        shown = min(depth, MOST_DEPTH)
        yield Line("lane", lane, shown, colour)
        for step in lane["steps"]:
            yield Line("step", step, shown, colour)
            yield from (Line("call", call, shown, colour) for call in step["calls"])
            yield from (of(child, depth + 1) for child in step["lanes"])
        yield from (Line("call", call, shown, colour) for call in lane["calls"])

    stack = [of(lane, int(lane["kind"] != "main")) for lane in reversed(session["lanes"])]
    while stack:
        if (each := next(stack[-1], None)) is None:
            stack.pop()
        elif isinstance(each, Line):
            yield each
        else:
            stack.append(each)
    yield from (Line("call", call, 0, 0) for call in session["loose_calls"])


def _end(call: Row) -> datetime:
    return call["started_at"] + timedelta(milliseconds=call["duration_ms"])


def _clock(calls: list[Row], marks: list[datetime]) -> dict[datetime, float]:
    """Each moment's place, from 0 to 100."""
    changes = [(call["started_at"], 1) for call in calls] + [(_end(call), -1) for call in calls]
    changes = sorted(changes + [(at, 0) for at in marks])
    places, busy, passed = {changes[0][0]: timedelta()}, 0, timedelta()
    for (before, change), (at, _) in pairwise(changes):
        busy += change
        places[at] = passed = passed + (at - before if busy > 0 else min(at - before, IDLE))
    return {at: 99 * (place / passed) if passed else 0 for at, place in places.items()}


def _chart(session: Row, lines: list[Line], colours: dict[str, int]) -> Row | None:
    if not (calls := session["calls"]):
        return None
    steps = [line.row for line in lines if line.kind == "step"]
    marked = [step for step in steps if step["branch"] or step["compaction"]][:MOST_MARKS]
    clock = _clock(calls, [step["item"]["at"] for step in marked])
    threads = [line.row for line in lines if line.kind == "lane"]
    lanes = {lane["id"]: {"thread": lane, "calls": [], "marks": []} for lane in threads[:MOST_LANES]}
    for call in calls:
        if lane := lanes.get(call["thread_id"]):
            x, end, bars = clock[call["started_at"]], clock[_end(call)], lane["calls"]
            if bars and end - bars[-1]["x"] < 100 / MOST_MARKS:  # too thin to see apart
                continue
            bars.append(
                {"call": call, "x": x, "width": max(end - x, 100 / MOST_MARKS), "read": read_by(call)}
            )
    for step in marked:
        if lane := lanes.get(step["item"]["thread_id"]):
            kind = "branch" if step["branch"] else "compaction"
            lane["marks"].append({"kind": kind, "id": step["item"]["id"], "x": clock[step["item"]["at"]]})
    first = next(iter(lanes), "")
    drawn: list[Row] = [lane | {"colour": colours[name]} for name, lane in lanes.items()]
    return {
        "lanes": drawn,
        "left_out": len(threads) - len(lanes),
        "peak": max((read_by(call) for call in calls if call["thread_id"] == first), default=0),
    }
