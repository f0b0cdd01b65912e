"""`turnlog task`: one recorded Codex turn, and orders to it from other terminals."""

import contextlib
import math
import re
import signal
import sys
import threading
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..sources import codex_daemon, task_channel
from ..sources.waiting import Refusal
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output

Json = dict[str, Any]

VERSION = 1
EXIT_STATUS = {"timeout": 124, "interrupted": 130}  # by the error's code; any other is 1
ACKNOWLEDGE_S = 30
MAX_SECONDS = 10**6
THREAD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The options that go to the thread, by Codex's name for them.
OPTIONS = {
    "sandbox": "sandbox",
    "approvalPolicy": "ask_for_approval",
    "approvalsReviewer": "reviewer",
    "model": "model",
    "cwd": "cd",
}


def arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, about in {
        "start": "run a turn in a new session",
        "resume": "run another turn in a session",
        "steer": "add a prompt to a running turn",
        "interrupt": "stop a running turn",
    }.items():
        action = actions.add_parser(name, help=about, description=about)
        if name != "start":
            action.add_argument("session", help="an id, its start, or `latest`")
        if name != "interrupt":
            action.add_argument("prompt", help="`-` reads it from standard input")
        action.add_argument("--json", action="store_true", help="print JSON Lines, also for an error")
        (_turn_arguments if name in ("start", "resume") else _order_arguments)(action)


def _turn_arguments(parser: ArgumentParser) -> None:
    add, theirs = parser.add_argument, "default: Codex's own setting"
    add("-s", "--sandbox", choices=["read-only", "workspace-write", "danger-full-access"], help=theirs)
    add("-a", "--ask-for-approval", choices=["untrusted", "on-request", "never"], help=theirs)
    add("--reviewer", choices=["user", "auto_review"], help=f"who approves; {theirs}, else the user")
    add("-m", "--model", help=theirs)
    add("-C", "--cd", type=_folder, metavar="DIR", help="where Codex works")
    add("--timeout", type=_seconds, metavar="S", help="interrupt the turn after this long")
    add("--daemon", action="store_true", help="use Codex's shared daemon, if the SDK can attach to it")


def _order_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--turn", metavar="ID", help="fail unless this turn is the one that runs")
    about = "the wait for the acknowledgement, which stops nothing; default: %(default)s"
    parser.add_argument("--timeout", type=_seconds, default=ACKNOWLEDGE_S, metavar="S", help=about)


def run(settings: Settings, args: Namespace) -> int:
    try:
        result = (_turn if args.action in ("start", "resume") else _order)(settings, args)
    except UserError as error:
        code = error.code if isinstance(error, Refusal) else "invalid"
        result = {"status": "failed", "error": {"code": code, "message": str(error)}}
    if args.json:
        output.json_lines([{"version": VERSION, "type": "task.result"} | result])
    elif result["status"] == "acknowledged":
        output.lines([f"Turn {result['turn_id']} acknowledged the {args.action}."])
    elif result.get("answer"):
        output.lines(result["answer"].replace("\r\n", "\n").split("\n"))
    if not (failure := result["error"]):
        return 0
    _tell(f"turnlog: {failure['message']}")
    return EXIT_STATUS.get(failure["code"], 1)


def _order(settings: Settings, args: Namespace) -> Json:
    prompt = _prompt(args.prompt) if args.action == "steer" else None
    order = {"action": args.action, "turn": args.turn, "prompt": prompt}
    answer = task_channel.send(settings, _name(args), order, args.timeout)
    return answer | {"status": "acknowledged", "error": None}


def _turn(settings: Settings, args: Namespace) -> Json:
    prompt = _prompt(args.prompt)
    session = _session(settings, _name(args)) if args.action == "resume" else None
    if not codex_daemon.has_sdk():
        raise Refusal("no_sdk", codex_daemon.NO_SDK)
    from ..sources.task import Task, Wish

    options = {theirs: value for theirs, ours in OPTIONS.items() if (value := getattr(args, ours))}
    task = Task(settings, Wish(prompt, session, options, args.timeout, args.daemon), Terminal(args.json))
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: task.interrupt())
    return task.run()


def _name(args: Namespace) -> str:
    if not args.session:  # an unset variable must not choose a session
        raise UserError("the session's id is empty")
    return args.session


def _session(settings: Settings, name: str) -> str:
    """A whole id needs no tables, and may be of a session that was never recorded."""
    if THREAD_ID.fullmatch(name):
        return name
    from ..sinks import queries
    from .access import tables

    with tables(settings) as db:
        session = queries.find_session(db, name, settings.user)
    if session["client"] != "codex":
        raise UserError(f"session {session['id']} is not one of Codex")
    return session["id"]


def _prompt(word: str) -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if word == "-" else word.encode().decode()
    except UnicodeError:
        raise UserError("the prompt is not UTF-8") from None
    if not text.strip():
        raise UserError("the prompt is empty")
    return text.replace("\r\n", "\n").rstrip("\n") if word == "-" else text


class Terminal:
    """The person who runs the task. Only the result goes to stdout."""

    def __init__(self, as_json: bool) -> None:
        self.can_answer = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
        self._as_json = as_json
        self._lock = threading.Lock()
        self._waiting: Callable[[bool], object] | None = None

    def started(self, session: str, turn: str) -> None:
        if not self._as_json:
            return _tell(f"Session {session}, turn {turn}")
        with contextlib.suppress(OSError):  # a reader that has gone does not end the turn
            output.json_lines(
                [{"version": VERSION, "type": "task.started", "session_id": session, "turn_id": turn}]
            )
        return None

    def tell(self, *lines: str) -> None:
        _tell(*lines)

    def ask(self, lines: list[str], answered: Callable[[bool], object]) -> None:
        with self._lock:
            _drop_typed_ahead()
            _tell(*lines, "Allow it? [y/N] ", end="")
            if not self._waiting:
                threading.Thread(target=self._read, daemon=True).start()
            self._waiting = answered

    def _read(self) -> None:
        line = b""
        # Unbuffered: a buffer would keep lines for the next question, and its lock would block the exit.
        with contextlib.suppress(OSError), open(sys.stdin.fileno(), "rb", 0, closefd=False) as keys:
            line = keys.readline()
        with self._lock:
            answered, self._waiting = self._waiting, None
        if answered:
            answered(line.strip().lower() in (b"y", b"yes"))


def _drop_typed_ahead() -> None:
    """A yes that was typed before the question is not its answer."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        with contextlib.suppress(termios.error):
            termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _tell(*lines: str, end: str = "\n") -> None:
    if lines and sys.stderr:
        with contextlib.suppress(OSError):  # the terminal may have hung up
            print(*map(output.safe, lines), sep="\n", end=end, file=sys.stderr, flush=True)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(seconds := float(text)) and 0 < seconds <= MAX_SECONDS:
            return seconds
    raise ArgumentTypeError(f"must be a number of seconds, above 0 and up to {MAX_SECONDS}")


def _folder(text: str) -> str:
    if not Path(text).is_dir():
        raise ArgumentTypeError(f"{text!r} is not a directory")
    return str(Path(text).resolve())
