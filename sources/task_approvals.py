"""Answers an app-server's requests. Only a person's yes accepts one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..topics.jsontext import dumps

Json = dict[str, Any]


class Kind(NamedTuple):
    no: Json
    yes: Callable[[Json], Json] | None = None  # None if a yes or no cannot answer it
    wish: str = "get an answer"


KINDS = {
    "item/commandExecution/requestApproval": Kind(
        {"decision": "decline"}, lambda _: {"decision": "accept"}, "run a command"
    ),
    "item/fileChange/requestApproval": Kind(
        {"decision": "decline"}, lambda _: {"decision": "accept"}, "change files"
    ),
    "item/permissions/requestApproval": Kind(
        {"permissions": {}},
        lambda asked: {"permissions": asked.get("permissions") or {}, "scope": "turn"},
        "have more permissions for this turn",
    ),
    "item/tool/requestUserInput": Kind({"answers": {}}),
    "mcpServer/elicitation/request": Kind({"action": "decline"}),
}
SHOWN = {
    "command": "command",
    "cwd": "in",
    "changes": "changes",
    "grantRoot": "write below",
    "permissions": "permissions",
    "additionalPermissions": "permissions",
    "networkApprovalContext": "network",
    "message": "question",
    "reason": "reason",
}


def describe(method: str, params: Json) -> list[str]:
    """All that a yes would allow, unshortened."""
    shown = {label: params[name] for name, label in SHOWN.items() if params.get(name)}
    details = (
        f"  {label}: {value if isinstance(value, str) else dumps(value)}" for label, value in shown.items()
    )
    return [f"Codex asks to {KINDS[method].wish}", *details]
