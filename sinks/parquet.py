"""Keeps a folder of Parquet files equal to the views: one file for each table and UTC day.

Any row can be revised or erased, so a day is never appended to. The database gives a fingerprint of each
day without sending its rows, and the days whose fingerprints have changed are written anew.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import xxhash

from . import views
from .database import Database, SQLite
from .parquet_folder import Folder
from .queries import Filter

NO_DAY = "1970-01-01"  # for rows without a time, and for the empty file that gives an empty table its columns
DAYS_AT_ONCE = 5000

_LIVE = "generation = (SELECT id FROM generations WHERE live)"
_SESSION_START = """(SELECT first_at FROM archive_sessions a
    WHERE a.user_id = v.user_id AND a.session_id = v.session_id)"""
_FIRST_USE = f"""(SELECT min(first_at) FROM preamble_uses u JOIN archive_sessions USING (user_id, session_id)
    WHERE {_LIVE} AND u.user_id = v.user_id AND u.preamble_id = v.id)"""
# Within one fold, a changed row has a higher revision. So these four numbers stand for a session's day.
_BY_FOLD = f"""SELECT g.*, stamp FROM (
        SELECT {{day}} AS day, user_id, session_id, count(*) AS n, sum(revision) AS revisions
        FROM {{table}}_rows WHERE {_LIVE} AND NOT deleted AND {{where}} GROUP BY 1, 2, 3
    ) g LEFT JOIN folds f ON {_LIVE} AND f.user_id = g.user_id AND f.session_id = g.session_id"""
_BY_CONTENT = "SELECT {day} AS day, {columns} FROM {view} v WHERE {where}"
_BY_ID = "SELECT {day} AS day, user_id, id FROM {view} v WHERE {where}"  # its ids are digests of its text
# One of these changes in any transaction that changes a row. None is larger than the list of sessions.
_SIGNS = (
    "SELECT id FROM generations WHERE live",
    "SELECT * FROM archive_users",
    f"SELECT * FROM cursors WHERE {_LIVE}",
    "SELECT * FROM offsets",
    f"SELECT count(*) AS n, sum(stamp & 4294967295) AS stamps FROM folds WHERE {_LIVE}",
    "SELECT * FROM dead_letters",
)


class Table(NamedTuple):
    time: str  # what puts a row in a day
    marks: str  # a query whose rows for a day differ whenever the view's do


TABLES = {
    "sessions": Table("started_at", _BY_CONTENT),
    "threads": Table("started_at", _BY_FOLD),
    "items": Table("at", _BY_FOLD),
    "calls": Table("started_at", _BY_FOLD),
    "events": Table("at", _BY_FOLD),
    "launches": Table("started_at", _BY_CONTENT),
    "preambles": Table(_FIRST_USE, _BY_ID),
    "drift": Table(_SESSION_START, _BY_CONTENT),
    "dead_letters": Table(_SESSION_START, _BY_CONTENT),
}


def export(db: Database, folder: Folder, user: str | None, with_text: bool) -> Counter[str]:
    """Returns the counts of `rows` and `files` written, and of files `removed`."""
    done: Counter[str] = Counter()
    chosen = {name: name for name in TABLES} if with_text else views.WITHOUT_TEXT
    with _snapshot(db), folder.opened(db.rows("SELECT id FROM identity")[0]["id"], user):
        signs = [sum(map(_digest, db.stream(query))) for query in _SIGNS]
        version = f"{_digest([signs, db.schema_version(), with_text]):x}"
        if folder.is_at(version):
            return done
        for table in TABLES:
            if table in chosen:
                done += _update(db, folder, table, chosen[table], user)
            else:
                done["removed"] += folder.replace(table, {}, [])
        folder.finish(version)
    return done


def _update(db: Database, folder: Folder, table: str, view: str, user: str | None) -> Counter[str]:
    from .parquet_file import write

    columns, (time, marks) = views.columns(db, view), TABLES[table]
    where, values = Filter(user).sql()
    day = f"coalesce(substr(CAST({time} AS TEXT), 1, 10), '{NO_DAY}')"
    # JSON stays text on its way through.
    listed = ", ".join(
        f'CAST("{n}" AS TEXT) AS "{n}"' if t == "JSONB" else f'"{n}"' for n, t in columns.items()
    )
    parts = {"day": day, "table": table, "view": view, "columns": listed, "where": where}
    sums: Counter[str] = Counter()
    for mark in db.stream(marks.format(**parts), values):
        sums[mark["day"]] += _digest(mark)  # a sum, so that their order does not count
    wanted = {name: f"{_digest([view, columns, total]):x}" for name, total in (sums or {NO_DAY: 0}).items()}
    stale = sorted(name for name, mark in wanted.items() if not folder.holds(table, name, mark))
    done = Counter(files=len(stale))
    if stale and not sums:
        write(folder.draft(NO_DAY), columns, [])
    for start in range(0, len(stale), DAYS_AT_ONCE):
        days = stale[start : start + DAYS_AT_ONCE]
        # The bound on the time is for an index, where there is one.
        since = f"AND {time} >= '{days[0]}'" if marks is _BY_FOLD else ""
        query = f"""{_BY_CONTENT.format(**parts)} {since}
            AND {day} IN ({", ".join("?" * len(days))}) ORDER BY 1, {time}"""
        with contextlib.closing(row for row in db.stream(query, [*values, *days])) as found:
            for name, rows in groupby(found, itemgetter("day")):
                done["rows"] += write(folder.draft(name), columns, rows)
    done["removed"] = folder.replace(table, wanted, stale)
    return done


def _digest(value: Mapping[str, object] | list[object]) -> int:
    return xxhash.xxh3_128_intdigest(ascii(value).encode())


@contextlib.contextmanager
def _snapshot(db: Database) -> Iterator[None]:
    """All tables as of one moment. No writer waits for it."""
    if isinstance(db, SQLite):
        db.rows("BEGIN")
        try:
            yield
        finally:
            db.rows("ROLLBACK")
    else:
        with db.transaction():
            db.rows("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            db.rows("SET LOCAL cursor_tuple_fraction = 1")  # every cursor is read to its end
            yield
