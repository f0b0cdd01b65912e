"""Opens a SQLite file that several turnlog processes share."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

LOCK_WAIT_S = 120
LOG_WAIT_MS = 200


def open_file(path: Path, wait: float, create: bool) -> sqlite3.Connection:
    """In autocommit mode. `wait` is the number of seconds that a statement waits for a lock."""
    name = path if create else f"file:{quote(os.fsencode(path))}?mode=rw"
    return sqlite3.connect(
        name, timeout=wait, isolation_level=None, detect_types=sqlite3.PARSE_DECLTYPES, uri=not create
    )


def connect(path: Path, create: bool = True) -> sqlite3.Connection:
    connection = open_file(path, LOCK_WAIT_S, create)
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
    connection.execute("PRAGMA secure_delete = ON")
    return connection


class Busy(sqlite3.OperationalError):
    """Another process holds the lock."""


@contextlib.contextmanager
def exclusive(path: Path, wait: float) -> Iterator[None]:
    """Locks an existing file. It works on every platform, and the system frees it when its holder dies."""
    with contextlib.closing(open_file(path, wait, create=False)) as lock:
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Busy(f"{path} is locked") from error
            raise
        yield


def is_held(path: Path) -> bool:
    try:
        with exclusive(path, 0.05):  # waits out another process that only looks
            return False
    except sqlite3.OperationalError as error:
        return isinstance(error, Busy)


def empty_log(connection: sqlite3.Connection) -> None:
    """Deleted rows linger in the write-ahead log. If it is in use, a later call or close clears it."""
    connection.execute(f"PRAGMA busy_timeout = {LOG_WAIT_MS}")
    try:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        connection.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_S * 1000}")
