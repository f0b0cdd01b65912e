"""Counts exchanges that were relayed and not recorded, in a way that survives a kill and a full disk.

Each launch has a note, `gaps/<launch>.<mode>.<count>.<state>`. The count is in the name because a
rename needs no free block. The note holds the launch's record and its pid, if there was room for it.
"""

import contextlib
import glob
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from ..topics import VERSION
from ..topics.errors import UserError
from ..topics.settings import Settings
from .spool import Spool, mode_of

FOLDER = "gaps"
KEEP_S = 30 * 86_400
NAME = re.compile(r"(\w+)\.(embedded|team)\.(\d+)\.(open|reported)")


class GapNote:
    """One launch's. Nothing here raises: the home may be the very thing that is broken."""

    def __init__(self, settings: Settings, launch_id: str) -> None:
        self._settings, self._stem = settings, f"{launch_id}.{mode_of(settings)}"
        self.launch_id, self._count = launch_id, 0

    def describe(self, user: str, launch_json: str) -> None:
        with contextlib.suppress(OSError):
            self._path().write_text(json.dumps([user, launch_json, os.getpid()]), "utf-8")

    def count(self, gaps: int) -> None:
        if gaps != self._count:
            with contextlib.suppress(OSError):
                os.utime(self._rename(gaps, "open"))
                self._count = gaps

    def close(self, gaps: int, reported: bool) -> None:
        with contextlib.suppress(OSError):
            if gaps:
                self._rename(gaps, "reported" if reported else "open")
            elif path := self._found():
                path.unlink()

    def _rename(self, gaps: int, state: str) -> Path:
        path = self._path()
        return path.replace(path.with_name(f"{self._stem}.{gaps}.{state}"))

    def _found(self) -> Path | None:
        """Looked up each time, because `report` renames it too."""
        return next((self._settings.home / FOLDER).glob(f"{self._stem}.*"), None)

    def _path(self) -> Path:
        if found := self._found():
            return found
        for folder in (self._settings.home, self._settings.home / FOLDER):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._settings.private_file(f"{FOLDER}/{self._stem}.0.open")


class _Note(NamedTuple):
    path: Path
    launch_id: str
    mode: str
    gaps: int
    reported: bool
    changed: float


def total(settings: Settings) -> int:
    """The gaps of this home's recent launches, and older ones that are still to be reported."""
    return sum(note.gaps for note in _notes(settings) if not _expired(note))


def pid_of(settings: Settings, launch_id: str) -> int | None:
    """Of a launch of this home that still runs, or was killed."""
    for path in (settings.home / FOLDER).glob(f"{glob.escape(launch_id)}.*"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            return json.loads(path.read_bytes())[2]
    return None


def report(settings: Settings) -> bool:
    """Spools the counts that their launches could not, and says whether there were any."""
    spooled = False
    for note in _notes(settings):
        with contextlib.suppress(OSError, sqlite3.Error, UserError):  # the note waits for the next try
            if _expired(note):
                note.path.unlink()
            elif note.gaps and not note.reported and note.mode == mode_of(settings):
                user, messages = _launch_messages(settings, note)
                with Spool(settings) as spool:
                    spool.append(user, messages, reserve=True)
                note.path.replace(note.path.with_suffix(".reported"))
                spooled = True
    return spooled


def _expired(note: _Note) -> bool:
    return (note.reported or not note.gaps) and time.time() - note.changed > KEEP_S


def _notes(settings: Settings) -> Iterator[_Note]:
    for path in list((settings.home / FOLDER).glob("*")):
        if found := NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                changed = path.stat().st_mtime
                yield _Note(path, found[1], found[2], int(found[3]), found[4] == "reported", changed)


def _launch_messages(settings: Settings, note: _Note) -> tuple[str, list[bytes]]:
    from ..topics.records import LaunchRecord, Provenance
    from .capture import Capture
    from .redact import Redactor

    try:
        user, launch_json, *_ = json.loads(note.path.read_bytes())
        launch = LaunchRecord.model_validate_json(launch_json)
    except ValueError:  # the disk was full from the start
        user = settings.user
        launch = LaunchRecord(
            provenance=Provenance(launch_id=note.launch_id, host="", directory=""),
            started_at=datetime.fromtimestamp(note.changed, UTC),
            program="",
            turnlog_version=VERSION,
        )
    launch.gaps = note.gaps
    return user, Capture(user, f"{note.launch_id}-gaps-{note.gaps}", Redactor()).launch(launch)
