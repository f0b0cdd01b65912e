"""A worker's way to PostgreSQL. An outage only delays its work."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..sinks.database import Unavailable
from ..sinks.postgres import Postgres
from . import metrics

T = TypeVar("T")

RETRY_S = 1

log = logging.getLogger("turnlog.worker")


class Connection:
    def __init__(self, url: str, on_failure: Callable[[], None] = lambda: None) -> None:
        self._url, self._on_failure = url, on_failure
        self._db: Postgres | None = None
        # One thread: a cancelled caller's transaction runs on.
        self._thread = ThreadPoolExecutor(1, "database")

    async def transact(self, work: Callable[[Postgres], T]) -> T:
        while True:
            try:
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work)
            except Unavailable as error:
                log.warning("%s; trying again", error)
                metrics.DATABASE_FAILURES.inc()
                self._on_failure()
                await asyncio.sleep(RETRY_S)

    def _transact(self, work: Callable[[Postgres], T]) -> T:
        self._db = db = self._db or Postgres(self._url)
        try:
            with db.transaction():
                return work(db)
        except Unavailable:
            db.close()
            self._db = None
            raise
