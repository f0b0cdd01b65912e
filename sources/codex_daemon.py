"""Codex's shared daemon: whether it is healthy and, apart from that, whether the SDK can attach to it."""

import importlib.util
import subprocess
import sys
from typing import Literal, NamedTuple

from ..proxy_edge.windows import command_line
from ..topics.errors import UserError
from ..topics.jsontext import as_object

HEALTH_S = 10
ATTACH_S = 3
NO_SDK = "the Codex SDK is not installed: install turnlog with its extra, as in `pip install '.[task]'`"


class Health(NamedTuple):
    state: Literal["running", "stopped", "unknown"]
    detail: str = ""  # why it is not running, in Codex's words
    version: str | None = None  # the daemon's
    cli_version: str | None = None


class Attachment(NamedTuple):
    possible: bool
    detail: str = ""  # why not


def has_sdk() -> bool:
    return importlib.util.find_spec("openai_codex") is not None


def health() -> Health:
    """Asks the `codex` on PATH. It starts no daemon, and needs no SDK."""
    try:
        command = _codex("app-server", "daemon", "version")
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=HEALTH_S)
    except (OSError, UserError) as error:
        return Health("unknown", f"cannot run codex: {error}")
    except subprocess.TimeoutExpired:
        return Health("unknown", f"`codex app-server daemon version` did not answer within {HEALTH_S} s")
    said = as_object(done.stdout.decode(errors="replace"))
    if not done.returncode and said.get("status") == "running":
        return Health("running", "", said.get("appServerVersion"), said.get("cliVersion"))
    errors = [line for line in done.stderr.decode(errors="replace").splitlines() if "rror: " in line[:7]]
    detail = str(said.get("status") or (errors[0][7:] if errors else f"exit status {done.returncode}"))
    return Health("stopped" if "status" in said or "failed to connect" in detail else "unknown", detail)


def attachment(seconds: float = ATTACH_S) -> Attachment:
    """Tries the SDK's handshake, for that long. A healthy daemon may never answer it."""
    if not has_sdk():
        return Attachment(False, NO_SDK)
    from .codex_client import Connection

    connection = Connection(proxy_command(), lambda *_: None)
    try:
        connection.open(seconds)
    except UserError as error:
        return Attachment(False, str(error))
    finally:
        connection.finish(0)
    return Attachment(True)


def proxy_command() -> list[str]:
    return server_command("proxy")


def server_command(*words: str) -> list[str]:
    """Runs `codex app-server` as `turnlog codex` would: behind the edge, unless it leads to the daemon."""
    return [sys.executable, "-P", "-m", "turnlog.sources.codex_server", *words]


def _codex(*words: str) -> list[str] | str:
    return command_line(["codex", *words]) if sys.platform == "win32" else ["codex", *words]
