"""Opens a SQLite file that several turnlog processes share."""

import sqlite3
import time
from pathlib import Path

LOCK_WAIT_S = 120


def connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(
        path, timeout=LOCK_WAIT_S, isolation_level=None, detect_types=sqlite3.PARSE_DECLTYPES
    )
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
                connection.execute("PRAGMA auto_vacuum = FULL")
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
            break
        except sqlite3.OperationalError as error:
            # Two processes that both switch a new file to WAL are refused at once, timeout or not.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = FULL")
    return connection
