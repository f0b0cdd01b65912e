"""Claude Code fires no hook when its user interrupts a turn or refuses a tool. Only its transcript tells."""

import contextlib
import os
import sys
import time
from datetime import datetime

from ..topics.jsontext import dig, loads, objects
from ..topics.liveness import SILENCE

MARK = "[Request interrupted by user"
POLL_S = 0.5


def wait(
    transcript: str, offset: int, note: str, version: int, since: float, pid: int | None
) -> float | None:
    """The Unix time of the interrupt. None once the note has changed, or the client is gone or silent."""
    heard = time.monotonic()
    with contextlib.suppress(OSError):
        while os.stat(note).st_mtime_ns == version and time.monotonic() - heard < SILENCE.total_seconds():
            if pid and sys.platform != "win32":
                os.kill(pid, 0)
            # A new session's file comes later, and so may the last lines of the turn before.
            with contextlib.suppress(FileNotFoundError), open(transcript, "rb") as file:
                file.seek(offset)
                while (line := file.readline()).endswith(b"\n"):
                    offset, heard = offset + len(line), time.monotonic()
                    if MARK.encode() in line and (at := _interrupted_at(line)) > since:
                        return at
            time.sleep(POLL_S)
    return None


def _interrupted_at(line: bytes) -> float:
    with contextlib.suppress(ValueError, RecursionError):
        row = loads(line)
        texts = (str(block.get("text")) for block in objects(dig(row, "message", "content")))
        if dig(row, "type") == "user" and any(text.startswith(MARK) for text in texts):
            return datetime.fromisoformat(str(row.get("timestamp"))).timestamp()
    return 0
