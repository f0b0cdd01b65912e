"""Asks a client about itself, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any

from ..proxy_edge.windows import command_line
from ..topics import VERSION
from ..topics.errors import UserError
from ..topics.jsontext import as_object, dumps

LIMIT_S = 15
# Or the server would download plugins, and wait at its exit to report usage.
QUIET = ("-c", "features.plugins=false", "-c", "analytics.enabled=false")

Json = dict[str, Any]


@contextlib.contextmanager
def _running(*words: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Its input and output. At the time limit it is killed, which ends the output."""
    process = subprocess.Popen(
        command_line(list(words)) if sys.platform == "win32" else words,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # it can quote a line of a file that holds keys
        start_new_session=True,
    )
    assert process.stdin and process.stdout

    def kill() -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                process.kill()
            else:  # npm's launcher has the real program as its child
                os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(LIMIT_S, kill)
    timer.daemon = True
    timer.start()
    try:
        with contextlib.suppress(BrokenPipeError), process:
            yield process.stdin, process.stdout
    finally:
        timer.cancel()


def printed(*words: str) -> str:
    with _running(*words) as (asking, answers):
        asking.close()
        return answers.read().decode(errors="replace")


def app_server(requests: Json) -> dict[str, Json]:
    """The replies that came, by method. The server is a private one, and ends with its input."""
    replies: dict[str, Json] = {}
    with _running("codex", *QUIET, "app-server") as (asking, answers):

        def send(*messages: Json) -> None:
            asking.write("".join(f"{dumps(each)}\n" for each in messages).encode())
            asking.flush()

        hello = {"clientInfo": {"name": "turnlog", "version": VERSION}}
        send({"id": "initialize", "method": "initialize", "params": hello})
        for line in answers:
            reply = as_object(line.decode(errors="replace"))
            if "method" in reply or not isinstance(name := reply.get("id"), str):
                continue
            replies[name] = reply
            if name == "initialize":
                asked = ({"id": each, "method": each, "params": given} for each, given in requests.items())
                send({"method": "initialized"}, *asked)
            if replies.keys() >= requests.keys():
                break
    if "result" not in replies.get("initialize", {}):
        raise UserError(f"`codex app-server` ended, or gave no answer within {LIMIT_S} s")
    return replies
