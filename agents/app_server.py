"""What a notification of the Codex app-server says of its session.

`sources.notifications` has flattened it, and put a spawned thread's id under `subagent`.
"""

from collections.abc import Callable, Iterable, Iterator

from ..topics.jsontext import as_object
from ..topics.records import Signal
from .facets import Observation
from .overview import shortened
from .signals import Happening
from .wire.model import Drift, Json, string

Said = Iterator[Observation | Happening]

ENDINGS = {"completed": "turn.completed", "interrupted": "turn.interrupted", "failed": "turn.failed"}
# An archived thread is unloaded, and has not ended.
AT_WORK = {"active": True, "idle": False, "systemError": False, "notLoaded": False}
PLACEHOLDERS = {"waitingOnApproval": {"kind": "approval"}, "waitingOnUserInput": {"kind": "input"}}
REQUESTS = {
    "item/commandExecution/requestApproval": "command",
    "item/fileChange/requestApproval": "file_change",
    "item/permissions/requestApproval": "permissions",
    "item/tool/requestUserInput": "input",
    "mcpServer/elicitation/request": "input",
}
# These are events and change no state.
PLAIN = {
    "turnlog/answered": "approval.settled",
    "item/autoApprovalReview/completed": "approval.reviewed",
    "turn/plan/updated": "plan.updated",
    "model/rerouted": "model.rerouted",
    "thread/deleted": "session.deleted",
    "error": "error",
    "warning": "warning",
}
# These say something of a session only when its root thread says them.
OF_ROOT = {
    "thread/archived": (Observation("archived", True), "session.archived"),
    "thread/unarchived": (Observation("archived", False), "session.restored"),
}


def translate(signal: Signal, payload: Json, drift: Drift) -> Iterable[Observation | Happening]:
    name, thread = signal.name, string(payload.get("subagent")) or None
    facts = {_snake(key): value for key, value in payload.items() if key != "subagent"}
    if name in READERS:
        return READERS[name](facts, thread, drift)
    if name in REQUESTS:
        return [Happening("approval.requested", {"kind": REQUESTS[name], **facts}, thread)]
    if name in PLAIN:
        return [Happening(PLAIN[name], facts, thread)]
    if name in OF_ROOT:
        return [] if thread else [OF_ROOT[name][0], Happening(OF_ROOT[name][1], {})]
    drift(f"notification {name}")
    return [Happening("unknown", {"name": name}, thread)]


def _opened(facts: Json, _: str | None, __: Drift) -> Said:
    # A resumed thread names the release that began it.
    version = None if facts.get("resumed") else string(facts.get("cli_version"))
    known = {
        "originator": string(facts.get("originator")),
        "client_version": version,
        "title": shortened(string(facts.get("name"))),
        "forked_from": string(facts.get("forked_from_id")),
    }
    yield from (Observation(field, value) for field, value in known.items() if value)
    # No subagent of an earlier process is still at work.
    yield from (Observation("archived", False), Observation("state", "idle"), Observation("subagent", False))
    yield Happening("session.started", _renamed(facts, "type", "sandbox"))


def _closed(facts: Json, thread: str | None, _: Drift) -> Said:
    yield Observation("subagent", False, thread)  # said of no thread, it is said of all
    if not thread:
        yield from (Observation("state", "ended"), Happening("session.ended", facts))


def _named(facts: Json, thread: str | None, _: Drift) -> Said:
    if not thread and (title := shortened(string(facts.get("thread_name")))):
        yield from (Observation("title", title), Happening("session.renamed", {"title": title}))


def _status(facts: Json, thread: str | None, drift: Drift) -> Said:
    """It makes no event: a thread that is idle may never have had a turn."""
    status, was = string(facts.get("type")), as_object(facts.get("was"))
    if status not in AT_WORK:
        drift(f"thread status {status}")
        return
    flags = _flags(facts.get("active_flags"))
    for flag in (flag for flag in flags if flag not in PLACEHOLDERS):
        drift(f"thread flag {flag}")
    if waits := [PLACEHOLDERS[flag] for flag in PLACEHOLDERS if flag in flags]:
        yield Observation("approval", waits[0], thread)
    elif PLACEHOLDERS.keys() & _flags(was.get("activeFlags")):
        yield Observation("settled", True, thread)
    if not status == was.get("type") == "active":  # a change of flags ends no compaction
        yield _working(AT_WORK[status], thread)


def _turn_started(facts: Json, thread: str | None, _: Drift) -> Said:
    yield _working(True, thread)
    yield Happening(
        "subagent.started" if thread else "turn.started", _renamed(facts, "id", "turn_id"), thread
    )


def _turn_completed(facts: Json, thread: str | None, drift: Drift) -> Said:
    if (status := string(facts.get("status"))) not in ENDINGS:
        drift(f"turn status {status}")
    yield _working(False, thread)
    kind = "subagent.stopped" if thread else ENDINGS.get(status, "turn.ended")
    yield Happening(kind, _renamed(facts, "id", "turn_id"), thread)


def _item_started(facts: Json, thread: str | None, _: Drift) -> Said:
    if facts.get("type") == "contextCompaction":
        yield from () if thread else [Observation("state", "compacting")]
        yield Happening("compaction.started", facts, thread)


def _item_completed(facts: Json, thread: str | None, drift: Drift) -> Said:
    if facts.get("type") == "contextCompaction":
        yield from () if thread else [Observation("state", "running")]  # it is always part of a turn
        yield Happening("compaction.completed", facts, thread)
    elif facts.pop("unknown", False):
        drift(f"app-server item {facts.get('type')}")
        yield Happening("unknown_item", facts, thread)
    else:
        yield Happening("tool.completed", facts, thread)


READERS: dict[str, Callable[[Json, str | None, Drift], Said]] = {
    "turnlog/opened": _opened,
    "turnlog/exited": _closed,
    "thread/closed": _closed,
    "thread/name/updated": _named,
    "thread/status/changed": _status,
    "turn/started": _turn_started,
    "turn/completed": _turn_completed,
    "item/started": _item_started,
    "item/completed": _item_completed,
}


def _working(works: bool, thread: str | None) -> Observation:
    if thread:
        return Observation("subagent", works, thread)
    return Observation("state", "running" if works else "idle")


def _flags(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else []


def _renamed(facts: Json, old: str, new: str) -> Json:
    return {new if name == old else name: value for name, value in facts.items()}


def _snake(name: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)
