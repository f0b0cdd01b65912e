"""Generated sessions in bulk, and the ways to get them into a running turnlog and back out."""

import asyncio
import contextlib
import random
from functools import partial

from harness import wait_for
from story import Story
from story_clients import ClaudeCode, Codex
from tape import Tables, Tape

from turnlog.proxy_edge.spool import Spool
from turnlog.sinks.database import open_embedded
from turnlog.sinks.postgres import Postgres
from turnlog.topics import kafka
from turnlog.topics.settings import Settings

CLIENTS = {
    "claude": ClaudeCode,
    "claude with hints": partial(ClaudeCode, hints=True),
    "old claude": partial(ClaudeCode, named=False),
    "codex": Codex,
    "codex on a socket": partial(Codex, socket=True),
    "old codex": partial(Codex, ids=False),
    "old codex on a socket": partial(Codex, ids=False, socket=True),
}


def busy_tape(user, exchanges, seed=0):
    """At least that many exchanges, in sessions of every client."""
    rng, tape = random.Random(f"{user} {seed}"), Tape(user)
    while len(tape.messages) < exchanges:
        Story(rng, rng.choice(list(CLIENTS.values()))(tape, rng)).tell(turns=rng.randint(2, 8))
        tape.relaunch()
    return tape


def spool(laptop, user, messages):
    with Spool(Settings(laptop.env)) as opened:
        opened.append(user, messages)


def deliver(laptop, user, messages):
    spool(laptop, user, messages)
    laptop.run("flush")


@contextlib.contextmanager
def stored(laptop):
    url = laptop.env.get("TURNLOG_DATABASE_URL")
    with contextlib.closing(Postgres(url) if url else open_embedded(Settings(laptop.env))) as db:
        yield Tables(db)


def rows_of(tables):
    """Free of each database's order of text."""
    return {name: {(row["user_id"], row["id"]): row for row in rows} for name, rows in tables.all().items()}


def read(laptop):
    with stored(laptop) as tables:
        return rows_of(tables)


def lag(laptop):
    async def ask():
        async with kafka.inspecting(Settings(laptop.env)) as broker:
            return await broker.lag()

    return asyncio.run(ask())


def settle(laptop, seconds=90):
    """Until the workers have committed every message. The topics are read in the order of their flow."""
    if "TURNLOG_KAFKA" in laptop.env:

        def committed():
            assert lag(laptop) == dict.fromkeys(("raw", "items", "usage", "calls"), 0)
            return True

        wait_for(committed, "the workers", seconds)


def differences(got, wanted):
    """Short enough to read in a failure."""
    odd = [
        (table, got[table].get(key), wanted[table].get(key))
        for table in wanted
        for key in got[table].keys() | wanted[table].keys()
        if got[table].get(key) != wanted[table].get(key)
    ]
    return odd and [f"{len(odd)} rows differ", *odd[:3]]
