"""`turnlog fixture`: a session's records without their content, and the way back into a home."""

import contextlib
import heapq
import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..agents import embedded
from ..agents.price_table import load_prices
from ..sinks import archive, queries
from ..sinks.archive import Filed
from ..sinks.database import Database, SQLite
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import fixture_file, output
from .access import tables
from .fixture_check import survivors
from .output import plural

# What a fixture must give again, of each table.
SHAPES = {
    "threads": "kind, parent_item_id IS NULL",
    "items": "kind, position, parent_id IS NULL",
    "calls": """status, input_tokens, output_tokens, cache_read_tokens, cache_write_5m_tokens,
        cache_write_1h_tokens""",
    "dead_letters": "1",
}


def arguments(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("session", nargs="?", help="an id, its start, or `latest`")
    either.add_argument("--load", type=Path, metavar="FILE", help="fold a fixture into an empty TURNLOG_HOME")
    parser.add_argument("--user", help="only this user's sessions")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="turnlog-fixture.jsonl",
        metavar="FILE",
        help="default: %(default)s",
    )


def run(settings: Settings, args: Namespace) -> None:
    if args.load:
        return _load(settings, args.load)
    if os.path.lexists(args.output):
        raise UserError(f"{args.output} exists; name another file with --output")
    with tables(settings) as db:
        said = write(settings, db, args.session, args.user, args.output)
    return output.lines(said)


def write(settings: Settings, db: Database, name: str, whose: str | None, path: Path) -> list[str]:
    """Returns what to tell the user. The file gets its name only once it has passed the check."""
    user, session, *titling = _find(db, name, whose)
    others = sorted({*filter(None, titling), *_origins(db, user, session)} - {session})
    writer, count = fixture_file.Writer(), -1
    if not path.parent.is_dir():
        raise UserError(f"there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=".turnlog-", dir=path.parent) as folder:
        draft = Path(folder, "fixture")
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            for line in writer.lines(session, _records(db, user, session, others, titling)):
                file.write(line + "\n")
                count += 1
        with draft.open(encoding="utf-8") as file:
            if found := next(survivors(file), None):
                raise UserError(f"no fixture was written: {found} survived redaction; please report that")
        with contextlib.closing(SQLite(Path(folder, "rows.db"))) as trial:
            trial.migrate()
            _fold(settings, trial, draft)
            theirs = _shape(trial, writer.scrub.text(user), writer.scrub.text(session))
        draft.replace(path)
    said = [f"Wrote {path}: {plural(count, 'record')}, {path.stat().st_size:,} bytes."]
    if others:
        said.append(
            f"It includes {plural(len(others), 'session')} that this one was forked from or titled by."
        )
    if differing := [table for table, rows in _shape(db, user, session).items() if rows != theirs[table]]:
        said.append(f"It folds into other {' and '.join(differing)} than the session. Say so in your report.")
    return [*said, "It keeps times, models, token counts and structure. Read it before you share it."]


def _find(db: Database, name: str, user: str | None) -> list[Any]:
    """Its user, its id and that of its title thread. One whose records all failed has no row."""
    where, values = queries.Filter(user).sql()
    query = f"""SELECT user_id, session_id FROM archive_sessions
        WHERE {where} AND substr(session_id, 1, ?) = ? LIMIT 2"""
    try:
        row = queries.find_session(db, name, user)
    except UserError:
        if len(archived := db.rows(query, [*values, len(name), name])) != 1:
            raise
        return list(archived[0].values())
    return [row["user_id"], row["id"], row["title_session_id"]]


def _origins(db: Database, user: str, session: str) -> set[str]:
    """Without them, a fork's inherited history would fold as its own."""
    found, pending = {session}, [session]
    while pending:
        rows = db.rows("SELECT origin FROM heirs WHERE user_id = ? AND heir = ?", [user, pending.pop()])
        pending += {row["origin"] for row in rows} - found
        found.update(pending)
    return found


def _records(db: Database, user: str, session: str, others: list[str], whole: list[str]) -> Iterator[Filed]:
    """In the order that they were folded. What an origin did after the session's end cannot matter."""
    query = "SELECT max(position) AS n FROM archive WHERE user_id = ? AND session_id = ?"
    last = db.rows(query, [user, session])[0]["n"] or 0

    def of(name: str) -> Iterable[Filed]:
        return takewhile(
            lambda it: it.position <= last or name in whole, archive.session_records(db, user, name)
        )

    return heapq.merge(*map(of, [session, *others]), key=lambda filed: filed.position)


def _shape(db: Database, user: str, session: str) -> dict[str, list[str]]:
    def rows(table: str, columns: str) -> list[str]:
        named = ", ".join(f"{column} AS c{number}" for number, column in enumerate(columns.split(",")))
        found = db.rows(f"SELECT {named} FROM {table} WHERE user_id = ? AND session_id = ?", [user, session])
        return sorted(str([int(it) if isinstance(it, bool) else it for it in row.values()]) for row in found)

    return {table: rows(table, columns) for table, columns in SHAPES.items()}


def _fold(settings: Settings, db: Database, path: Path) -> None:
    with path.open(encoding="utf-8-sig") as file:
        try:
            messages = list(fixture_file.messages(file))
        except fixture_file.MALFORMED as error:
            cause = output.shortened(f"{type(error).__name__}: {error}", 200)
            raise UserError(f"{path} is not a turnlog fixture: {cause}") from error
    embedded.run(db, load_prices(settings), [messages])


def _load(settings: Settings, path: Path) -> None:
    """A stranger's calls must not mix with real ones, or travel on."""
    if settings.kafka or settings.database_url or settings.cxdb_url:
        raise UserError("unset TURNLOG_KAFKA, TURNLOG_DATABASE_URL and TURNLOG_CXDB_URL to load a fixture")
    with tables(settings) as db:
        if db.rows("SELECT 1 FROM archive_sessions LIMIT 1"):
            raise UserError(f"{settings.home} has records; set TURNLOG_HOME to an empty folder")
        _fold(settings, db, path)
    output.lines([f"Folded {path} into {settings.home}. See it with `turnlog sessions` and `turnlog show`."])
