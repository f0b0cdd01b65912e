"""The promises of docs/analytics.md about the views and the analyst role."""

import contextlib
import re
import uuid
from pathlib import Path

import psycopg
import pytest
from crowd import busy_tape
from dialects import ask
from downstream import in_views
from fake_provider import Reply, ToolCall
from harness import Turnlog
from psycopg.conninfo import make_conninfo
from tape import MESSAGES_URL, USER, Tape, fold

from turnlog.sinks import analysts, database, generations, parquet, views
from turnlog.sinks.postgres import Postgres
from turnlog.topics.errors import UserError

PAGE = Path(__file__).parents[1] / "docs" / "analytics.md"
PLANTED = "planted words"
TYPES = {"TEXT": "text", "BIGINT": "integer", "BOOLEAN": "boolean", "TIMESTAMPTZ": "time", "JSONB": "JSON"}
TYPES |= {"NUMERIC": "decimal"}


def documented():
    """For each view, each column's type and whether analysts lack it."""
    found = {}
    for view, section in re.findall(r"^#### `(\w+)`\n(.*?)(?=^#)", PAGE.read_text("utf-8"), re.M | re.S):
        rows = re.findall(r"^\| (`.*?) \| (\w+) \|", section, re.M)
        found[view] = {
            n: (kind, bool(mark)) for names, kind in rows for n, mark in re.findall(r"`(\w+)`(†?)", names)
        }
    place = found.pop("place")
    for view in ("sessions", "calls", "launches"):
        found[view] |= place
    return {view: dict.fromkeys(("user_id", "id"), ("text", False)) | named for view, named in found.items()}


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    if request.param == "sqlite":
        yield fold([]).db
    else:
        with contextlib.closing(Postgres(request.getfixturevalue("database_url"))) as db:
            yield fold([], db=db).db


def test_the_views_are_as_documented(db):
    """A column that is on the page stays, with its type. A new one is added to the page."""
    promised = documented()
    assert set(promised) == set(views.PUBLIC) == set(parquet.TABLES)
    for view, columns in promised.items():
        assert {n: TYPES[t] for n, t in views.columns(db, view).items()} == {
            n: c[0] for n, c in columns.items()
        }
    for view, counterpart in views.WITHOUT_TEXT.items():
        assert set(views.columns(db, counterpart)) == {n for n, c in promised[view].items() if not c[1]}

    fold([busy_tape(USER, 20).messages], db=db)
    for view, counterpart in views.WITHOUT_TEXT.items():
        named = ", ".join(views.columns(db, counterpart))
        whole, reduced = (db.rows(f"SELECT {named} FROM {each} ORDER BY id") for each in (view, counterpart))
        assert whole == reduced


@pytest.mark.parametrize("released", [2, 7])
def test_an_upgrade_leaves_what_is_built_on_the_views(released, database_url, monkeypatch):
    """So a later migration uses CREATE OR REPLACE VIEW, and never DROP VIEW."""
    with contextlib.closing(Postgres(database_url)) as db:
        with monkeypatch.context() as older:
            older.setattr(database, "MIGRATIONS", database.MIGRATIONS[:released])
            db.migrate()
        known = {row["viewname"] for row in db.rows("SELECT viewname FROM pg_views")}
        names = [view for view in (*views.PUBLIC, *views.WITHOUT_TEXT.values()) if view in known]
        for view in names:
            db.rows(f"CREATE VIEW their_{view} AS SELECT * FROM {view}")
        db.migrate()
        assert not any(in_views(db, [f"their_{view}" for view in names]).values())


class Managed:
    """A database as a provider hands it out: the workers' account owns it, and can make no role."""

    def __init__(self, url):
        self._url, self.admin, self._opened = url, Postgres(url), []
        self.worker_role, self.role = (f"{kind} {uuid.uuid4().hex[:8]}" for kind in ("Worker", "Ana-lyst"))
        for role in (self.worker_role, self.role):
            self.admin.rows(f"CREATE ROLE \"{role}\" LOGIN PASSWORD 'made up'")
        self.admin.rows(f'ALTER DATABASE {url.rpartition("/")[2]} OWNER TO "{self.worker_role}"')
        self.admin.rows("REVOKE ALL ON SCHEMA public FROM PUBLIC")
        self.worker = fold([], db=self.connect(self.worker_role)).db

    def url(self, role):
        return make_conninfo(self._url, user=role, password="made up")

    def connect(self, role):
        self._opened.append(Postgres(self.url(role)))
        return self._opened[-1]

    def close(self):
        for db in (*self._opened, self.admin):
            db.close()


@pytest.fixture
def managed(database_url):
    with contextlib.closing(Managed(database_url)) as managed:
        yield managed


def plant(db):
    tape, head = Tape(), {"session-id": "s"}
    calls = [ToolCall("Skill", {"skill": PLANTED}), ToolCall(PLANTED, {"command": PLANTED})]
    reply = Reply(PLANTED, calls, reasoning=PLANTED)
    ask(tape, "anthropic", PLANTED, reply, head, system=PLANTED, tools=[{"name": PLANTED}], **{PLANTED: 1})
    tape.exchange(
        MESSAGES_URL, {"messages": []}, {"type": "error", "error": {"message": PLANTED}}, head, status=400
    )
    fold([[*tape.messages, PLANTED.encode()]], db=db)
    [live] = generations.listed(db)
    key, text = [live.id, USER, "planted"], f'{{"command": "{PLANTED}"}}'
    into = "(generation, user_id, id, revision, deleted, session_id, {}) VALUES (?, ?, ?, 1, FALSE, 's', ?)"
    for table, column in (
        ("events", "payload"),
        ("titles", "text"),
        ("faults", "cause"),
        ("threads", "agent_type"),
    ):
        db.rows(f"INSERT INTO {table}_rows {into.format(column)}", [*key, text])
    db.rows("UPDATE sessions_rows SET approval = ?, terminal = ?, title_id = 'planted'", [text, text])
    db.rows("UPDATE calls_rows SET usage = ?, rate_limits = ?", [text, text])
    db.rows(f"CREATE TABLE added_later AS SELECT '{PLANTED}' AS text")
    db.rows("ANALYZE")  # the planner's statistics quote values


def readable(url):
    """Every relation that the role can read, the catalog's too, and whether it has the planted text."""
    found = {}
    with psycopg.connect(url, autocommit=True) as db:
        listing = """SELECT format('%I.%I', nspname, relname), relname, nspname = 'public' FROM pg_class
            JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname <> 'information_schema'"""
        for qualified, name, ours in db.execute(listing).fetchall():
            with contextlib.suppress(psycopg.errors.InsufficientPrivilege):
                text = str(db.execute(f"SELECT CAST(t AS TEXT) FROM {qualified} t").fetchall())
                if (leaks := PLANTED in text or PLANTED.encode().hex() in text) or ours:
                    found[name] = leaks
    return found


def test_an_analyst_reads_costs_and_no_text(managed, tmp_path):
    plant(managed.worker)
    hiding = {
        "items",
        "sessions",
        "threads",
        "calls",
        "events",
        "preambles",
        "drift",
        "dead_letters",
        "titles",
    }
    owners = readable(managed.url(managed.worker_role))
    assert {name for name, leaks in owners.items() if leaks} > hiding | {
        "unreadable",
        "added_later",
        "pg_stats",
    }

    machine = Turnlog(tmp_path, TURNLOG_DATABASE_URL=managed.url(managed.worker_role))
    assert "can read analyst_sessions" in machine.run("analyst", "grant", managed.role).stdout
    managed.worker.rows(f"CREATE TABLE added_last AS SELECT '{PLANTED}' AS text")
    assert readable(managed.url(managed.role)) == dict.fromkeys(views.WITHOUT_TEXT.values(), False)
    analyst = managed.connect(managed.role)
    costs = [call["cost_usd"] for call in in_views(analyst, ["analyst_calls"])["analyst_calls"].values()]
    assert len(costs) == 2 and any(costs)
    with pytest.raises(UserError, match="permission denied"):
        analyst.rows("DELETE FROM analyst_calls")

    analysts.revoke(managed.worker, managed.role)
    with pytest.raises(UserError, match="permission denied"):
        analyst.rows("SELECT * FROM analyst_calls")


def test_a_role_with_another_road_to_the_text_is_refused(managed):
    role, worker = f'"{managed.role}"', f'"{managed.worker_role}"'
    managed.admin.rows(f"ALTER ROLE {role} NOINHERIT")
    defaults = f"ALTER DEFAULT PRIVILEGES FOR ROLE {worker}"
    for opening, closing, why in (
        (f"ALTER ROLE {role} SUPERUSER", f"ALTER ROLE {role} NOSUPERUSER", "powers"),
        (f"GRANT pg_read_all_data TO {role}", f"REVOKE pg_read_all_data FROM {role}", "can read"),
        (f"GRANT {worker} TO {role}", f"REVOKE {worker} FROM {role}", "can read"),
        ("GRANT SELECT (text) ON items TO PUBLIC", "REVOKE SELECT ON items FROM PUBLIC", "can read items"),
        (
            f"{defaults} GRANT SELECT ON TABLES TO {role}",
            f"{defaults} REVOKE ALL ON TABLES FROM {role}",
            "new",
        ),
    ):
        managed.admin.rows(opening)
        with pytest.raises(UserError, match=why):
            analysts.grant(managed.worker, managed.role)
        managed.admin.rows(closing)
    with pytest.raises(UserError, match="has no role"):
        analysts.grant(managed.worker, 'x"; DROP TABLE archive; --')
    analysts.grant(managed.worker, managed.role)
    with pytest.raises(UserError, match="does not own"):
        analysts.grant(managed.connect(managed.role), managed.role)
