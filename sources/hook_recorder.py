"""The process that a hook leaves behind. It redacts the payload and spools it."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..proxy_edge import membership
from ..topics.errors import UserError
from ..topics.settings import Settings
from .hook import APPROVAL, FOLDER, TURN, digest

TERMINAL = {
    "TERM_PROGRAM": "program",
    "TERM_PROGRAM_VERSION": "version",
    "TERMINAL_EMULATOR": "emulator",
    "TERM": "term",
    "TERM_SESSION_ID": "session",
    "ITERM_SESSION_ID": "iterm_session",
    "WT_SESSION": "wt_session",
    "KITTY_WINDOW_ID": "kitty_window",
    "WEZTERM_PANE": "wezterm_pane",
    "TMUX_PANE": "tmux_pane",
    "ZELLIJ_PANE_ID": "zellij_pane",
    "STY": "screen",
}
ENVELOPE = ("session_id", "cwd", "hook_event_name")  # the record itself has a place for these
TEXTS = ("tool_input", "error")  # what a usage-only session leaves out; the rest is ids and labels
TEXT_LENGTH, LABEL_LENGTH = 4096, 200
NOTE_LIFE_S = 2 * 86_400
FAILURE = "hook.failure"  # in the home: why the latest hook was not recorded


def record(settings: Settings, message: dict[str, Any], environ: Mapping[str, str]) -> None:
    from . import hook_interrupt
    from .outlet import Outlet

    outlet, payload = Outlet(settings), message["payload"]
    session, directory, name = (payload.get(field) for field in ENVELOPE)
    if not all(isinstance(each, str) and each for each in (session, directory, name)):
        raise UserError(f"a hook's payload lacks one of {', '.join(ENVELOPE)}")

    def cut(value: Any, length: int = LABEL_LENGTH) -> Any:
        """After redaction, which would not know half a secret."""
        if isinstance(value, dict):
            return {key: cut(each, TEXT_LENGTH) for key, each in value.items()}
        return outlet.clean(value)[:length] if isinstance(value, str) else value

    kept = {field: cut(value) for field, value in payload.items() if field not in ENVELOPE}
    bare = {field: value for field, value in kept.items() if field not in TEXTS}
    # Git Bash gives 1 for a parent that is a Windows program.
    pid = int(message["pid"]) if message["pid"].isdecimal() and message["pid"] != "1" else None
    # At a session's end the client is gone, and its tty with it.
    terminal = {} if name == "SessionEnd" else terminal_of(pid, environ)
    facts = {"source": "hook", "client": message["client"], "name": cut(name), "pid": pid}
    if outlet.signal(session, directory, message["at"], kept, bare, terminal=terminal, **facts):
        outlet.call_reader()
    if name == "SessionStart":
        _sweep(settings)
    if message.get("watch") and (at := hook_interrupt.wait(*message["watch"], since=message["at"], pid=pid)):
        given = {"session_id": session, "cwd": directory, "hook_event_name": "Interrupt"}
        later = {"at": at, "payload": digest(given, str(settings.home)), "watch": None}
        record(settings, message | later, environ)


def terminal_of(pid: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    facts = {name: environ[key][:LABEL_LENGTH] for key, name in TERMINAL.items() if environ.get(key)}
    words: list[str] = []
    if pid and sys.platform != "win32":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            asked = ["ps", "-ww", "-o", "tty=", "-o", "args=", "-p", str(pid)]
            words = subprocess.check_output(asked, timeout=5).decode(errors="replace").split()
    if words and words[0].strip("?-"):
        return facts | {"tty": f"/dev/{words[0]}"}
    # Codex's daemon serves many terminals, and has the variables of the one that started it.
    return {} if "app-server" in words else facts


def _sweep(settings: Settings) -> None:
    """Removes the notes of clients that were killed."""
    for kind in (APPROVAL, TURN):
        for note in (settings.home / FOLDER / kind).glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - note.stat().st_mtime > NOTE_LIFE_S:
                    note.unlink()


def main() -> None:
    message = json.load(sys.stdin.buffer)  # before the slow imports: on Windows, the hook waits for this
    failure = os.path.join(os.environ["TURNLOG_HOME"], FAILURE)
    try:
        membership.carry_variables(Path(os.environ["TURNLOG_HOME"]))
        record(Settings(), message, os.environ)
    except Exception as error:
        # Any other message might quote the payload.
        cause = str(error) if isinstance(error, UserError | OSError | sqlite3.Error) else type(error).__name__
        with open(os.open(failure, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(cause.encode(errors="replace"))
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(failure)


if __name__ == "__main__":
    main()
