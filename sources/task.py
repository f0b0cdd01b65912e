"""Runs one Codex turn to its end. One loop takes the server's messages, signals and a person's answers."""

import contextlib
import os
import queue
import shutil
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ..topics.jsontext import as_object, dig
from ..topics.settings import SECRET_VARIABLES, Settings
from . import codex_daemon, task_channel
from .codex_client import ANSWER_S, Connection
from .notifications import ANSWERED, OPENED, Family, changed_paths
from .task_approvals import KINDS, describe
from .task_recording import Recording
from .waiting import Refusal, in_background

Json = dict[str, Any]

STOP_S = 10  # for an interrupted turn to end
EXIT_S = 30  # for the server to end, and its edge to write what it holds
READ_S = 5
TICK_S = 0.2  # a signal's handler runs only between waits
NOTICE = "turnlog: "


@dataclass
class Wish:
    prompt: str
    session: str | None  # to resume
    options: Json  # of the thread. One that is left out is Codex's to choose
    timeout: float | None = None
    daemon: bool = False


class Person(Protocol):
    can_answer: bool

    def started(self, session: str, turn: str) -> None: ...
    def tell(self, *lines: str) -> None: ...
    def ask(self, lines: list[str], answered: Callable[[bool], object]) -> None:
        """Returns at once. A new question replaces one that has no answer yet."""


class Task:
    def __init__(self, settings: Settings, wish: Wish, person: Person) -> None:
        self._settings, self._wish, self._person = settings, wish, person
        self._steps: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._session, self._turn = wish.session, None
        self._recording: Recording | None = None
        self._running = threading.Event()  # before that, Codex can neither steer nor interrupt the turn
        self._ending: Json | None = None
        self._stop: Refusal | None = None  # why the turn was told to stop
        self._deadline = float("inf")
        self._answer: str | None = None
        self._changes: dict[Any, Any] = {}  # by item: a request to change files does not name them
        self._asked: deque[Json] = deque()
        self._declined = 0
        self._attached = False

    def run(self) -> Json:
        self._attached = self._wish.daemon and self._can_attach()
        command = codex_daemon.proxy_command() if self._attached else codex_daemon.server_command()
        hidden = {name: "" for name in SECRET_VARIABLES if name in os.environ}
        self._codex = Connection(command, self._hear, _environment() | hidden)
        with contextlib.ExitStack() as ownership:
            error = None
            try:
                self._begin(ownership)
                while self._ending is None:
                    self._step()
            except Refusal as refusal:
                error = refusal
            except KeyboardInterrupt:
                error = Refusal("interrupted", "the task was interrupted")
            finally:
                self._ending = self._ending or {}
                last_words = self._finish()
        return self._result(error, last_words)

    def interrupt(self) -> None:
        """For a signal's handler. Before there is a turn, and at the second signal, it gives up at once."""
        if self._ending is None:
            if self._stop or not self._turn:
                raise KeyboardInterrupt
            self._steps.put(partial(self._halt, Refusal("interrupted", "the turn was interrupted")))

    def _can_attach(self) -> bool:
        if (health := codex_daemon.health()).state != "running":
            cause = f"the daemon is not running ({health.detail})"
        elif not (attachment := codex_daemon.attachment()).possible:
            cause = f"the daemon is healthy, but the SDK cannot attach to it ({attachment.detail})"
        else:
            return True
        self._person.tell(f"{NOTICE}{cause}; launching Codex directly")
        return False

    def _begin(self, ownership: contextlib.ExitStack) -> None:
        codex, resumed, options = self._codex, self._wish.session, self._wish.options
        if resumed:
            self._own(ownership, resumed)
        codex.open()
        if "approvalsReviewer" not in options:  # or Codex may have a model approve, though nobody chose that
            config = codex.ask("config/read", {"cwd": options.get("cwd") or os.getcwd()})
            options = options | {"approvalsReviewer": dig(config, "config", "approvals_reviewer") or "user"}
        at = time.time()
        if resumed:
            opened = codex.ask("thread/resume", {"threadId": resumed, **options})
        else:
            opened = codex.ask("thread/start", {"cwd": os.getcwd(), **options})
        thread = opened["thread"]
        if parent := thread.get("parentThreadId"):
            raise Refusal("subagent", f"{thread['id']} is a subagent; resume its session, {parent}")
        self._session = thread["id"]
        self._recording = Recording(self._settings, Family(thread, self._read_thread), opened["cwd"])
        self._recording.note(at, OPENED, opened | {"resumed": bool(resumed)})
        if not resumed:
            self._own(ownership, thread["id"])
        self._turn = codex.ask("turn/start", self._saying(self._wish.prompt))["turn"]["id"]
        if self._wish.timeout:
            self._deadline = time.monotonic() + self._wish.timeout

    def _own(self, ownership: contextlib.ExitStack, session: str) -> None:
        try:
            ownership.enter_context(task_channel.owning(self._settings, session, self._obey))
        except (OSError, sqlite3.Error) as error:
            self._person.tell(f"{NOTICE}no other terminal can steer or interrupt this task: {error}")

    def _saying(self, text: str) -> Json:
        return {"threadId": self._session, "input": [{"type": "text", "text": text}]}

    def _read_thread(self, thread: str) -> Json:
        try:
            return as_object(self._codex.ask("thread/read", {"threadId": thread}, READ_S).get("thread"))
        except Refusal:
            return {}

    def _step(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._steps.get(timeout=TICK_S)()
        if self._ending is None and time.monotonic() > self._deadline:
            if self._stop:
                raise Refusal(self._stop.code, f"{self._stop}, and Codex did not confirm that it stopped")
            self._halt(Refusal("timeout", f"the turn was interrupted after {self._wish.timeout:g} s"))

    def _halt(self, why: Refusal) -> None:
        if not self._stop:
            self._stop, self._deadline = why, time.monotonic() + STOP_S
            in_background(lambda: self._obey({"action": "interrupt"}))

    def _obey(self, order: Json) -> Json:
        """On a thread of its own. Codex is told the turn, so that no other one is touched."""
        if not self._running.wait(ANSWER_S) or self._ending is not None:
            raise Refusal("turn_over", "the task's turn is over")
        if order.get("turn") not in (None, self._turn):
            raise Refusal("turn_over", f"turn {order['turn']} is not running; turn {self._turn} is")
        if order["action"] == "steer":
            self._codex.ask("turn/steer", self._saying(order["prompt"]) | {"expectedTurnId": self._turn})
        else:
            self._codex.ask("turn/interrupt", {"threadId": self._session, "turnId": self._turn})
        return {"session_id": self._session, "turn_id": self._turn}

    def _hear(self, at: float, message: Json | None) -> None:
        self._steps.put(partial(self._take, at, message))

    def _take(self, at: float, message: Json | None) -> None:
        if message is None:
            raise Refusal("codex_exited", "Codex ended during the turn")
        assert self._recording and self._session
        method, params = str(message["method"]), as_object(message.get("params"))
        if "id" in message and (changes := self._changes.pop(params.get("itemId"), None)):
            params = params | {"changes": changes, "paths": changed_paths(changes)}
        self._recording.note(at, method, params)
        item, turn = as_object(params.get("item")), as_object(params.get("turn"))
        ours = params.get("threadId") == self._session and self._turn in (
            turn.get("id"),
            params.get("turnId"),
        )
        if "id" in message:
            self._requested(message | {"params": params})
        elif method == "serverRequest/resolved":
            self._withdrawn(params.get("requestId"))
        elif method == "item/started" and item.get("type") == "fileChange":
            self._changes[item.get("id")] = item.get("changes")
        elif ours and method == "item/completed" and item.get("type") == "agentMessage":
            self._answer = item.get("text")
        elif ours and method == "error" and params.get("willRetry"):
            self._person.tell(f"codex: {dig(params, 'error', 'message')}")
        elif ours and method == "turn/started":
            self._running.set()
            self._person.started(self._session, turn["id"])
        elif ours and method == "turn/completed":
            self._ending = turn

    def _requested(self, request: Json) -> None:
        if not (kind := KINDS.get(request["method"])):
            self._codex.reply(request, None)
        elif kind.yes and self._person.can_answer:
            self._asked.append(request)
            if len(self._asked) == 1:
                self._ask_next()
        else:
            why = "there is no terminal to ask" if kind.yes else "a task answers only yes or no"
            self._person.tell(
                *describe(request["method"], request["params"]), f"{NOTICE}declined, because {why}"
            )
            self._decide(request, False, "turnlog")

    def _ask_next(self) -> None:
        if self._asked:
            request = self._asked[0]
            answered = partial(self._answered, request)
            self._person.ask(
                describe(request["method"], request["params"]),
                lambda yes: self._steps.put(partial(answered, yes)),
            )

    def _answered(self, request: Json, yes: bool) -> None:
        if self._asked and self._asked[0] is request:  # or Codex has withdrawn it
            self._decide(self._asked.popleft(), yes, "user")
            self._ask_next()

    def _withdrawn(self, request_id: object) -> None:
        for place, request in enumerate(list(self._asked)):
            if request["id"] == request_id:
                del self._asked[place]
                self._settled(request, "withdrawn", "codex")
                if not place:
                    self._person.tell("", f"{NOTICE}Codex has withdrawn that request")
                    self._ask_next()

    def _decide(self, request: Json, yes: bool, by: str) -> None:
        kind = KINDS[request["method"]]
        self._declined += not yes
        self._settled(request, "accepted" if yes else "declined", by)
        self._codex.reply(request, kind.yes(request["params"]) if yes and kind.yes else kind.no)

    def _settled(self, request: Json, decision: str, by: str) -> None:
        if self._recording:
            self._recording.note(time.time(), ANSWERED, request["params"] | {"decision": decision, "by": by})

    def _finish(self) -> list[str]:
        """Returns what the server last wrote to stderr."""
        self._running.set()
        for request in self._asked:
            self._settled(request, "withdrawn", "codex")
        if self._recording:
            self._recording.drain()  # it may have to ask the server about a thread
        said = self._codex.finish(EXIT_S if self._turn else READ_S)
        notices = [line for line in said if line.startswith(NOTICE)]
        unrouted = self._attached or any("not recording" in line for line in notices)
        if not self._attached:
            self._person.tell(*notices)
        if self._recording:
            self._recording.close(from_rollouts=unrouted)
            if trouble := self._recording.trouble:
                self._person.tell(f"{NOTICE}the task's record is incomplete: {trouble}")
            elif unrouted:
                self._person.tell(f"{NOTICE}the turn ran outside the edge, so its transcript was imported")
        return [line for line in said if line.strip() and line not in notices]

    def _result(self, error: Refusal | None, last_words: list[str]) -> Json:
        status = dig(self._ending, "status") or "failed"
        if error and error.code == "codex_exited" and last_words:
            error = Refusal(error.code, f"{error}: {' '.join(last_words[-3:])}")
        elif error and error.code in ("interrupted", "timeout"):
            status = "interrupted"
        elif status == "interrupted":
            error = self._stop or Refusal("interrupted", "the turn was interrupted")
        elif status != "completed" and not error:
            error = Refusal("turn_failed", f"the turn failed: {dig(self._ending, 'error', 'message')}")
        return {
            "session_id": self._session,
            "turn_id": self._turn,
            "status": status,
            "answer": self._answer,
            "declined": self._declined,
            "error": error and {"code": error.code, "message": str(error)},
        }


def _environment() -> dict[str, str]:
    """What the server needs beside this process's variables: the SDK's Codex, if the user has none."""
    if shutil.which("codex"):
        return {}
    try:
        from codex_cli_bin import bundled_codex_path  # pyright: ignore[reportMissingImports]
    except ImportError:
        raise Refusal("no_codex", "there is no `codex` on PATH") from None
    return {"PATH": os.pathsep.join([*os.get_exec_path(), str(bundled_codex_path().parent)])}
