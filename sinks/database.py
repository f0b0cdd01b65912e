"""One small interface to SQLite and PostgreSQL. The SQL is shared, with `?` for parameters."""

import contextlib
import json
import secrets
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..topics import sqlite
from ..topics.errors import TooNew, UserError
from ..topics.settings import Settings
from . import word_index

Values = Sequence[Any]
CACHE_KIB = 32 * 1024
EMBEDDED_FILE = "turnlog.db"
# Each may have a sequel for one database only, such as 004.sqlite.sql.
MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("???.sql"))


class Unavailable(UserError):
    """The database cannot be used now. Trying again later can succeed."""


class Database(ABC):
    DIALECT: str
    JOIN_TEXTS: str  # the aggregate's name

    @abstractmethod
    def seconds(self, time: str) -> str:
        """SQL for the whole seconds from 1970 to a time."""

    @abstractmethod
    def folded(self, text: str) -> str:
        """SQL for a text that LIKE compares with a pattern in lower case."""

    def moment(self, value: datetime | str) -> datetime:
        """A time that a query computed. SQLite knows the types of plain columns only."""
        return datetime.fromisoformat(value) if isinstance(value, str) else value

    @abstractmethod
    def rows(self, sql: str, values: Values = ()) -> list[dict[str, Any]]:
        """Runs any one statement."""

    @abstractmethod
    def stream(self, sql: str, values: Values = ()) -> Iterator[dict[str, Any]]:
        """For a result that need not fit in memory."""

    @abstractmethod
    def many(self, sql: str, values: Iterable[Values]) -> None: ...

    def insert(self, table: str, names: Sequence[str], rows: Sequence[Values], on_conflict: str) -> None:
        """In their order. A dict or a list goes in as JSON. No key may be updated twice."""
        places = ", ".join("?" * len(names))
        self.many(
            f"INSERT INTO {table} ({', '.join(names)}) VALUES ({places}) ON CONFLICT {on_conflict}", rows
        )

    @abstractmethod
    def transaction(self) -> contextlib.AbstractContextManager[object]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    def lock(self, name: str, shared: bool = False) -> None:  # noqa: B027
        """Until the transaction ends. In SQLite, a transaction already locks everything."""

    def serial(self) -> int:
        """A new number, small enough for any JSON reader. In a team, where topics carry them, they rise."""
        return secrets.randbits(52)

    def try_lock(self, name: str) -> bool:
        """Like `lock`, but it gives up instead of waiting."""
        return True

    def scrub(self) -> None:  # noqa: B027
        """Removes what deleted rows left in the files, where that is in turnlog's hands."""

    def schema_version(self) -> int:
        if not self.has_table("migrations"):
            return 0
        version = self.rows("SELECT max(version) AS version FROM migrations")[0]["version"]
        if version > len(MIGRATIONS):
            raise TooNew("the tables were made by a later release: upgrade turnlog")
        return version

    def migrate(self) -> None:
        if self.schema_version() == len(MIGRATIONS):
            return
        with self.transaction():
            self.lock("schema")
            done = self.schema_version()
            self.rows("CREATE TABLE IF NOT EXISTS migrations (version INTEGER PRIMARY KEY)")
            for version, script in enumerate(MIGRATIONS[done:], done + 1):
                for file in filter(Path.exists, (script, script.with_suffix(f".{self.DIALECT}.sql"))):
                    for statement in filter(str.strip, file.read_text("utf-8").split(";\n")):
                        self._change_schema(statement)
                self.rows("INSERT INTO migrations VALUES (?)", [version])
            if not done:
                self.rows("INSERT INTO generations VALUES (?, TRUE, FALSE, 0)", [new_generation_id()])

    def _change_schema(self, statement: str) -> None:
        self.rows(statement)


class SQLite(Database):
    DIALECT, JOIN_TEXTS = "sqlite", "group_concat"

    def __init__(self, path: Path) -> None:
        sqlite3.register_adapter(datetime, lambda at: at.astimezone(UTC).isoformat(timespec="microseconds"))
        sqlite3.register_adapter(Decimal, float)  # exact: a cost has at most 15 digits
        sqlite3.register_adapter(dict, _as_json)
        sqlite3.register_adapter(list, _as_json)
        sqlite3.register_converter("TIMESTAMPTZ", lambda text: datetime.fromisoformat(text.decode()))
        sqlite3.register_converter("NUMERIC", lambda text: Decimal(text.decode()))
        sqlite3.register_converter("BOOLEAN", lambda text: text != b"0")
        sqlite3.register_converter("JSONB", lambda text: json.loads(text.decode()))
        self._db = sqlite.connect(path)
        self._db.execute(f"PRAGMA cache_size = -{CACHE_KIB}")  # a batch that outgrows it is written twice
        self._db.create_function("jsonb_extract_path_text", 2, _member, deterministic=True)
        self._db.create_function("words_of", 1, word_index.words_of, deterministic=True)

    def seconds(self, time: str) -> str:
        return f"CAST(strftime('%s', substr({time}, 1, 19)) AS INTEGER)"  # a fraction would be rounded

    def folded(self, text: str) -> str:
        return text

    def rows(self, sql: str, values: Values = ()) -> list[dict[str, Any]]:
        return list(self.stream(sql, values))

    def stream(self, sql: str, values: Values = ()) -> Iterator[dict[str, Any]]:
        cursor = self._db.execute(sql, values)
        names = [column[0] for column in cursor.description or ()]
        return (dict(zip(names, row, strict=True)) for row in cursor)

    def many(self, sql: str, values: Iterable[Values]) -> None:
        self._db.executemany(sql, values)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def scrub(self) -> None:
        word_index.purge(self)
        sqlite.empty_log(self._db)

    def close(self) -> None:
        self._db.close()

    def _change_schema(self, statement: str) -> None:
        """Replacing a view keeps its grants in PostgreSQL. SQLite can only drop it."""
        before, replaces, rest = statement.partition("CREATE OR REPLACE VIEW ")
        if replaces:
            self.rows(f"DROP VIEW {rest.split()[0]}")
        self.rows(f"CREATE VIEW {rest}" if replaces else before)

    def has_table(self, name: str) -> bool:
        return bool(self.rows("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))


def _as_json(value: dict[str, Any] | list[Any]) -> str:
    if not value:
        return str(value)
    from pydantic_core import to_json  # a report writes none, and need not load it

    return to_json(value).decode()


@lru_cache(4096)
def _member(text: str | None, name: str) -> str | None:
    """As in PostgreSQL. SQLite's own paths cannot hold every name."""
    return json.loads(text or "{}").get(name)


def new_generation_id() -> int:
    """From the clock, so that a new database never reuses a number that is still on the topics."""
    return time.time_ns() // 10**6


def open_embedded(settings: Settings) -> Database:
    database = SQLite(settings.private_file(EMBEDDED_FILE))
    database.migrate()
    return database
