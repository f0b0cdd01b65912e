"""How far each file has been imported. Losing this costs only time, since no line counts twice."""

import json
from dataclasses import asdict, dataclass

from ..proxy_edge.spool import mode_of
from ..topics import sqlite
from ..topics.settings import Settings
from .transcript_files import Header

SCHEMA = """CREATE TABLE IF NOT EXISTS bookmarks (
    destination TEXT NOT NULL, path BLOB NOT NULL, bookmark TEXT NOT NULL, PRIMARY KEY (destination, path))"""


@dataclass
class Bookmark:
    path: str
    header: Header | None  # None if it is no transcript
    size: int = 0  # with `modified`, the state of the file when it was last read to its end
    modified: int = 0
    offset: int = 0
    # The length and digest of the line before the offset. Clients sometimes rewrite a file.
    last_line: tuple[int, int] = (0, 0)
    session: str = ""  # these three are as of that line
    directory: str = ""
    at: float = 0


class Bookmarks:
    """Those of this user in this mode. It holds paths and ids, and no text of a conversation."""

    def __init__(self, settings: Settings) -> None:
        self._db = sqlite.connect(settings.private_file("imports.db"))
        self._db.execute(SCHEMA)
        self._destination = f"{mode_of(settings)} {settings.user}"
        rows = self._db.execute("SELECT bookmark FROM bookmarks WHERE destination = ?", [self._destination])
        self.known = {mark.path: mark for mark in (_restored(text) for (text,) in rows)}

    def save(self, marks: list[Bookmark], gone: list[str]) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.executemany(
                "INSERT OR REPLACE INTO bookmarks VALUES (?, ?, ?)",
                [(self._destination, ascii(mark.path), json.dumps(asdict(mark))) for mark in marks],
            )
            self._db.executemany(
                "DELETE FROM bookmarks WHERE destination = ? AND path = ?",
                [(self._destination, ascii(path)) for path in gone],
            )
        self.known |= {mark.path: mark for mark in marks}
        for path in gone:
            self.known.pop(path, None)

    def close(self) -> None:
        self._db.close()


def _restored(text: str) -> Bookmark:
    mark = Bookmark(**json.loads(text))
    mark.header = mark.header and Header(*mark.header)
    return mark
