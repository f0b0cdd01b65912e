"""The folder of a Parquet export: TABLE/date=DAY/rows.parquet, and turnlog's notes in .turnlog.

A file counts as current only while its size and time are as noted. So whatever a killed export, or anyone
else, did to the files, the next export mends it.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISGID
from typing import Any

from ..topics import sqlite
from ..topics.errors import UserError
from ..topics.files import save
from .views import PUBLIC

OWN = ".turnlog"
FILE = "rows.parquet"
OURS = re.compile(rf"({'|'.join(PUBLIC)})(/date=\d{{4}}-\d\d-\d\d(/{re.escape(FILE)})?)?")
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}  # systems put these anywhere


class Folder:
    def __init__(self, path: Path, group_reads: bool = False) -> None:
        self._path, self._own = path, path / OWN
        self._drafts, self._notes_file = self._own / "drafts", self._own / "notes.json"
        self._file_mode, self._folder_mode = (0o640, 0o750) if group_reads else (0o600, 0o700)
        self._notes: dict[str, Any] = {}

    @contextlib.contextmanager
    def opened(self, database: str, user: str | None) -> Iterator[None]:
        """An export removes what its source lacks. So a folder takes one source, and one export at a time."""
        if self._path.exists() and not self._path.is_dir():
            raise UserError(f"{self._path} is not a folder")
        self._refuse_strangers()
        is_new = not self._path.exists()
        self._path.mkdir(mode=self._folder_mode, parents=True, exist_ok=True)
        self._own.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (self._own / "lock").touch(mode=0o600, exist_ok=False)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(sqlite.exclusive(self._own / "lock", 0))
            except sqlite.Busy:
                raise UserError(f"another export is writing to {self._path}") from None
            self._read_notes({"database": database, "user": user, "made_folder": is_new, "files": {}})
            self._drop_drafts()
            held.callback(self._drop_drafts)
            yield

    def is_at(self, version: str) -> bool:
        noted = {name: note[1:] for name, note in self._notes["files"].items()}
        found = {self._name(path): _stat(path) for path in self._files("*")}
        return (self._notes.get("version"), self._notes.get("mode"), noted) == (
            version,
            self._file_mode,
            found,
        )

    def holds(self, table: str, day: str, fingerprint: str) -> bool:
        path = self._file(table, day)
        return path.exists() and self._notes["files"].get(self._name(path)) == [fingerprint, *_stat(path)]

    def draft(self, day: str) -> Path:
        """Where to write a day of the table that is replaced next. No reader's pattern matches it."""
        self._drafts.mkdir(mode=0o700, exist_ok=True)
        return self._drafts / day

    def replace(self, table: str, fingerprints: dict[str, str], drafted: list[str]) -> int:
        """Leaves the table with exactly the days of `fingerprints`. Returns how many others it removed."""
        wanted = {self._file(table, day): mark for day, mark in fingerprints.items()}
        gone = [path for path in self._files(table) if path not in wanted]
        days = sorted(drafted, key=lambda day: not self._file(table, day).exists())
        self._note(version=None)
        # A row can move to another day. So no new file appears while an old one could hold its rows.
        for path in (*gone, *(self._file(table, day) for day in days[1:])):
            path.unlink(missing_ok=True)
        for day in days:
            path = self._file(table, day)
            for folder in (path.parent.parent, path.parent):
                folder.mkdir(mode=self._folder_mode, exist_ok=True)
                self._set_mode(folder)
            self.draft(day).chmod(self._file_mode)
            self.draft(day).replace(path)
        for folder in (*(self._path / table).glob("date=*"), self._path / table):
            if folder.exists() and not any(folder.iterdir()):
                folder.rmdir()
        files = {
            name: note for name, note in self._notes["files"].items() if not name.startswith(f"{table}/")
        }
        self._note(files=files | {self._name(path): [mark, *_stat(path)] for path, mark in wanted.items()})
        return len(gone)

    def finish(self, version: str) -> None:
        if self._notes.get("mode") != self._file_mode:
            for path in self._files("*"):
                path.chmod(self._file_mode)
            for folder in {parent for path in self._files("*") for parent in path.parents[:2]}:
                self._set_mode(folder)
            if self._notes["made_folder"]:
                self._set_mode(self._path)
        self._note(version=version, mode=self._file_mode)

    def _set_mode(self, folder: Path) -> None:
        """Whatever the umask. A folder that hands its group down goes on doing so."""
        folder.chmod(self._folder_mode | folder.stat().st_mode & S_ISGID)

    def _refuse_strangers(self) -> None:
        is_export, folders = self._notes_file.exists(), [self._path] * self._path.exists()
        while folders:
            for path in folders.pop().iterdir():
                if path == self._own or path.name in LITTER:
                    continue
                if not is_export or path.is_symlink() or not OURS.fullmatch(self._name(path)):
                    raise UserError(
                        f"{self._path} holds {self._name(path)}, which is no part of an export."
                        " Move it, or name a new or empty folder"
                    )
                folders += [path] * path.is_dir()

    def _read_notes(self, fresh: dict[str, Any]) -> None:
        if not self._notes_file.exists():
            return self._note(**fresh)
        try:
            self._notes = json.loads(self._notes_file.read_bytes())
            database, user = self._notes["database"], self._notes["user"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._notes_file} is damaged; export to a new folder") from None
        if database != fresh["database"]:
            raise UserError(f"{self._path} holds the export of another database; name a new folder")
        if user != fresh["user"]:
            whose = f"--user {user}" if user else "all users"
            raise UserError(
                f"{self._path} holds an export for {whose}; ask for the same, or name a new folder"
            )
        return None

    def _note(self, **news: Any) -> None:
        if (notes := self._notes | news) != self._notes:
            self._notes = notes
            save(self._notes_file, json.dumps(notes).encode())

    def _drop_drafts(self) -> None:
        if self._drafts.exists():
            shutil.rmtree(self._drafts)

    def _file(self, table: str, day: str) -> Path:
        return self._path / table / f"date={day}" / FILE

    def _files(self, table: str) -> list[Path]:
        return list(self._path.glob(f"{table}/date=*/{FILE}"))

    def _name(self, path: Path) -> str:
        return path.relative_to(self._path).as_posix()


def _stat(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]
