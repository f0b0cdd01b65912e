"""`turnlog demo`: a made-up session, or a whole team, in a scratch home. It needs no key and no network.

Run as a module, it is the session's client.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import httpx

from ..topics.errors import UserError
from ..topics.settings import Settings
from . import dashboard, output

Json = dict[str, Any]

MODEL = "claude-sonnet-4-6"
# What the client adds, what the model says, and the tool that it then calls.
SCRIPT: list[tuple[str, str, tuple[str, Json] | None]] = [
    (
        "An invoice for 3 x 19.99 comes to 59.94. Find out why.",
        "I will look at how totals are computed.",
        ("Read", {"file_path": "billing/invoice.py"}),
    ),
    (
        "def total_cents(price, quantity):\n    return int(price * 100) * quantity",
        "As a float, 19.99 * 100 is just under 1999, and int() cuts it off. It needs rounding.",
        ("Edit", {"file_path": "billing/invoice.py", "old_string": "int(", "new_string": "round("}),
    ),
    ("billing/invoice.py was updated.", "The invoice now comes to 59.97.", None),
    ("Do the tests still pass?", "Running them.", ("Bash", {"command": "pytest -q billing"})),
    ("14 passed in 0.31s", "Yes, all 14 pass.", None),
]


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--dashboard", action="store_true", help="open the dashboard on a synthetic team")
    dashboard.listening_arguments(parser, 0)


def run(_: Settings, args: Namespace) -> None:
    if args.dashboard:
        output.lines(["Making a synthetic team. Nothing of it is kept."])
        with team_demo() as scratch:
            return dashboard.serve(scratch, "127.0.0.1", args.port, not args.no_open, synthetic=True)
    from .commands import show

    with recorded_demo() as scratch:
        show(scratch, Namespace(session="latest", user=None, json=False, full=False, time_zone=None))
    return output.lines(
        [
            "",
            "That session was synthetic, and is not kept. Record your own: turnlog claude, turnlog codex",
            "To see a synthetic team in the browser: turnlog demo --dashboard",
        ]
    )


@contextlib.contextmanager
def team_demo() -> Iterator[Settings]:
    """A scratch home whose spool holds the team's records. Its user is the team's admin."""
    from ..sinks.queries.people import FILE
    from .access import enqueue
    from .demo_team import ADMIN, people_file, synthetic_team

    with tempfile.TemporaryDirectory() as home:
        settings = Settings({"TURNLOG_HOME": home, "TURNLOG_USER": ADMIN})
        settings.private_file(FILE).write_text(people_file(), "utf-8")
        enqueue(settings, synthetic_team(time.time()).items())
        yield settings


@contextlib.contextmanager
def recorded_demo() -> Iterator[Settings]:
    with tempfile.TemporaryDirectory() as home, HTTPServer(("127.0.0.1", 0), Provider) as provider:
        threading.Thread(target=provider.serve_forever, args=(0.02,), daemon=True).start()
        environ = {name: value for name, value in os.environ.items() if not name.startswith("TURNLOG_")} | {
            "TURNLOG_HOME": home,
            "TURNLOG_USER": "demo",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{provider.server_port}",
        }
        module = [sys.executable, "-P", "-m"]
        played = subprocess.run([*module, "turnlog.cli.main", "run", "--", *module, __name__], env=environ)
        provider.shutdown()
        if played.returncode:
            raise UserError(f"the demo's client exited with {played.returncode}")
        yield Settings(environ)


class Provider(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in _events(len(request["messages"]) // 2):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _content(step: int) -> list[Json]:
    _, text, tool = SCRIPT[step]
    calls = [{"type": "tool_use", "id": f"toolu_{step}", "name": tool[0], "input": tool[1]}] if tool else []
    return [{"type": "text", "text": text}, *calls]


def _events(step: int) -> Iterator[Json]:
    usage = {
        "input_tokens": 4,
        "cache_read_input_tokens": 11_000 + 400 * step if step else 0,
        "cache_creation_input_tokens": 400 if step else 11_400,
    }
    yield {
        "type": "message_start",
        "message": {"id": f"msg_{uuid.uuid4().hex}", "model": MODEL, "usage": usage},
    }
    for index, block in enumerate(content := _content(step)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": "tool_use" if len(content) > 1 else "end_turn"}
    yield {
        "type": "message_delta",
        "delta": ending,
        "usage": {"output_tokens": len(json.dumps(content)) // 3},
    }
    yield {"type": "message_stop"}


def _play() -> None:
    """Like a real agent, it sends its whole history with each request."""
    messages: list[Json] = []
    headers = {"user-agent": "demo/1", "anthropic-version": "2023-06-01"}
    with httpx.Client(base_url=os.environ["ANTHROPIC_BASE_URL"], headers=headers, trust_env=False) as client:
        for step, (added, _, _) in enumerate(SCRIPT):
            result = [{"type": "tool_result", "tool_use_id": f"toolu_{step - 1}", "content": added}]
            messages.append({"role": "user", "content": result if step and SCRIPT[step - 1][2] else added})
            body = {"model": MODEL, "messages": messages, "max_tokens": 1024, "stream": True}
            client.post("/v1/messages", json=body).raise_for_status()
            messages.append({"role": "assistant", "content": _content(step)})


if __name__ == "__main__":
    _play()
