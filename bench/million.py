"""Every command and page that reads the tables, on many calls; and the backfill of CXDB."""

import contextlib
import shlex
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import httpx
from fake_cxdb import FakeCxdb
from harness import Turnlog
from local_cluster import LocalCluster
from machine import Figure, run, typical
from replay import raw
from tape import fold
from traffic import generated

from turnlog.sinks.database import Database, open_embedded
from turnlog.sinks.postgres import Postgres
from turnlog.sinks.queries import sums
from turnlog.sinks.tables import COLUMNS
from turnlog.topics.settings import Settings

MODELS, SESSION_CALLS, USERS, DAYS = 20, 50, 200, 90  # models are the sessions that the others copy
IDS = ("id", "session_id", "thread_id", "parent_id", "model_call_id", "last_input_id", "response_id")
TIMES = ("at", "started_at", "last_at")
COMMANDS = (
    *(f"usage --by {group}" for group in ("day", "user", "repository", "model", "label", "tool", "skill")),
    *(
        "usage --since 7d --tz Asia/Kolkata",
        "sessions",
        "show latest",
        "search return",
        "search zebra_crossing",
    ),
    *("prompts", "cache", "events latest", "status", "dead"),
)
ONCE = {
    "turnlog export parquet, the first": "export parquet lake",
    "turnlog export parquet, nothing new": "export parquet lake",
    "turnlog export calls": "export calls",
    "turnlog export items, of one user": "export items --user user-7",
    "turnlog forget user": "forget user bench --yes",
}
PAGES = ("", "?by=tool", "sessions", "search?q=return", "cache", "prompts", "limits", "fleet")


def fill(db: Database, calls: int, seed: int) -> None:
    """A few sessions go through the stages. The rest are copies with their own ids, users and times."""
    fold([raw(generated("claude", SESSION_CALLS, seed + number)) for number in range(MODELS)], db=db)
    copies = calls // (MODELS * SESSION_CALLS) - 1
    back = f"n * {DAYS * 86400 // (copies + 1)}"
    earlier = {
        "postgresql": f"{{}} - {back} * INTERVAL '1 second'",
        "sqlite": f"strftime('%Y-%m-%dT%H:%M:%f000+00:00', {{}}, (-{back}) || ' seconds')",
    }[db.DIALECT]
    varied = {
        "user_id": f"'user-' || (n - n / {USERS} * {USERS})",
        "repository": "'example.com/repository-' || (n / 7 - n / 280 * 40)",
        "text": "substr(text, 1, 150)",
        **{name: f"{name} || '-' || n" for name in IDS},
        **{name: earlier.format(name) for name in TIMES},
    }
    for table in ("sessions", "threads", "items", "calls"):
        names = ["generation", "user_id", "id", "revision", "deleted", *COLUMNS[table]]
        numbers = f"SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {copies}"
        values = ", ".join(varied.get(name, name) for name in names)
        with db.transaction():
            db.rows(f"""WITH RECURSIVE copies (n) AS ({numbers}) INSERT INTO {table}_rows ({", ".join(names)})
                SELECT {values} FROM copies CROSS JOIN {table}_rows""")
    db.rows(
        "INSERT INTO folds SELECT generation, user_id, id, 1, 1 FROM sessions_rows WHERE user_id <> 'bench'"
    )
    if isinstance(db, Postgres):
        db.rows("VACUUM ANALYZE")
        for user, sessions in sums.due(db):  # as a worker does
            with db.transaction():
                sums.add_up(db, user, sessions)
        db.rows("VACUUM ANALYZE")


def reports(args: Namespace, folder: Path) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        laptop = Turnlog(folder / "laptop", TURNLOG_USER="bench")
        if args.postgres:
            server = stack.enter_context(LocalCluster(folder / "cluster").postgres)
            laptop.env["TURNLOG_DATABASE_URL"] = url = server.create_database("bench")
        db = Postgres(url) if args.postgres else open_embedded(Settings(laptop.env))
        fill(stack.enter_context(contextlib.closing(db)), args.calls, args.seed)
        for command in COMMANDS:  # the first of a kind makes the sums or the index that it needs
            words = laptop.program, *shlex.split(command)
            first, later = 1000 * run(laptop, *words).wall, typical(laptop, *words, times=3)
            yield Figure(
                f"turnlog {command}{f' (the first took {first / 1000:.0f} s)' * (first > later + 2000)}",
                later,
                "ms",
            )
        yield from _pages(laptop)
        for name, command in ONCE.items():
            if not (args.postgres and "forget" in command):  # there, it is the workers' job
                yield Figure(name, run(laptop, "sh", "-c", f"turnlog {command} >/dev/null").wall, "s")


def _pages(laptop: Turnlog) -> Iterator[Figure]:
    server = laptop.start("dashboard", "--port", "0", "--no-open", stdout=subprocess.PIPE, text=True)
    try:
        base, _, token = server.stdout.readline().split()[-1].partition("?token=")
        with httpx.Client(base_url=base, headers={"Authorization": f"Bearer {token}"}, timeout=600) as client:
            latest = client.get("api/sessions").json()["sessions"][0]
            for page in (*PAGES, f"session?user={latest['user_id']}&id={latest['id']}"):
                seconds = max(client.get(page).raise_for_status().elapsed.total_seconds() for _ in range(2))
                yield Figure(f"The page /{page.partition('?user')[0]}", 1000 * seconds, "ms")
    finally:
        server.terminate()
        server.wait()


def cxdb(args: Namespace, folder: Path) -> Iterator[Figure]:
    """Against the tests' stand-in, so the figure is turnlog's own CPU time."""
    for name, sessions, requests in (
        ("", 10, 50),
        ("ten times the sessions", 100, 50),
        ("ten times longer", 10, 500),
    ):
        with FakeCxdb() as server:
            laptop = Turnlog(folder / f"{time.monotonic_ns()}", TURNLOG_CXDB_URL=server.url)
            with contextlib.closing(open_embedded(Settings(laptop.env))) as db:
                fold((raw(generated("claude", requests, args.seed + n)) for n in range(sessions)), db=db)
            cpu = run(laptop, laptop.program, "flush", "--timeout", "600").cpu
            yield Figure(
                f"CXDB backfill per turn, {name or 'ten sessions'}", 1000 * cpu / len(server.turns), "ms"
            )
