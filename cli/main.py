"""Parses the command line. Each command imports what it needs, so that a launch starts at once."""

import argparse
import contextlib
import gc
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Container
from datetime import UTC, datetime
from importlib import import_module
from types import ModuleType

from ..topics import VERSION
from ..topics.errors import UserError
from ..topics.settings import Settings

# Python's collection after every 700 objects costs the stages a fifth of their time. Full ones must still
# come as often: an evicted session is a cycle.
GC_THRESHOLDS = 100_000, 1, 1
# glibc maps fresh pages for any block that is larger than the largest it has freed. Each request body is.
LARGEST_REUSED_BYTES = 8 * 2**20
TABLES = "sessions threads items calls events launches preambles drift dead_letters har".split()
# Where a command's function is, unless it is in `commands`.
MODULES = {
    **dict.fromkeys(("pause", "resume", "flush"), "laptop"),
    **dict.fromkeys(("status", "dead"), "health"),
    "replay": "replay",
    "forget": "forget",
}
# Commands whose module has `arguments(parser)` and `run(settings, args)`: that module, and what they do.
APART = {
    "dashboard": ("dashboard", "serve the dashboard, on loopback or for a team"),
    "demo": ("demo", "show a synthetic session, or a synthetic team in the dashboard"),
    "usage": ("usage", "total tokens and cost"),
    "sessions": ("sessions", "list the latest sessions, with their state"),
    "search": ("search", "find text in any session"),
    "prompts": ("prompts", "list, show or compare versions of system prompts and tool sets"),
    "cache": ("cache", "list cache misses, with their cause and cost"),
    "budgets": ("budgets", "show how much of each budget is spent"),
    "completion": ("completion", "print a script that completes turnlog's commands in a shell"),
    "import": ("importing", "record the transcripts that Claude Code and Codex keep"),
    "hooks": ("hooks", "install or remove the hooks that report a session's state"),
    "task": ("task", "run, steer or interrupt a recorded Codex turn"),
    "events": ("events", "print or follow what happens in sessions"),
    "doctor": ("doctor", "check the clients and every part of turnlog, and say what to fix"),
    "export parquet": ("parquet", "keep a folder of Parquet files equal to the tables"),
    "analyst": ("analyst", "let a PostgreSQL role read everything but conversation text"),
    "invite": ("invite", "make one laptop's credential for the team's Kafka"),
    "revoke": ("revoke", "end a laptop's credential, or all of a user's"),
    "join": ("join", "capture this laptop for a team, given its invitation"),
    "uninstall": ("uninstall", "undo `join`, and remove the hooks and background processes"),
    "partitions": ("partitions", "show or raise the number of the raw topic's partitions"),
    "fixture": ("fixture", "write a session's structure, without its content, for a bug report"),
}


def tune_memory() -> None:
    gc.set_threshold(*GC_THRESHOLDS)
    bytes(LARGEST_REUSED_BYTES)


def main() -> None:
    tune_memory()
    try:
        sys.exit(_run(sys.argv[1:]))
    except (UserError, sqlite3.DatabaseError, OSError) as error:
        if isinstance(error, BrokenPipeError):  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        from .output import safe

        print(safe(f"turnlog: {error}"), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def program() -> None:
    """`main` as a process of its own."""
    try:
        main()
    except SystemExit as end:
        gc.freeze()  # or Python looks through all objects once more as it exits
        if threading.active_count() == 1:
            raise
        # A thread may be loading certificates. OpenSSL's exit handler would then crash the process.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(int(end.code or 0))


def _run(words: list[str]) -> int:
    match words:  # a child's words are never parsed: even --help is its own
        case ["claude" | "codex" as client, *child] | ["run" as client, "--", *child]:
            pass
        case ["run" as client, *child] if child[:1] not in (["-h"], ["--help"]):
            pass
        case _:
            if (pair := " ".join(words[:2])) in APART:
                words = [pair, *words[2:]]
            args = _parser(words[:1]).parse_args(words)
            if args.command in APART:
                module = _module_of(args.command)  # `doctor` must run on broken settings too
                return module.run(getattr(module, "load_settings", Settings)(), args) or 0
            module = import_module(f".{MODULES.get(args.command, 'commands')}", __package__)
            return getattr(module, args.command)(Settings(), args) or 0
    from ..proxy_edge.launch import launch

    return launch(Settings(), client, child)


def _module_of(command: str) -> ModuleType:
    return import_module(f".{APART[command][0]}", __package__)


def parser_for_completion() -> argparse.ArgumentParser:
    """A shell completes one word at a time, so a command of two is left out."""
    return _parser(APART, [name for name in APART if " " in name])


def _parser(wanted: Container[str], left_out: Container[str] = ()) -> argparse.ArgumentParser:
    """Of the commands that are apart, only those that are wanted get their arguments."""
    parser = argparse.ArgumentParser(
        prog="turnlog", description="Records what coding agents say to model providers, and what it costs."
    )
    parser.add_argument("--version", action="version", version=f"turnlog {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, about: str, *shared: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=about)
        if "user" in shared:
            added.add_argument("--user", help="only this user's rows")
        if "json" in shared:
            added.add_argument("--json", action="store_true", help="print JSON Lines")
        return added

    command("claude", "run Claude Code, recorded; all arguments are its own")
    command("codex", "run Codex, recorded; all arguments are its own")
    command("run", "run any command, recorded").usage = "turnlog run -- COMMAND..."
    edge = command("edge", "run the edge alone, on loopback")
    edge.add_argument("--port", type=_number(0, 65535), default=8787, help="default: %(default)s")
    show = command("show", "print one session, turn by turn", "user", "json")
    show.add_argument("session", nargs="?", default="latest", help="an id, its start, or `latest`")
    show.add_argument("--full", action="store_true", help="add injected context and ids, and shorten nothing")
    show.add_argument("--time-zone", "--tz", metavar="ZONE", help="such as Asia/Kolkata; default: UTC")
    context = command("context", "break one call's input down by message", "user", "json")
    context.add_argument("call", help="a response id, as `show --full` prints it")
    export = command("export", "print a table as JSON Lines, or the raw exchanges as HAR", "user")
    export.add_argument("table", choices=TABLES)
    flush = command("flush", "ship the spool to Kafka or, with no broker, process it")
    flush.add_argument(
        "--timeout", type=_number(0, 10**6), default=60, metavar="S", help="for Kafka; default: %(default)s"
    )
    command("pause", "stop recording on this machine, also in running launches")
    command("resume", "record again; sessions used during the pause stay usage-only")
    command("status", "show the spool, consumer lag, gaps, dead letters and drift", "json")
    dead = command("dead", "list the records that could not be processed, or retry them", "user", "json")
    dead.add_argument("action", nargs="?", choices=["retry"])
    dead.add_argument("ids", nargs="*", metavar="ID", help="default: all")
    replay = command("replay", "process all history again, beside the live rows", "json")
    replay.add_argument("action", nargs="?", choices=["diff", "promote", "undo", "discard"])
    forget = command("forget", "erase a session or a user for good", "user")
    forget.add_argument("what", choices=["session", "user"])
    forget.add_argument("name", help="a session's id or its start, or a user")
    forget.add_argument("--yes", action="store_true", help="do not ask")
    command("worker", "run the team's agents, creating missing topics and tables")
    prices = command("prices", "download the current price table")
    prices.add_argument("action", choices=["refresh"])
    prices.add_argument("--url", help="a mirror of the genai-prices table")
    for name, (_, about) in APART.items():
        if name in left_out:
            continue
        added = command(name, about)
        if name in wanted:
            _module_of(name).arguments(added)
    return parser


def moment(text: str) -> datetime:
    try:
        at = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 2027-01-31 or 2027-01-31T09:00+01:00"
        ) from None
    return at if at.tzinfo else at.replace(tzinfo=UTC)


def _number(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return number


if __name__ == "__main__":
    program()
