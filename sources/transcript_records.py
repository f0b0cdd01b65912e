"""Turns the new lines of one file into raw records, as far as privacy allows."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

import xxhash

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
    start, last = mark.offset, b""

    def piece() -> Piece:
        mark.last_line = _digest(last) if last else mark.last_line
        return Piece(_messages(outlet, header, mark, kept), replace(mark), mark.offset - start)

    with files.opened(mark.path, mark.offset) as file:
        for text, rows in files.lines(file):
            for line in filter(None, map(trim, rows)):
                session = line.session if isinstance(line.session, str) else mark.session
                directory = line.directory if isinstance(line.directory, str) else mark.directory
                at = files.moment(line.timestamp) or mark.at
                moved = session != mark.session or directory != mark.directory
                if kept and (moved or mark.offset - start > RECORD_BYTES or at - kept[0][0] > RECORD_S):
                    yield piece()
                    kept, start = [], mark.offset
                mark.session, mark.directory, mark.at = session, directory, at
                kept.append((at, line.fields))
            mark.offset, last = mark.offset + len(text), text
    yield piece()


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


def _messages(outlet: Outlet, header: Header, mark: Bookmark, timed: list[tuple[float, Json]]) -> list[bytes]:
    messages, session, dialect = [], storable(mark.session), DIALECTS[header.client]
    for level, at, lines in _by_level(outlet, header, session, mark.directory, timed):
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
    outlet: Outlet, header: Header, session: str, directory: str, timed: list[tuple[float, Json]]
) -> Iterator[tuple[Level, float, list[Json]]]:
    """Runs of lines. Those from a pause are left out, and what follows them is usage-only."""
    privacy, times = outlet.privacy, [at for at, _ in timed]
    runs: list[tuple[bool, float, list[Json]]] = []
    excluded = outlet.exclusion.covers(directory)
    may_be_paused = times and not excluded and privacy.was_paused(min(times), max(times))
    for at, line in timed:
        private = excluded or bool(may_be_paused and privacy.was_paused(at, at))
        if not runs or runs[-1][0] != private:
            runs.append((private, at, []))
        runs[-1][2].append(line)
    for private, at, lines in runs:
        history = objects([DIALECTS[header.client].message(line) for line in lines])
        rows = [uuid for line in lines if "message" in line and isinstance(uuid := line.get("uuid"), str)]
        marks = chain(header.kin, rows, lineage.carried_in(history))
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
