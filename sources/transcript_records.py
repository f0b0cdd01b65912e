"""Turns the new lines of one file into raw records, as far as privacy allows."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, groupby
from typing import NamedTuple

import xxhash
import zstandard

from ..proxy_edge import lineage
from ..proxy_edge.privacy import Level
from ..proxy_edge.sessions import storable
from ..topics.jsontext import objects
from ..topics.records import Signal, Transcript
from . import transcript_files as files
from .bookmarks import Bookmark
from .outlet import Outlet
from .transcript_files import Header
from .transcript_lines import DIALECTS, Json, encoded

RECORD_BYTES = 2**20  # of the file
RECORD_S = 3600  # retention and `forget` go by a record's time, so it must hold for all its lines
# Stands for the text before a record. Without it, any short answer would match that of a private session.
UNREAD: Json = {"role": "user", "content": "\0"}


class Piece(NamedTuple):
    messages: list[bytes]
    mark: Bookmark  # after it
    read: int  # bytes


def pieces(outlet: Outlet, mark: Bookmark) -> Iterator[Piece]:
    header = mark.header
    assert header
    trim, mark = DIALECTS[header.client].trimmed, replace(mark)
    if not mark.offset or _line_before(mark) != tuple(mark.last_line):
        mark.offset, mark.session, mark.directory = 0, header.session, header.directory
        mark.at = header.started
    kept: list[tuple[float, Json]] = []
    start, last, opening = mark.offset, b"", not mark.offset

    def piece() -> Piece:
        mark.last_line = _digest(last) if last else mark.last_line
        messages = _messages(outlet, header, mark, kept, bool(start))
        return Piece(messages, replace(mark), mark.offset - start)

    with files.opened(mark.path, mark.offset) as file:
        for text, rows in files.lines(file):
            for line in filter(None, map(trim, rows)):
                session = line.session if isinstance(line.session, str) else mark.session
                directory = line.directory if isinstance(line.directory, str) else mark.directory
                at = files.moment(line.timestamp) or mark.at
                if opening and "uuid" in line.fields:
                    kept, opening = _before_copy(kept, at) if at < header.started else kept, False
                moved = session != mark.session or directory != mark.directory
                if kept and (moved or mark.offset - start > RECORD_BYTES or at - kept[0][0] > RECORD_S):
                    yield piece()
                    kept, start = [], mark.offset
                mark.session, mark.directory, mark.at = session, directory, at
                kept.append((at, line.fields))
            mark.offset, last = mark.offset + len(text), text
    yield piece()


def look_ahead(outlet: Outlet, mark: Bookmark, modified: float) -> None:
    """A subagent's answer goes to its parent, whose file is read first. So this comes before both."""
    if not (header := mark.header) or not header.thread:
        return
    since, first, was_paused = mark.at or header.started, math.inf, outlet.privacy.was_paused
    if outlet.exclusion.covers(header.directory):
        first = since
    elif was_paused(since, modified):
        with contextlib.suppress(OSError, zstandard.ZstdError), files.opened(mark.path, mark.offset) as file:
            times = (files.moment(row.get("timestamp")) for _, rows in files.lines(file) for row in rows)
            first = next((at for at in times if at and was_paused(at, at)), first)
    session = storable(header.session or header.about.get("parent", header.thread))
    if first < outlet.private_from.get(session, math.inf):
        outlet.private_from[session] = first


def news(outlet: Outlet, mark: Bookmark, name: str, at: float) -> list[bytes]:
    """What became of a session's file."""
    assert mark.header
    session = storable(mark.session)
    if outlet.exclusion.covers(mark.directory) or outlet.privacy.level(session) == "nothing":
        return []
    signal = Signal(
        provenance=outlet.provenance(mark.directory),
        started_at=datetime.fromtimestamp(at, UTC),
        source="transcript",
        client=mark.header.client,
        name=name,
    )
    return outlet.messages(session, signal, b"{}", *outlet.next_id())


def _before_copy(timed: list[tuple[float, Json]], at: float) -> list[tuple[float, Json]]:
    """A fork's file opens with notes. Its title is as private as the copy, and its prompt comes again."""
    return [(at, line) for _, line in timed if line.get("type") != "queue-operation"]


def _messages(
    outlet: Outlet, header: Header, mark: Bookmark, timed: list[tuple[float, Json]], continues: bool
) -> list[bytes]:
    messages, session, dialect = [], storable(mark.session), DIALECTS[header.client]
    for level, at, lines in _by_level(outlet, header, session, mark.directory, timed, continues):
        if level == "usage_only":
            lines = list(filter(None, map(dialect.bare, lines)))
        if level == "nothing" or not lines:
            continue
        name = storable(files.name_of(mark.path))
        body = outlet.redactor.body(encoded(lines)).clean
        # Named by its content, so that the archive knows it again whichever home imports it.
        stream = xxhash.xxh3_128_hexdigest(f"{session} {name} {mark.offset} ".encode() + body)
        about = {
            key: outlet.clean(text) for key, text in header.about.items() if level == "full" or key != "name"
        }
        record = Transcript(
            provenance=outlet.provenance(mark.directory).model_copy(update={"launch_id": stream}),
            started_at=datetime.fromtimestamp(at, UTC),
            client=header.client,
            file=name,
            thread=header.thread and storable(header.thread),
            about=about,
            usage_only=level == "usage_only",
        )
        messages += outlet.messages(session, record, body, stream, 0)
    return messages


def _by_level(
    outlet: Outlet,
    header: Header,
    session: str,
    directory: str,
    timed: list[tuple[float, Json]],
    continues: bool,
) -> Iterator[tuple[Level, float, list[Json]]]:
    """Runs of lines. Those from a pause are left out, and what follows them is usage-only."""
    privacy, times = outlet.privacy, [at for at, _ in timed]
    excluded, private_from = outlet.exclusion.covers(directory), outlet.private_from.get(session, math.inf)
    may_be_paused = times and not excluded and privacy.was_paused(min(times), max(times))

    def standing(pair: tuple[float, Json]) -> tuple[bool, bool]:
        at = pair[0]
        return excluded or bool(may_be_paused and privacy.was_paused(at, at)), at >= private_from

    for (private, restricted), group in groupby(timed, standing):
        run = list(group)
        at, lines = run[0][0], [line for _, line in run]
        if restricted:
            privacy.restrict([session])
        history = objects([DIALECTS[header.client].message(line) for line in lines])
        rows = [uuid for line in lines if "message" in line and isinstance(uuid := line.get("uuid"), str)]
        marks = chain(header.kin, rows, lineage.carried_in([UNREAD] * continues + history))
        level = "nothing" if private else privacy.level(session, marks)
        if level != "full":
            privacy.restrict([session])  # first, so that it holds whatever the content does
            privacy.restrict(chain(header.kin[:1], rows, lineage.left_in(history)))
        yield level, at, lines


def _line_before(mark: Bookmark) -> tuple[int, int]:
    with files.opened(mark.path, mark.offset - mark.last_line[0]) as file:
        return _digest(file.read(mark.last_line[0]))


def _digest(line: bytes) -> tuple[int, int]:
    return len(line), xxhash.xxh3_64_intdigest(line)
