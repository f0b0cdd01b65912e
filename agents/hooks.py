"""What a hook's payload says of its session.

`in_turn`, `in_approval` and `steers` are added by the hook command, which knows what came before.
So each payload stands alone, and the order of delivery does not matter.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..topics.jsontext import as_object
from ..topics.records import Signal
from ..topics.rows import State
from .facets import Observation
from .signals import Happening
from .wire.model import Drift, Json, string


class Meaning(NamedTuple):
    event: str | None = None
    state: State | None = None
    settles: bool = False  # no earlier approval of the thread is still awaited


MEANINGS = {
    "SessionStart": Meaning("session.started", "idle", True),
    "SessionEnd": Meaning("session.ended", "ended", True),
    "UserPromptSubmit": Meaning("turn.started", "running", True),
    "Stop": Meaning("turn.completed", "idle", True),
    "StopFailure": Meaning("turn.failed", "idle", True),
    "Interrupt": Meaning("turn.interrupted", "idle", True),
    "PermissionRequest": Meaning("approval.requested", "running"),  # the state that its answer returns to
    "PreToolUse": Meaning(),
    "PostToolUse": Meaning(settles=True),
    "PostToolUseFailure": Meaning(settles=True),
    "PostToolBatch": Meaning(settles=True),
    "SubagentStart": Meaning("subagent.started", "running"),
    "SubagentStop": Meaning("subagent.stopped", "idle", True),
    "PreCompact": Meaning("compaction.started", "compacting"),
    "PostCompact": Meaning("compaction.completed", "running"),
    "Notification": Meaning(),
}
# Of a subagent, only these make events. Its turns show in the number of live subagents.
IN_SUBAGENTS = ("subagent.", "approval.", "compaction.")
DETAILS = ("source", "reason", "trigger", "error", "turn_id", "agent_type")
PATHS = ("file_path", "notebook_path", "path")


def translate(signal: Signal, payload: Json, drift: Drift) -> Iterator[Observation | Happening]:
    if signal.name not in MEANINGS:
        drift(f"hook {signal.name}")
        return
    thread = string(payload.get("agent_id")) or None
    if signal.name.startswith("Subagent") and not thread:  # an old client does not say which
        return
    event, state, settles = _meaning(signal, payload)
    details = {name: text for name in DETAILS if (text := string(payload.get(name)))}
    if settles:
        yield Observation("settled", True, thread)
        if payload.get("in_approval"):
            yield Happening("approval.settled", {}, thread)
    if event == "approval.requested":
        approval = _approval(payload)
        details |= approval
        yield Observation("approval", approval, thread)
    if not thread:
        if state:
            yield Observation("state", state)
        if event in ("session.started", "session.ended"):  # none outlives the client's process
            yield Observation("subagent", False)
    elif state and signal.name not in ("SessionStart", "PreCompact", "PostCompact"):
        yield Observation("subagent", state == "running", thread)
    if event and (not thread or event.startswith(IN_SUBAGENTS)):
        yield Happening(event, details, thread)


def _meaning(signal: Signal, payload: Json) -> Meaning:
    match signal.name, payload:
        case "SessionStart", {"source": "compact"} if signal.client == "claude-code":
            # Its older versions have no PostCompact.
            return Meaning(state="running" if payload.get("in_turn") else "idle")
        case "SessionStart", {"source": "compact"}:  # Codex says this as late as the next prompt
            return Meaning()
        case "UserPromptSubmit", {"steers": True}:
            return Meaning(state="running")
        case "PreCompact", {"trigger": "manual"}:
            return MEANINGS["PreCompact"]._replace(settles=True)
        case "PostCompact", {"trigger": "manual"}:
            return MEANINGS["PostCompact"]._replace(state="idle")
        case "PostToolUseFailure", {"is_interrupt": True}:
            return MEANINGS["Interrupt"]
        case "Notification", {"notification_type": "idle_prompt"}:  # with no Stop before it
            return MEANINGS["Interrupt"] if payload.get("in_turn") else Meaning(None, "idle", True)
        case "SubagentStop", {"agent_type": ""}:  # one of Claude Code's side requests, which never started
            return Meaning(None, "idle", True)
    return MEANINGS[signal.name]


def _approval(payload: Json) -> dict[str, str]:
    tool, given = string(payload.get("tool_name")) or "unknown", as_object(payload.get("tool_input"))
    path = next(filter(None, (string(given.get(name)) for name in PATHS)), "")
    command = string(given.get("command"))
    return {name: text for name, text in (("tool", tool), ("path", path), ("command", command)) if text}
