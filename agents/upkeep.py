"""What a worker does beside its agents: replays, retention, reports, and watching the broker."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from ..sinks import generations
from ..sinks.database import Database
from ..sinks.generations import Lag
from ..topics import kafka
from ..topics.errors import UserError
from ..topics.rows import Changes
from ..topics.settings import Settings
from . import metrics
from .connection import Connection
from .outbox import Outbox
from .pipeline import Pipeline
from .pricing import Prices
from .reporting import Reporting

POLL_S = 0.5
EXPIRY_S = 600
WATCH_S = 5

log = logging.getLogger("turnlog.worker")


class Upkeep:
    def __init__(self, settings: Settings, prices: Prices, outbox: Outbox, health: metrics.Health) -> None:
        self._settings, self._prices, self._outbox, self._health = settings, prices, outbox, health
        self._connection = Connection(settings.database_url, self._forget_sessions)
        self._reporting = Reporting(settings)
        self._forget_sessions()

    def _forget_sessions(self) -> None:
        self._pipeline = Pipeline(self._prices, self._settings.cache_mb * 2**19)

    async def maintain(self) -> None:
        await asyncio.gather(self._keep_rows(), self._reporting.run())

    async def _keep_rows(self) -> None:
        expired_at = -EXPIRY_S
        while True:
            if time.monotonic() - expired_at > EXPIRY_S and (before := self._settings.expiry()):
                await self._repeat(lambda db, before=before: self._pipeline.expire(db, before))
                expired_at = time.monotonic()
            for lag in await self._connection.transact(generations.lags):
                await self._catch_up(lag)
            self._forget_sessions()  # or a finished replay would hold its memory
            await asyncio.sleep(POLL_S)

    async def _catch_up(self, lag: Lag) -> None:
        """Each worker takes a user that no other has. The claim only saves work."""
        claim = f"catch up {lag.generation.id} {lag.user}"
        if not lag.generation.paused and await self._connection.transact(lambda db: db.claim(claim)):
            if steps := await self._repeat(
                lambda db: self._pipeline.catch_up(db, lag.generation.id, lag.user)
            ):
                log.info(
                    "folded %s's archive into generation %s in %s steps", lag.user, lag.generation.id, steps
                )
            await self._connection.transact(lambda db: db.release(claim))

    async def _repeat(self, step: Callable[[Database], list[Changes] | None]) -> int:
        def once(db: Database) -> bool:
            changes = step(db)
            self._outbox.prepare(db, changes or [])
            return changes is not None

        steps = 0
        while await self._connection.transact(once):
            steps += 1
        return steps

    async def watch_database(self) -> None:
        connection = Connection(self._settings.database_url)
        while True:
            lags = await connection.transact(generations.lags)
            for name, live in (("live", True), ("other", False)):
                metrics.BEHIND.labels(name).set(
                    sum(lag.records for lag in lags if lag.generation.live == live)
                )
            self._health.answered("PostgreSQL")
            await asyncio.sleep(WATCH_S)

    async def watch_broker(self) -> None:
        while True:
            with contextlib.suppress(UserError, OSError):
                async with kafka.inspecting(self._settings) as broker:
                    while True:
                        for topic, lag in (await asyncio.wait_for(broker.lag(), 2 * WATCH_S)).items():
                            metrics.LAG.labels(topic).set(lag)
                        self._health.answered("Kafka")
                        await asyncio.sleep(WATCH_S)
            await asyncio.sleep(WATCH_S)
