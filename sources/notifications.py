"""Chooses what is recorded of an app-server's messages, and files it under the root session.

Each payload is made of named fields, never of a whole message. The conversation comes from the wire.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ..topics.jsontext import as_object, dig, objects
from .outlet import Json, Outlet

# turnlog's own, beside the server's names.
OPENED, ANSWERED, EXITED = "turnlog/opened", "turnlog/answered", "turnlog/exited"
ASKED = "reason command paths cwd grantRoot permissions serverName message itemId turnId"
# For each message, the paths in its parameters that are kept. The last name of a path is its key.
KEPT = {
    OPENED: "resumed model approvalPolicy approvalsReviewer sandbox.type thread.originator "
    "thread.cliVersion thread.name thread.forkedFromId",
    ANSWERED: "decision by itemId turnId",
    EXITED: "",
    "thread/status/changed": "status.type status.activeFlags",
    "thread/name/updated": "threadName",
    **dict.fromkeys(("thread/archived", "thread/unarchived", "thread/closed", "thread/deleted"), ""),
    "turn/started": "turn.id",
    "turn/completed": "turn.id turn.status turn.durationMs turn.error.message turn.error.codexErrorInfo",
    "turn/plan/updated": "turnId explanation plan",
    "item/started": "turnId item.id item.type",
    "item/completed": "turnId item.id item.type item.status item.command item.exitCode item.durationMs "
    "item.server item.tool",
    "item/autoApprovalReview/completed": "turnId targetItemId review.status review.riskLevel action",
    "item/commandExecution/requestApproval": ASKED,
    "item/fileChange/requestApproval": ASKED,
    "item/permissions/requestApproval": ASKED,
    "item/tool/requestUserInput": ASKED,
    "mcpServer/elicitation/request": ASKED,
    "model/rerouted": "turnId fromModel toModel reason",
    "error": "turnId willRetry error.message error.codexErrorInfo",
    "warning": "message",
}
# What a usage-only session keeps of those: ids and labels.
BARE = {
    *("resumed", "model", "approvalPolicy", "approvalsReviewer", "originator", "cliVersion", "forkedFromId"),
    *("id", "turnId", "itemId", "targetItemId", "subagent", "type", "status", "activeFlags", "was"),
    *("decision", "by", "durationMs", "exitCode", "riskLevel", "willRetry", "unknown"),
    *("fromModel", "toModel"),
}
# Known, and not recorded: streamed pieces, reasoning, usage, and news of no session. By how they begin.
SKIPPED = tuple(
    """item/agentMessage/delta item/reasoning/ item/plan/delta item/commandExecution/outputDelta
    item/commandExecution/terminalInteraction item/fileChange/outputDelta item/fileChange/patchUpdated
    item/mcpToolCall/progress item/autoApprovalReview/started autoApprovalReview/ guardianWarning
    thread/started thread/tokenUsage/ thread/readState/ thread/compacted thread/reverted thread/section/
    thread/attachment/ thread/goal/ thread/prediction/ thread/queue/ thread/project/ thread/environment/
    thread/settings/ thread/sample/ thread/search/ thread/realtime/ turn/diff/ turn/moderationMetadata hook/
    serverRequest/resolved account/ app/list/ command/exec/ process/ project/ skills/ fs/ mcpServer/event/
    mcpServer/oauthLogin/ mcpServer/startupStatus/ remoteControl/ externalAgentConfig/ fuzzyFileSearch/
    model/verification model/safetyBuffering/ modelProvider/ deprecationNotice configWarning windows/
    windowsSandbox/""".split()
)
COMPACTION = "contextCompaction"
TOOL_ITEMS = {"commandExecution", "fileChange", "mcpToolCall", "dynamicToolCall", "collabAgentToolCall"}
WIRE_ITEMS = {
    *("userMessage", "hookPrompt", "agentMessage", "functionCallOutput", "plan", "subAgentActivity"),
    *("webSearch", "imageView", "sleep", "imageGeneration", "enteredReviewMode", "exitedReviewMode"),
}
MAX_DEPTH = 16  # of subagents


class Family:
    """A root thread, and the threads that lead to it by `parentThreadId`."""

    def __init__(self, root: Json, read: Callable[[str], Json]) -> None:
        """`read` gives the server's description of a thread, or an empty one."""
        self.root, self._read = root["id"], read
        self._threads: dict[str, Json] = {self.root: root}

    def has(self, thread: str) -> bool:
        for _ in range(MAX_DEPTH):
            if thread == self.root:
                return True
            if thread not in self._threads and (found := self._read(thread)):
                self._threads[thread] = found
            if not isinstance(thread := dig(self._threads.get(thread), "parentThreadId"), str):
                break
        return False

    def rollouts(self) -> list[str]:
        threads = [thread for name, thread in list(self._threads.items()) if self.has(name)]
        return [thread["path"] for thread in threads if thread.get("path")]


class Notifications:
    def __init__(self, outlet: Outlet, family: Family, directory: str, terminal: Mapping[str, str]) -> None:
        self._outlet, self._family, self._directory, self._terminal = outlet, family, directory, terminal
        self._statuses: dict[str, Json] = {}
        self._streams: set[str] = set()

    def record(self, at: float, method: str, params: Json) -> bool:
        """Says whether anything was spooled."""
        if method.startswith(SKIPPED) or (payload := self._payload(method, params)) is None:
            return False
        thread = params.get("threadId") or self._family.root
        if not isinstance(thread, str) or not self._family.has(thread):
            return False
        if method == "thread/status/changed":
            payload, self._statuses[thread] = payload | {"was": self._statuses.get(thread, {})}, payload
        if thread != self._family.root:
            payload["subagent"] = thread
        return self._outlet.signal(
            self._family.root,
            self._directory,
            at,
            payload,
            {name: value for name, value in payload.items() if name in BARE},
            source="app_server",
            client="codex",
            name="".join(filter(str.isprintable, self._outlet.clean(method)))[:200] or "unnamed",
            terminal=self._terminal if method == OPENED else {},
            pid=os.getpid(),
        )

    def _payload(self, method: str, params: Json) -> Json | None:
        if method not in KEPT:
            repeated = method in self._streams
            if method.lower().endswith("delta"):  # one of each shows the drift
                self._streams.add(method)
            return None if repeated else {}
        found = {path.rpartition(".")[2]: dig(params, *path.split(".")) for path in KEPT[method].split()}
        payload = {name: value for name, value in found.items() if value is not None}
        if method in ("item/started", "item/completed"):
            return _of_item(method, as_object(params.get("item")), payload)
        return payload


def _of_item(method: str, item: Json, payload: Json) -> Json | None:
    kind = str(item.get("type"))
    if kind == COMPACTION:
        return payload
    if method == "item/started" or kind in WIRE_ITEMS or "reasoning" in kind.lower():
        return None
    if kind not in TOOL_ITEMS:
        return payload | {"unknown": True, "item": item}
    return payload | ({"paths": paths} if (paths := changed_paths(item.get("changes"))) else {})


def changed_paths(changes: object) -> list[Any] | None:
    return [change.get("path") for change in objects(changes)] or None
