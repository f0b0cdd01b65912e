"""Imports what is new in the clients' files.

The files are the buffer. Only a few small batches are ever in the spool, and the next waits for
them, so an import neither fills it nor stands in front of live records.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import zstandard

from ..proxy_edge.spool import Spool
from ..topics.errors import UserError
from ..topics.liveness import SILENCE
from ..topics.settings import Settings
from . import transcript_files as files
from . import transcript_records as records
from .bookmarks import Bookmark, Bookmarks
from .outlet import Outlet
from .transcript_files import Found, Header
from .transcript_lines import DIALECTS

BATCH_BYTES = 2**19  # in the spool
BATCH_READ_BYTES = 8 * 2**20
UNREADABLE = (OSError, zstandard.ZstdError)


@dataclass
class Report:
    files: int = 0  # transcripts that had something new
    sessions: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)

    def note(self, path: str, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):  # it was moved or deleted meanwhile
            self.problems.append(f"{path}: {getattr(error, 'strerror', None) or error}")


class Importer:
    """`deliver` is called after each batch, with the bytes that were read for it. It empties the spool.

    With `since`, a Unix time, it takes only the files that hold a message from then on.
    """

    def __init__(
        self, settings: Settings, deliver: Callable[[int], object], again: bool = False, since: float = 0
    ) -> None:
        self._settings, self._deliver, self._since = settings, deliver, since
        self._old: dict[str, Found] = {}  # as they were when they held no such message
        self._outlet, self._bookmarks = Outlet(settings), Bookmarks(settings)
        self._batch_bytes = min(BATCH_BYTES, settings.spool_cap_mb * 2**20 // 16)
        self._messages: list[bytes] = []
        self._marks: dict[str, Bookmark] = {}
        self._gone: list[str] = []
        self._earlier: set[str] = set()  # the names of the files that were known before this pass
        self._read = self._size = 0
        if again:
            self._bookmarks.known.clear()

    def close(self) -> None:
        self._bookmarks.close()

    def changed(self, found: Iterable[Found]) -> list[Found]:
        known = self._bookmarks.known
        found = (it for it in found if it.modified >= self._since * 1e9 and self._old.get(it.path) != it)
        return [
            it for it in found if not (mark := known.get(it.path)) or (mark.size, mark.modified) != it[1:]
        ]

    def transcripts(self, paths: Iterable[str]) -> int:
        return sum(bool(mark and mark.header) for mark in map(self._bookmarks.known.get, paths))

    def take(self, changed: Sequence[Found], report: Report, advance: Callable[[int], object] = int) -> None:
        """Oldest first, so that a fork's origin and a subagent's parent come before it."""
        self._messages, self._marks, self._gone, self._read, self._size = [], {}, [], 0, 0
        opened = [(found, mark) for found in changed if (mark := self._bookmark(found, report))]
        opened.sort(key=lambda pair: _order(*pair))
        if archived := {mark.path for _, mark in opened if _is_archived(mark.path)}:
            self._earlier = set(map(files.name_of, self._bookmarks.known.keys() - archived))
        for found, mark in opened:
            records.look_ahead(self._outlet, mark, found.modified / 1e9)
        for found, mark in opened:
            left = found.size
            for piece in self._pieces(found, mark, report):
                report.sessions.update([piece.mark.session] * bool(piece.messages))
                advance(step := min(left, piece.read))
                left -= step
                self._add(*piece)
            advance(left)
        self._flush()

    def note_missing(self, roots: Iterable[Path], found: dict[str, Found]) -> None:
        """Forgets the files that are gone. A session that was running loses its state, and nothing else."""
        tops = tuple(os.path.join(os.path.realpath(root), "") for root in roots)
        known = self._bookmarks.known
        missing = [it for path, it in known.items() if path not in found and path.startswith(tops)]
        moved = {files.name_of(path): path for path in found} if missing else {}
        for mark in (it for it in missing if not os.path.exists(it.path)):
            self._gone.append(mark.path)
            if not mark.header or mark.header.thread:
                continue
            if place := moved.get(files.name_of(mark.path)):
                if _is_archived(mark.path) and not _is_archived(place):
                    self._add(records.news(self._outlet, mark, "restored", time.time()))
            elif time.time() - mark.at < SILENCE.total_seconds():
                self._add(records.news(self._outlet, mark, "vanished", time.time()))
        self._flush()

    def _bookmark(self, found: Found, report: Report) -> Bookmark | None:
        mark = self._bookmarks.known.get(found.path)
        try:
            if not (mark and mark.header):
                mark = Bookmark(found.path, files.identify(found))
            if mark.header and mark.at < self._since and not _speaks_since(mark, self._since):
                self._old[found.path] = found
                return None
            return mark
        except (*UNREADABLE, UserError) as error:
            return report.note(found.path, error)

    def _with_root(self, path: str, header: Header) -> Header:
        """Old rollouts of subagents name only their parent. A review's shares only a turn with it."""
        if header.session:
            return header
        marks = [it for it in (self._bookmarks.known | self._marks).values() if it.header and it.path != path]
        if parent := header.about.get("parent"):
            found = (it for it in marks if it.header and it.header.kin[:1] == [parent])
            return header._replace(session=next((it.session for it in found), parent))
        with contextlib.suppress(*UNREADABLE):
            turn = next(files.turns(path), "")
            for mark in marks:
                assert mark.header
                overlaps = (
                    mark.header.client == "codex" and mark.header.started <= header.started <= mark.at + 1
                )
                if overlaps and turn in files.turns(mark.path):
                    return header._replace(session=mark.session)
        return header._replace(session=header.thread or "")

    def _pieces(self, found: Found, mark: Bookmark, report: Report) -> Iterator[records.Piece]:
        news: list[bytes] = []
        if mark.header:
            mark.header = header = self._with_root(mark.path, mark.header)
            archived = not mark.offset and not header.thread and _is_archived(mark.path)
            try:
                for piece in records.pieces(self._outlet, mark):
                    yield piece
                    mark = piece.mark
            except UNREADABLE as error:
                return report.note(found.path, error)
            report.files += 1
            if archived:  # one that has just moved must outdate an earlier move back
                at = time.time() if files.name_of(mark.path) in self._earlier else mark.at
                news = records.news(self._outlet, mark, "archived", at)
        yield records.Piece(news, replace(mark, size=found.size, modified=found.modified), 0)

    def _add(self, messages: list[bytes], mark: Bookmark | None = None, read: int = 0) -> None:
        self._messages += messages
        self._size, self._read = self._size + sum(map(len, messages)), self._read + read
        if mark:
            self._marks[mark.path] = mark
        if self._size >= self._batch_bytes or self._read >= BATCH_READ_BYTES:
            self._flush()

    def _flush(self) -> None:
        """The bookmarks move only once the spool has the lines."""
        messages, marks, gone, read = self._messages, list(self._marks.values()), self._gone, self._read
        self._messages, self._marks, self._gone, self._read, self._size = [], {}, [], 0, 0
        if messages:
            self._deliver(0)
            with Spool(self._settings) as spool:
                spool.append(self._settings.user, messages)
        if marks or gone:
            self._bookmarks.save(marks, gone)
        if messages:
            self._deliver(read)


def import_paths(settings: Settings, paths: Iterable[str | Path]) -> Report:
    """For a few files. It only spools them, and leaves the rest to whoever reads the spool."""
    report = Report()
    with contextlib.closing(Importer(settings, int)) as importer:
        importer.take(importer.changed(files.find(map(Path, paths), report.problems).values()), report)
    return report


def _speaks_since(mark: Bookmark, since: float) -> bool:
    """A file's own time says little: clients move and compress old ones, and add titles to them."""
    assert mark.header
    message = DIALECTS[mark.header.client].message
    with files.opened(mark.path) as file:
        said = (row for _, rows in files.lines(file) for row in rows if message(row))
        return any((files.moment(row.get("timestamp")) or 0) >= since for row in said)


def _order(found: Found, mark: Bookmark) -> tuple[float, ...]:
    """A fork may show no time of its own. Then the file that an earlier import began is its origin."""
    header = mark.header
    return (header.started, bool(header.thread), not mark.offset, found.modified) if header else (0,)


def _is_archived(path: str) -> bool:
    return files.ARCHIVE in Path(path).parts
