"""Finds the clients' files, tells whose they are, and reads them line by line."""

import codecs
import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

import zstandard

from ..topics.errors import UserError
from ..topics.jsontext import as_object, dig
from ..topics.records import Client
from .transcript_lines import CLAUDE_UNUSED, Json, parsed

SUFFIXES = (".jsonl", ".jsonl.zst")  # Codex compresses the rollouts that it has not used lately
ARCHIVE = "archived_sessions"
MAX_LINE_BYTES = 64 * 2**20
OPENING_LINES = 200  # a transcript shows what it is within these
# How lines begin. After a crash, a client appends to the half that it had written.
LINE_STARTS = (b'{"parentUuid":', b'{"timestamp":', b'{"type":"queue-operation"')
CLAUDE_META = {"parent": "parentAgentId", "type": "agentType", "call": "toolUseId"}
SIDE_THREADS = {"thread_title": "title", "memory_consolidation": "other"}


class Found(NamedTuple):
    path: str
    size: int
    modified: int  # in nanoseconds


class Header(NamedTuple):
    client: Client
    session: str  # for a subagent that names no root, empty
    thread: str | None
    about: dict[str, str]
    directory: str
    started: float  # for a fork, when it left its origin
    kin: list[str]  # the threads whose text it may hold


def usual_folders(environ: Mapping[str, str] = os.environ) -> list[Path]:
    claude = Path(environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
    codex = Path(environ.get("CODEX_HOME") or "~/.codex").expanduser()
    return [claude / "projects", codex / "sessions", codex / ARCHIVE]


def find(roots: Iterable[Path], problems: list[str]) -> dict[str, Found]:
    def note(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            problems.append(f"{error.filename}: {error.strerror}")

    paths: list[str] = []
    for root in map(os.path.realpath, roots):
        if os.path.isfile(root):
            paths.append(root)
            continue
        for folder, _, names in os.walk(root, onerror=note):
            paths += (os.path.join(folder, name) for name in names if name.endswith(SUFFIXES))
    return {found.path: found for found in map(look, paths) if found}


def look(path: str) -> Found | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return Found(path, status.st_size, status.st_mtime_ns) if status.st_size else None


def name_of(path: str) -> str:
    return os.path.basename(path).removesuffix(".zst")


def opened(path: str, offset: int = 0) -> BinaryIO:
    file = zstandard.open(path) if path.endswith(".zst") else open(path, "rb", buffering=0)  # noqa: SIM115
    file.seek(offset)
    return io.BufferedReader(file, 2**18)  # pyright: ignore[reportArgumentType]


def lines(file: BinaryIO) -> Iterator[tuple[bytes, list[Json]]]:
    """Each line with what it holds. It stops before one that is still being written."""
    while line := file.readline(MAX_LINE_BYTES):
        if len(line) == MAX_LINE_BYTES and not line.endswith(b"\n"):
            yield line, [{"type": f"longer than {MAX_LINE_BYTES // 2**20} MiB"}]
            while not line.endswith(b"\n") and (line := file.readline(MAX_LINE_BYTES)):
                yield line, []
        elif fields := parsed(line.removeprefix(codecs.BOM_UTF8)):
            yield line, [fields]
        elif not line.endswith(b"\n"):
            return
        elif line.removeprefix(codecs.BOM_UTF8).strip():
            whole = parsed(line[max(0, *map(line.rfind, LINE_STARTS)) :])
            yield line, [{"type": "that is not JSON"}, *filter(None, [whole])]
        else:
            yield line, []


def moment(timestamp: object) -> float | None:
    try:
        at = datetime.fromisoformat(timestamp)  # pyright: ignore[reportArgumentType]
    except (TypeError, ValueError):
        return None
    return at.replace(tzinfo=at.tzinfo or UTC).timestamp() if 1971 < at.year < 3000 else None


def identify(found: Found) -> Header | None:
    """None if it is no transcript, or none yet."""
    started, noted = None, 0.0
    with opened(found.path) as file:
        if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # pyright: ignore
            raise UserError("it is saved as UTF-16, and transcripts are UTF-8")
        rows, left = (row for _, each in lines(file) for row in each), OPENING_LINES
        while left and (row := next(rows, None)):
            left -= str(row.get("type")) not in CLAUDE_UNUSED
            # A fork in the terminal opens with a snapshot for each prompt of its origin, and for its own.
            noted = max(noted, moment(dig(row, "snapshot", "timestamp")) or 0)
            started = started or moment(row.get("timestamp"))
            at = started or found.modified / 1e9
            if row.get("type") == "session_meta":
                return _codex(as_object(row.get("payload")), at)
            if row.get("type") in ("user", "assistant") and row.get("uuid") and _text(row.get("sessionId")):
                if "forkedFrom" in row:  # `/branch` marks each copy
                    own = (moment(it.get("timestamp")) for it in rows if "forkedFrom" not in it)
                    noted = max(noted, next(filter(None, own), found.modified / 1e9))
                return _claude(found.path, row, max(at, noted))
    return None


def _claude(path: str, row: Json, started: float) -> Header:
    name, about = name_of(path).removesuffix(".jsonl"), {}
    agent = _text(row.get("agentId")) or (name.removeprefix("agent-") if name.startswith("agent-") else None)
    with contextlib.suppress(OSError):
        meta = parsed(Path(path).with_name(f"{name}.meta.json").read_bytes().removeprefix(codecs.BOM_UTF8))
        about = {ours: text for ours, theirs in CLAUDE_META.items() if (text := _text(dig(meta, theirs)))}
    return Header("claude-code", row["sessionId"], agent, about, _text(row.get("cwd")), started, [])


def _codex(meta: Json, started: float) -> Header | None:
    if not (own := _text(meta.get("id"))):
        return None
    # `source` is a word, or for a subagent an object that holds a word, {"other": word} or {kind: facts}.
    spawned = dig(meta, "source", "subagent") or dig(meta, "source", "subAgent")
    kind, facts = next(iter(as_object(spawned).items()), (spawned, None))
    parent = _text(meta.get("parent_thread_id") or dig(facts, "parent_thread_id"))
    kin = [name for name in (own, parent, _text(meta.get("forked_from_id"))) if name]
    about = {
        "parent": parent,
        "type": _text(dig(facts, "agent_role")) or _text(facts) or _text(kind),
        "name": _text(dig(facts, "agent_path")),
        "purpose": SIDE_THREADS.get(_text(meta.get("thread_source"))) or SIDE_THREADS.get(_text(kind)),
    }
    is_child, root = bool(spawned or parent), _text(meta.get("session_id"))
    session = (root if root != own else "") if is_child else own
    known = {name: text for name, text in about.items() if text}
    return Header("codex", session, own if is_child else None, known, _text(meta.get("cwd")), started, kin)


def turns(path: str) -> Iterator[str]:
    """The ids of a rollout's turns."""
    with opened(path) as file:
        for line in iter(lambda: file.readline(MAX_LINE_BYTES), b""):
            if b'"task_started"' in line[:200] and (turn := _text(dig(parsed(line), "payload", "turn_id"))):
                yield turn


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
