"""The team's CXDB sink. The topics only wake it: what to write, it reads from the tables.

It has its own consumer group, thread and connection, so an outage of CXDB holds up nothing else.
The consumer never waits for CXDB, and a wake-up that it loses is made up for by the next poll.
"""

import asyncio
import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor

from aiokafka.errors import KafkaError

from ..sinks.cxdb import pending
from ..sinks.cxdb.client import Client
from ..sinks.cxdb.sync import Sync
from ..sinks.postgres import Postgres
from ..topics import kafka
from ..topics.errors import UserError
from ..topics.kafka import Publisher
from ..topics.settings import Settings
from . import metrics
from .connection import Connection
from .outbox import dead_letter

LOCK = "cxdb"
# A wake-up can come before its rows are stored. So it polls soon after one, then ever more slowly.
SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.1, 5

log = logging.getLogger("turnlog.worker")


class CxdbAgent:
    def __init__(self, settings: Settings, publisher: Publisher) -> None:
        self._settings, self._publisher = settings, publisher
        self._sync = Sync(Client(settings.cxdb_url, settings.cxdb_token), self._dead_letter)
        self._loop, self._thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "cxdb")
        self._woken = asyncio.Event()
        self._db: Postgres | None = None

    async def run(self) -> None:
        await asyncio.gather(self._listen(), self._write(), self._measure())

    async def _listen(self) -> None:
        while True:
            consumer = kafka.listening(self._settings, "cxdb", "items", "calls")
            try:
                await consumer.start()
                async for _ in consumer:
                    self._woken.set()
            except (KafkaError, OSError) as error:
                log.warning("the CXDB sink hears nothing from Kafka, and polls: %r", error)
            with contextlib.suppress(KafkaError, OSError):
                await consumer.stop()
            await asyncio.sleep(LONGEST_WAIT_S)

    async def _write(self) -> None:
        wait, trouble = SHORTEST_WAIT_S, None
        while True:
            self._woken.clear()
            finished = self._sync.finished
            try:
                await self._loop.run_in_executor(self._thread, self._pass)
                trouble = None
            except Exception as error:  # even a bug here must not stop the other agents
                metrics.CXDB_FAILURES.inc()
                if str(error) != trouble:
                    log.warning("%s; trying again", error, exc_info=not isinstance(error, UserError))
                trouble = str(error)
            wait = SHORTEST_WAIT_S if self._sync.finished > finished else min(2 * wait, LONGEST_WAIT_S)
            if not trouble:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), wait)
                    wait = SHORTEST_WAIT_S
            await asyncio.sleep(wait if trouble else SHORTEST_WAIT_S)

    def _pass(self) -> None:
        """The lock and the cursors share a connection: a writer that loses the lock moves no cursor."""
        db = self._db = self._db or Postgres(self._settings.database_url)
        try:
            if db.claim(LOCK):
                self._sync.run(db)
                db.release(LOCK)
        except Exception:
            self._db = None
            db.close()
            raise

    def _dead_letter(self, user: str, record_id: str, cause: str) -> None:
        sending = self._publisher.publish([dead_letter(cause, b"", user, record_id)])
        asyncio.run_coroutine_threadsafe(sending, self._loop).result()

    async def _measure(self) -> None:
        connection = Connection(self._settings.database_url)
        while True:
            metrics.CXDB_BACKLOG.set(await connection.transact(pending.backlog))
            await asyncio.sleep(LONGEST_WAIT_S)
