"""Runs commands in this process, on a database of either kind that a test fills by hand."""

import contextlib
import io
import itertools
import json
import os
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple
from unittest import mock

import pytest
from tape import USER

from turnlog.cli.main import main
from turnlog.sinks import generations, tables
from turnlog.sinks.database import open_embedded
from turnlog.sinks.postgres import Postgres
from turnlog.topics.rows import Call, Changes, Item, Session
from turnlog.topics.settings import Settings

KINDS = ["sqlite", "postgres"]
NOON = datetime(2026, 6, 1, 12, tzinfo=UTC)
_numbers = itertools.count(1)


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def lines(self):
        """Without the padding of columns."""
        assert self.status == 0, self.err
        return [" ".join(line.split()) for line in self.out.splitlines() if line]

    def refuses(self, message, status=1):
        return (self.status, self.out) == (status, "") and message in self.err and "Traceback" not in self.err


def run(*words, **variables):
    """Keywords become the only TURNLOG_ variables."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TURNLOG_")}
    with (
        mock.patch.dict(os.environ, kept | variables, clear=True),
        mock.patch.object(sys, "argv", ["turnlog", *words]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Done(ended.value.code, out.getvalue(), err.getvalue())


class Store:
    """Calling it runs a command."""

    def __init__(self, variables):
        self.variables, self.home = variables, Settings(variables).home
        self.url = variables.get("TURNLOG_DATABASE_URL")
        self.db = Postgres(self.url) if self.url else open_embedded(Settings(variables))
        self.db.migrate()

    def __call__(self, *words, **variables):
        return run(*words, **self.variables | variables)

    def write(self, *rows):
        generation = generations.listed(self.db)[0].id
        changes = Changes(
            generation=generation, user_id="", session_id="", revision=next(_numbers), rows=list(rows)
        )
        with self.db.transaction():
            tables.write(self.db, [changes])


@contextlib.contextmanager
def store_of(request, home):
    """For a fixture whose parameter is one of KINDS."""
    variables = {"TURNLOG_HOME": str(home)}
    with contextlib.ExitStack() as stack:
        if request.param == "postgres":
            server, name = request.getfixturevalue("postgres"), f"test_{uuid.uuid4().hex[:12]}"
            variables["TURNLOG_DATABASE_URL"] = server.create_database(name)
            stack.callback(server.drop_database, name)
        store = Store(variables)
        stack.callback(store.db.close)
        yield store


def _row(model, defaults, fields):
    return model(**{"user_id": USER, "id": f"row-{next(_numbers):06}"} | defaults | fields)


def call(cost="1", at=NOON, **fields):
    defaults = {"session_id": "s", "thread_id": "t", "record_id": "r", "family": "anthropic", "upstream": ""}
    defaults |= {"status": "completed", "http_status": 200, "duration_ms": 1, "started_at": at}
    return _row(Call, defaults | {"cost_usd": cost and Decimal(cost)}, fields)


def item(text="", kind="prompt", at=NOON, **fields):
    defaults = {"session_id": "s", "thread_id": "t", "parent_id": None, "position": next(_numbers)}
    return _row(Item, defaults | {"kind": kind, "text": text, "size": 1, "record_id": "r", "at": at}, fields)


def session(name="s", at=NOON, **fields):
    defaults = {"id": name, "launch_id": "l", "started_at": at, "last_at": at, "parser_version": 1}
    return _row(Session, defaults, fields)
