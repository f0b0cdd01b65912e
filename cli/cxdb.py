"""The CXDB sink in embedded mode: for `turnlog flush`, and as the process that follows launches."""

import contextlib
import sqlite3
import time

from ..proxy_edge.follower import lock_name
from ..proxy_edge.spool import waiting
from ..sinks.cxdb import cursors, pending
from ..sinks.cxdb.client import Client, Outage
from ..sinks.cxdb.sync import Sync
from ..sinks.database import Database, open_embedded
from ..topics import sqlite
from ..topics.errors import UserError
from ..topics.settings import Settings
from .access import process_spool
from .output import plural

LOCK = "cxdb.lock"  # a file apart, so that no query waits for CXDB
TRIES, RETRY_S = 3, 0.3
POLL_S, OUTAGE_POLL_S = 0.5, 5
IDLE_S = 300  # a follower that starts anew has to fold each open session again
BEHIND_S = 24 * 3600  # how long it stays to finish a backlog


def deliver(settings: Settings, wait: float = 60) -> None:
    """Returns once CXDB shows what the tables hold. `wait` is for another process that is writing."""
    client = Client(settings.cxdb_url, settings.cxdb_token)
    with contextlib.closing(client), contextlib.closing(open_embedded(settings)) as db:
        try:
            with sqlite.exclusive(settings.private_file(LOCK), wait):
                _drain(Sync(client), db)
        except (Outage, sqlite.Busy) as error:
            cause = error if isinstance(error, Outage) else "another process is still writing to it"
            if behind := pending.backlog(db):
                raise UserError(f"CXDB is behind on {plural(behind, 'session')}: {cause}") from None


def _drain(sync: Sync, db: Database) -> None:
    failures = 0
    while True:
        finished = sync.finished
        try:
            if not sync.run(db):
                return
        except Outage:
            failures = 0 if sync.finished > finished else failures + 1
            if failures == TRIES:
                raise
            time.sleep(RETRY_S * failures)


def follow(settings: Settings) -> None:
    with contextlib.suppress(sqlite.Busy):  # there is a follower already
        # Asked again without the lock: a launch that saw it held has left its records to this process.
        while _is_wanted(settings):
            with sqlite.exclusive(settings.home / lock_name(settings), POLL_S):
                if not _follow(settings):
                    return


def _is_wanted(settings: Settings, within: float = IDLE_S) -> bool:
    """Whether a launch with these settings has called lately, and the home is still there."""
    try:
        return time.time() - (settings.home / lock_name(settings)).stat().st_mtime < within
    except FileNotFoundError:
        return False


def _follow(settings: Settings) -> bool:
    """False if CXDB has been given another address since."""
    from ..agents.pipeline import Pipeline
    from ..agents.price_table import load_prices

    client = Client(settings.cxdb_url, settings.cxdb_token)
    sync, pipeline, has_run = Sync(client), Pipeline(load_prices(settings)), False
    with contextlib.closing(client), contextlib.closing(open_embedded(settings)) as db:
        lock = settings.private_file(LOCK)
        while _is_wanted(settings) or (_is_wanted(settings, BEHIND_S) and pending.backlog(db)):
            if waiting(settings, "embedded"):
                process_spool(settings, pipeline)
            pause = POLL_S
            try:
                with sqlite.exclusive(lock, 0):
                    if has_run and (server := cursors.server(db)) and server.url != client.url:
                        return False
                    has_run = True
                    sync.run(db)
            except (Outage, sqlite3.OperationalError) as error:
                pause = POLL_S if isinstance(error, sqlite.Busy) else OUTAGE_POLL_S
            time.sleep(pause)
    return True


if __name__ == "__main__":
    follow(Settings())
