"""Which lines of a client's file are recorded, and how much of each.

Clients keep second copies for their own screens: whole files before an edit, output that the model saw
only in part, requests in pieces. Those stay on the laptop. Any type that no table here names is kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ..proxy_edge.usage_only import SEARCH, Shape, keep, numbers, words
from ..topics.jsontext import as_object, dig, loads, objects, pruned
from ..topics.records import Client

Json = dict[str, Any]

DEEPEST = 200  # so that a line that can be read here can be read in a worker too

CLAUDE_UNUSED = frozenset(
    """api-request-blob atis-latch call-started declined-call cost-state file-history-snapshot
    file-history-delta fork-context-ref last-prompt mode permission-mode tools-used summary tag agent-name
    agent-color agent-setting pr-link worktree-state task-summary attribution-snapshot content-replacement
    speculation-accept""".split()
)
CLAUDE_LINK = ("type", "uuid", "parentUuid", "timestamp", "isSidechain", "agentId")
CLAUDE_COPIES = ("toolUseResult", "mcpMeta", "todos")
CODEX_UNUSED = frozenset(
    """world_state inter_agent_communication_metadata user_message agent_message agent_reasoning
    agent_reasoning_raw_content context_compacted raw_response_completed undo_completed error
    patch_apply_end exec_command_end mcp_tool_call_end web_search_end image_generation_end
    view_image_tool_call sub_agent_activity guardian_assessment dynamic_tool_call_request
    dynamic_tool_call_response collab_agent_spawn_end collab_agent_interaction_end collab_waiting_end
    collab_close_end collab_resume_end""".split()
)
CODEX_ITEMS = ("EnteredReviewMode", "ExitedReviewMode")  # the others repeat an item of the history
CODEX_COPIES = ("last_agent_message", "replacement_history_metadata", "retained_context", "guardian_history")

# What a usage-only session keeps.
CLAUDE_BARE: Shape = words(
    """type subtype uuid parentUuid timestamp isSidechain agentId version entrypoint isAbortedMidStream
    credential"""
) | {"message": words("id model role stop_reason") | {"usage": numbers}}
CODEX_BARE: dict[str, Shape] = words("type timestamp ordinal") | {
    "payload": words(
        """type id turn_id response_id model service_tier cli_version originator forked_from_id num_turns
        subagent_history_start_ordinal"""
    )
    | {
        "history_base": words("thread_id end_ordinal_exclusive"),
        "thread_settings": words("model service_tier"),
        **dict.fromkeys(("usage", "info", "rate_limits"), numbers),
    }
}


class Line(NamedTuple):
    fields: Json
    session: Any = None  # these three are what it says of itself and of the lines that follow
    directory: Any = None
    timestamp: Any = None


class Dialect(NamedTuple):
    trimmed: Callable[[Json], Line | None]
    bare: Callable[[Json], Json | None]
    message: Callable[[Json], Any]  # as the wire would carry it


def parsed(line: bytes) -> Json | None:
    try:
        fields = as_object(loads(line))
        return (pruned(fields, DEEPEST) if line.count(b"[") + line.count(b"{") > DEEPEST else fields) or None
    except (ValueError, RecursionError):
        return None


def encoded(lines: list[Json]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def _claude(row: Json) -> Line | None:
    kind = str(row.get("type"))
    if kind in CLAUDE_UNUSED:
        return None
    line = Line(row, row.get("sessionId"), row.get("cwd"), row.get("timestamp"))
    if kind == "api-request":
        return line._replace(fields=_only(row, "type", "id", "shapeHash"))
    if kind == "progress":
        return line._replace(fields=_only(row, *CLAUDE_LINK))
    if kind == "attachment" and (attached := dig(row, "attachment", "type")) != "queued_command":
        shown = {} if attached == "prompt_snapshot" else _only(row, "rendered")
        return line._replace(fields=_only(row, *CLAUDE_LINK) | shown | {"attachment": {"type": attached}})
    for name in CLAUDE_COPIES:
        row.pop(name, None)
    return line


def _codex(line: Json) -> Line | None:
    payload = as_object(line.get("payload"))
    kind = str(payload.get("type") if line.get("type") == "event_msg" else line.get("type"))
    if kind in CODEX_UNUSED or payload.get("type") == "ghost_snapshot":
        return None
    if kind == "item_completed" and dig(payload, "item", "type") not in CODEX_ITEMS:
        return None
    for name in CODEX_COPIES:
        payload.pop(name, None)
    line.pop("metadata", None)
    if history := objects(payload.get("replacement_history")):  # all but the summary is repeated
        sealed = [item for item in history[:-1] if str(item.get("type")).startswith("compaction")]
        payload["replacement_history"] = sealed + history[-1:]
    directory = payload.get("cwd") or dig(payload, "thread_settings", "cwd")
    return Line(line, None, directory, line.get("timestamp"))


def _bare_codex(line: Json) -> Json | None:
    if line.get("type") != "response_item":
        return keep(CODEX_BARE, line)
    is_billed = dig(line, "payload", "type") == "web_search_call"
    return keep({**CODEX_BARE, "payload": SEARCH}, line) if is_billed else None


def _only(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}


DIALECTS: dict[Client, Dialect] = {
    "claude-code": Dialect(_claude, lambda row: keep(CLAUDE_BARE, row), lambda row: row.get("message")),
    "codex": Dialect(_codex, _bare_codex, lambda it: it.get("type") == "response_item" and it.get("payload")),
}
