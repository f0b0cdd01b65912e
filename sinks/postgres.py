"""PostgreSQL behind the `Database` interface. Embedded commands never import it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row

from ..topics.errors import UserError
from .database import Database, Unavailable, Values

_LOCK_KEY = "hashtextextended('turnlog ' || ?, 0)"
DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "application_name": "turnlog",
    "client_encoding": "utf8",
}


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (psycopg.OperationalError, psycopg.InterfaceError, psycopg.errors.ReadOnlySqlTransaction) as error:
        raise Unavailable(f"cannot use PostgreSQL: {str(error).splitlines()[0]}") from error
    except psycopg.errors.InsufficientPrivilege as error:
        raise UserError(f"PostgreSQL refused: {str(error).splitlines()[0]}") from error


def _query(sql: str) -> bytes:
    return sql.replace("?", "%s").encode()


def _named(names: Sequence[str], row: Values) -> dict[str, Any]:
    """In UTC, since PostgreSQL does not read every offset that a record can have."""
    pairs = zip(names, row, strict=True)
    return {name: value.astimezone(UTC) if type(value) is datetime else value for name, value in pairs}


class Postgres(Database):
    DIALECT, JOIN_TEXTS = "postgresql", "string_agg"

    def __init__(self, url: str) -> None:
        try:
            parameters: dict[str, Any] = DEFAULTS | conninfo_to_dict(url)
        except psycopg.ProgrammingError:  # its message would quote the password
            raise UserError("TURNLOG_DATABASE_URL is not a valid postgresql:// URL") from None
        with _translated():
            self._db = psycopg.Connection[DictRow].connect(
                autocommit=True, row_factory=dict_row, **parameters
            )
            # Compiling takes longer than it saves, and a search with little memory splits words again.
            self._db.execute("SET TIME ZONE 'UTC'; SET jit = off; SET work_mem = '32MB'")

    def seconds(self, time: str) -> str:
        return f"CAST(floor(date_part('epoch', {time})) AS BIGINT)"

    def folded(self, text: str) -> str:
        return f'lower({text} COLLATE "C")'

    def rows(self, sql: str, values: Values = ()) -> list[dict[str, Any]]:
        with _translated():
            cursor = self._db.execute(_query(sql), values)
            return cursor.fetchall() if cursor.description else []

    def stream(self, sql: str, values: Values = ()) -> Iterator[dict[str, Any]]:
        with self.transaction(), self._db.cursor("stream") as cursor:
            yield from cursor.execute(_query(sql), values)

    def many(self, sql: str, values: Iterable[Values]) -> None:
        if values := list(values):
            with _translated():
                self._db.cursor().executemany(_query(sql), values)

    def insert(self, table: str, names: Sequence[str], rows: Sequence[Values], on_conflict: str) -> None:
        """As one statement, which costs both sides less than one for each row."""
        from pydantic_core import to_json

        if rows:
            columns, document = ", ".join(names), to_json([_named(names, row) for row in rows]).decode()
            source = f"SELECT {columns} FROM json_populate_recordset(NULL::{table}, ?::json)"
            self.rows(f"INSERT INTO {table} ({columns}) {source} ON CONFLICT {on_conflict}", [document])

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with _translated(), self._db.transaction():
            yield

    def close(self) -> None:
        self._db.close()

    def has_table(self, name: str) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = ANY (current_schemas(FALSE))"
        return bool(self.rows(query, [name]))

    def lock(self, name: str, shared: bool = False) -> None:
        self.rows(f"SELECT pg_advisory_xact_lock{'_shared' * shared}({_LOCK_KEY})", [name])

    def serial(self) -> int:
        """From the one clock that all workers share, and above the random stamps of the first release."""
        query = "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT) AS now"
        return 2**52 + self.rows(query)[0]["now"]

    def try_lock(self, name: str) -> bool:
        return self.rows(f"SELECT pg_try_advisory_xact_lock({_LOCK_KEY}) AS got", [name])[0]["got"]

    def claim(self, name: str) -> bool:
        """Whether this connection got a lock that lasts until `release`."""
        return self.rows(f"SELECT pg_try_advisory_lock({_LOCK_KEY}) AS got", [name])[0]["got"]

    def release(self, name: str) -> None:
        self.rows(f"SELECT pg_advisory_unlock({_LOCK_KEY})", [name])
