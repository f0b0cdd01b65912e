"""The entries that turnlog wants in a client's settings, and how they are told from the user's."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..proxy_edge.windows import command_line
from ..topics.errors import UserError
from ..topics.records import Client

SCRIPT = Path(__file__).absolute().with_name("hook.py")
COMMON = """SessionStart SessionEnd UserPromptSubmit Stop PermissionRequest PostToolUse
    SubagentStart SubagentStop PreCompact""".split()
EVENTS: dict[Client, list[str]] = {
    "claude-code": [*COMMON, "PostToolUseFailure", "Notification"],
    "codex": [*COMMON, "PostCompact", "Interrupt"],
}
# Claude Code 2.0 drops its whole settings file over an event that it does not know.
# Each version here is the oldest that was seen to know the event.
CLAUDE_SINCE = {"StopFailure": (2, 1, 104), "PostCompact": (2, 1, 104), "PostToolBatch": (2, 1, 358)}
MATCHERS = {"Notification": "idle_prompt"}
TIMEOUT_S = 10
SHORT_TIMEOUTS_S = {"SessionEnd": 3, "Interrupt": 3}  # the most that Codex allows
OURS = re.compile(r" -I -S .*sources[/\\]hook\.py'? (?:claude-code|codex) \w+ ", re.DOTALL)
POWERSHELL_QUOTES = re.compile("['\u2018-\u201b]")


def is_ours(handler: object) -> bool:
    return isinstance(handler, dict) and bool(OURS.search(str(handler.get("command"))))


def events(client: Client, present: set[str], environ: Mapping[str, str]) -> list[str]:
    """If Claude Code's version cannot be learned, only the newer events that are `present` stay."""
    if client == "codex":
        return EVENTS[client]
    version = _claude_version(environ)
    newer = [
        name for name, since in CLAUDE_SINCE.items() if (version >= since if version else name in present)
    ]
    return EVENTS[client] + newer


def group(client: Client, event: str, home: Path) -> dict[str, Any]:
    matcher = {"matcher": MATCHERS[event]} if event in MATCHERS else {}
    return matcher | {"hooks": [handler(client, event, home)]}


def handler(client: Client, event: str, home: Path) -> dict[str, Any]:
    words = [Path(sys.executable).as_posix(), "-I", "-S", SCRIPT.as_posix(), client, event, home.as_posix()]
    entry = {"type": "command", "command": for_sh(words), "timeout": SHORT_TIMEOUTS_S.get(event, TIMEOUT_S)}
    # On Windows, Claude Code has Git Bash if Git is there.
    if os.name == "nt" and (client == "codex" or not shutil.which("git")):
        entry |= {"command": for_powershell(words)} | ({} if client == "codex" else {"shell": "powershell"})
    return entry


def for_sh(words: list[str]) -> str:
    """Once turnlog is gone, Python exits with 2, which would block the agent. Then `cat` takes over."""
    return f'{shlex.join(words)} "$PPID" >/dev/null 2>&1 || cat >/dev/null'


def for_powershell(words: list[str]) -> str:
    python, script, home = ("'" + POWERSHELL_QUOTES.sub(r"\g<0>\g<0>", words[at]) + "'" for at in (0, 3, 6))
    call = " ".join([python, *words[1:3], script, *words[4:6], home])
    return f"try {{ & {call} *> $null }} catch {{}}; exit 0"


def _claude_version(environ: Mapping[str, str]) -> tuple[int, ...] | None:
    if not (program := shutil.which("claude", path=environ.get("PATH"))):
        return None
    try:
        words = [program, "--version"]
        command = command_line(words) if os.name == "nt" else words
        done = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError, UserError):
        return None
    found = re.search(rb"(\d+)\.(\d+)\.(\d+) \(Claude Code\)", done.stdout)
    return tuple(map(int, found.groups())) if found else None
