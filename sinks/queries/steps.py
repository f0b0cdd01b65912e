"""One session as a tree of threads and steps, for `show` and for the dashboard."""

from collections import defaultdict

from ..database import Database
from .filters import Row
from .session import session_rows


def timeline(db: Database, session: Row) -> Row:
    """A row of `sessions`, with its flat `threads`, `items` and `calls`, and the same rows as a tree.

    `lanes` holds the threads that no step started, the main one first. `loose_calls` belong to no thread.
    A lane is a thread's row with `steps`, and with `calls` that follow none of them. A step has:
      item        a row of `items`
      result      for a tool call, the item that answers it, which is no step of its own; or None
      calls       the rows of `calls` that ended with it
      lanes       the subagents that it started
      branch      whether it is a prompt that goes back to an earlier point
      compaction  whether it is a summary that replaces the history
    """
    rows = {table: session_rows(db, table, session) for table in ("threads", "items", "calls")}
    lanes: dict[str, Row] = {thread["id"]: thread | {"steps": [], "calls": []} for thread in rows["threads"]}
    by_thread = defaultdict(list)
    for item in rows["items"]:
        by_thread[item["thread_id"]].append(item)
    steps: dict[str | None, Row] = {}
    for lane in lanes.values():
        steps |= _fill(lane, by_thread[lane["id"]])
    last_output = {item["model_call_id"]: item["id"] for item in rows["items"]}
    loose: Row = {"lanes": [], "calls": []}
    for call in rows["calls"]:
        step = steps.get(last_output.get(call["id"]) or call["last_input_id"])
        is_there = step and step["item"]["thread_id"] == call["thread_id"]
        (step if step and is_there else lanes.get(call["thread_id"], loose))["calls"].append(call)
    parents: dict[str, str] = {}
    for lane in sorted(lanes.values(), key=lambda lane: lane["kind"]):
        step = steps.get(lane["parent_item_id"]) if lane["kind"] == "subagent" else None
        if step and not _descends(parents, step["item"]["thread_id"], lane["id"]):
            parents[lane["id"]] = step["item"]["thread_id"]
            step["lanes"].append(lane)
        else:
            loose["lanes"].append(lane)
    return session | rows | {"lanes": loose["lanes"], "loose_calls": loose["calls"]}


def _fill(lane: Row, items: list[Row]) -> dict[str | None, Row]:
    """Returns the step that holds each item."""
    steps: dict[str | None, Row] = {}
    waiting: dict[str, Row] = {}
    positions, last_prompt = {}, 0
    for item in items:
        kind, positions[item["id"]] = item["kind"], item["position"]
        if kind == "tool_result" and (step := waiting.pop(item["call_id"], None)):
            step["result"] = item
        else:
            branch = kind == "prompt" and positions.get(item["parent_id"], 0) < last_prompt
            step = {"item": item, "result": None, "calls": [], "lanes": []}
            step |= {"branch": branch, "compaction": kind == "summary"}
            lane["steps"].append(step)
        if kind in ("tool_call", "server_tool") and item["call_id"]:
            waiting[item["call_id"]] = step
        if kind == "prompt":
            last_prompt = item["position"]
        steps[item["id"]] = step
    return steps


def _descends(parents: dict[str, str], thread: str | None, ancestor: str) -> bool:
    while thread and thread != ancestor:
        thread = parents.get(thread)
    return bool(thread)
