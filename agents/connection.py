"""A worker's way to PostgreSQL. An outage only delays its work."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

from ..sinks.database import Unavailable
from ..sinks.postgres import Postgres
from . import metrics

T = TypeVar("T")

RETRY_S = 1

log = logging.getLogger("turnlog.worker")


class Connection:
    """For one task at a time."""

    def __init__(self, url: str, on_failure: Callable[[], None] = lambda: None) -> None:
        self._url, self._on_failure = url, on_failure
        self._db: Postgres | None = None

    async def transact(self, work: Callable[[Postgres], T]) -> T:
        while True:
            try:
                return await asyncio.to_thread(self._transact, work)
            except Unavailable as error:
                log.warning("%s; trying again", error)
                metrics.DATABASE_FAILURES.inc()
                if self._db:
                    self._db.close()
                self._db = None
                self._on_failure()
                await asyncio.sleep(RETRY_S)

    def _transact(self, work: Callable[[Postgres], T]) -> T:
        self._db = self._db or Postgres(self._url)
        with self._db.transaction():
            return work(self._db)
