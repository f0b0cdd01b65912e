"""Times `turnlog export parquet` on many calls: in an embedded database, or in an empty PostgreSQL one.

PYTHONPATH=tests .venv/bin/python bench/parquet_export.py [CALLS] [DATABASE_URL]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dialects import ask
from harness import PROGRAM
from tape import Tape, fold

from turnlog.sinks.database import Database, open_embedded
from turnlog.sinks.postgres import Postgres
from turnlog.sinks.tables import COLUMNS
from turnlog.topics.settings import Settings

USERS, SESSION_CALLS, DAYS = 200, 50, 365


def fill(db: Database, calls: int) -> None:
    """Copies of one real row, with their own ids, tokens, costs and times."""
    seconds = f"1767400000 + n * {DAYS * 86_400 // calls}"
    at = f"strftime('%Y-%m-%dT%H:%M:%S.000000+00:00', {seconds}, 'unixepoch')"
    varied = {
        "user_id": f"'user-' || (n / {SESSION_CALLS} - n / {SESSION_CALLS * USERS} * {USERS})",
        **dict.fromkeys(("session_id", "thread_id"), f"'session-' || (n / {SESSION_CALLS})"),
        **dict.fromkeys(("id", "record_id", "response_id"), "CAST(random() AS TEXT) || n"),
        **dict.fromkeys(("revision", "input_tokens", "duration_ms"), "n"),
        "cost_usd": "n / 10000000.0",
        "started_at": f"to_timestamp({seconds})" if isinstance(db, Postgres) else at,
    }
    names = ["generation", "user_id", "id", "revision", "deleted", *COLUMNS["calls"]]
    db.rows(f"""WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {calls})
        INSERT INTO calls_rows ({", ".join(names)}) SELECT {", ".join(varied.get(n, n) for n in names)}
        FROM numbers, (SELECT * FROM calls_rows LIMIT 1) AS model""")
    db.rows("INSERT INTO folds SELECT DISTINCT generation, user_id, session_id, 1, 1 FROM calls_rows"
            " WHERE TRUE ON CONFLICT DO NOTHING")  # fmt: skip
    db.rows("ANALYZE")


def measure(what: str, folder: Path, env: dict[str, str]) -> None:
    start = time.monotonic()
    _, status, used = os.wait4(subprocess.Popen([PROGRAM, "export", "parquet", folder], env=env).pid, 0)
    assert status == 0
    cpu, size = used.ru_utime + used.ru_stime, sum(path.stat().st_size for path in folder.rglob("*.parquet"))
    print(
        f"{what}: {time.monotonic() - start:.1f} s, {cpu:.1f} s of CPU,"
        f" {used.ru_maxrss // 1024} MiB of memory, {size // 2**20} MiB of files",
        flush=True,
    )


def main(calls: str = "1000000", url: str = "") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        env, tape = {"TURNLOG_HOME": f"{scratch}/home", "TURNLOG_DATABASE_URL": url}, Tape()
        db = Postgres(url) if url else open_embedded(Settings(env))
        for session in ("first", "second"):
            ask(tape, "anthropic", headers={"session-id": session})
        fold([tape.messages[:1]], db=db)
        fill(db, int(calls))
        for what in ("first export", "nothing new"):
            measure(what, Path(scratch, "lake"), env)
        fold([tape.messages[1:]], db=db)
        measure("one new call", Path(scratch, "lake"), env)
        db.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
