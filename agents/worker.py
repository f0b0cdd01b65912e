"""The team's three agents.

raw ─► conversation ─► items ───────────────► sink ─► PostgreSQL
                    └► usage ─► cost ─► calls ─┘
"""

import asyncio
import contextlib
import ctypes
import gc
import logging
import platform
from collections.abc import Callable
from functools import partial

from aiokafka.errors import KafkaError

from ..sinks import generations, offsets, rejections, tables, unreadable
from ..sinks.database import Database
from ..sinks.offsets import Offsets
from ..sinks.postgres import Postgres
from ..sinks.unreadable import Unreadable
from ..topics import codec, kafka, rows, security
from ..topics.errors import BadRecord, UserError
from ..topics.kafka import Outgoing, Publisher, create_missing_topics
from ..topics.rows import Changes
from ..topics.settings import Settings
from ..topics.signing import Incoming
from . import faust_loop, metrics
from .announcer import announce
from .connection import Connection
from .cost import priced
from .cxdb_agent import CxdbAgent
from .doorman import Doorman
from .faust_loop import Plan
from .outbox import Outbox, dead_letter
from .pipeline import Pipeline
from .price_table import load_prices
from .pricing import Prices
from .upkeep import Upkeep

REPEAT_S = 30
M_ARENA_MAX = -8
GC_ALLOCATIONS = 20_000  # fewer than for a command, so that evicted sessions go soon

log = logging.getLogger("turnlog.worker")


class Agents:
    def __init__(self, settings: Settings, prices: Prices, publisher: Publisher, outbox: Outbox) -> None:
        self._prices, self._publisher, self._outbox = prices, publisher, outbox
        self._cache_bytes = settings.cache_mb * 2**20
        self._archive = Connection(settings.database_url, self._forget_sessions)
        self._costs, self._tables, self._seeking = (Connection(settings.database_url) for _ in range(3))
        self._forget_sessions()
        self._taken: Offsets = {}
        self.doorman = Doorman(settings)

    def _forget_sessions(self) -> None:
        self._pipeline = Pipeline(self._prices, self._cache_bytes)

    async def stored_offsets(self) -> Offsets:
        return await self._seeking.transact(offsets.stored)

    async def conversation(self, messages: list[Incoming]) -> None:
        admitted, turned_away = await self.doorman.sort(messages)

        def fold(db: Database) -> list[Outgoing]:
            for (sender, cause), count in rejections.note(db, turned_away).items():
                log.warning("rejected %s from %s: %s", count, sender or "an unknown sender", cause)
                metrics.REJECTED.inc(count)
            changes, rejected = self._pipeline.process(db, (message.value for message in admitted))
            return self._outbox.prepare(db, changes) + [dead_letter(*each) for each in rejected]

        await self._take_in(self._archive, messages, fold)
        metrics.CACHE_BYTES.set(self._pipeline.cache.size)

    async def cost(self, messages: list[Incoming]) -> None:
        batch, rejected = _read(messages)
        if rejected:
            await self._costs.transact(lambda db: unreadable.keep(db, rejected))
        done = (priced(self._prices, changes) for changes in batch)
        outgoing = [Outgoing("calls", each.user_id, each.model_dump_json().encode()) for each in done]
        await self._publisher.publish(outgoing + [dead_letter(*each) for each in rejected])

    async def sink(self, messages: list[Incoming]) -> None:
        batch, rejected = _read(messages)

        def write(db: Database) -> list[Outgoing]:
            active = {generation.id for generation in generations.hold(db)}
            wanted = [each for each in batch if each.generation in active and not each.stored]
            tables.write(db, tables.still_current(db, wanted))
            unreadable.keep(db, rejected)
            return [dead_letter(*each) for each in rejected]

        await self._take_in(self._tables, messages, write)

    async def _take_in(
        self, connection: Connection, messages: list[Incoming], work: Callable[[Database], list[Outgoing]]
    ) -> None:
        """Commits the work together with the messages' offsets, then publishes what it returns."""
        reached, taken = (
            {(each.topic, each.partition): each.offset + 1 for each in messages},
            self._taken.copy(),
        )

        def checked(db: Database) -> list[Outgoing]:
            stored = offsets.stored(db)
            if any(stored.get(place, 0) < offset for place, offset in taken.items()):
                raise UserError("the database has lost records that it held; a restart reads them again")
            outgoing = work(db)
            offsets.note(db, reached)
            return outgoing

        await self._publisher.publish(await connection.transact(checked))
        self._taken |= reached


def _read(messages: list[Incoming]) -> tuple[list[Changes], list[Unreadable]]:
    batch, rejected = [], []
    for message in messages:
        try:
            batch.append(codec.read(Changes, message.value, rows.VERSION))
        except BadRecord as error:
            rejected.append(Unreadable(f"on {message.topic}: {error}", message.value))
    return batch, rejected


class _Unrepeated(logging.Filter):
    """While a server is down, its client would log the same line many times a second."""

    def __init__(self) -> None:
        self._logged: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        line = record.pathname, record.lineno
        if record.name.startswith("aiokafka") and record.created - self._logged.get(line, 0) < REPEAT_S:
            return False
        self._logged[line] = record.created
        return True


def work(settings: Settings) -> None:
    if not settings.kafka or not settings.database_url:
        raise UserError("a worker needs TURNLOG_KAFKA and TURNLOG_DATABASE_URL")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.root.handlers[0].addFilter(_Unrepeated())
    log.setLevel(logging.INFO)
    gc.set_threshold(GC_ALLOCATIONS)
    if platform.libc_ver()[0] == "glibc":  # or each thread keeps a heap as large as its largest batch
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    with contextlib.closing(Postgres(settings.database_url)) as database:
        database.migrate()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        plan = loop.run_until_complete(_connect(settings, load_prices(settings)))
    except KafkaError as error:
        raise loop.run_until_complete(security.explained(settings, error)) from error
    faust_loop.run(settings, loop, plan)


async def _require_rights(settings: Settings) -> None:
    """Says which one is missing, where Faust would only log it."""
    try:
        async with kafka.inspecting(settings) as broker:
            await broker.lag()
    except security.Refused:
        raise
    except UserError as error:  # a new cluster has no coordinator until it is first asked for one
        log.info("%s; going on", error)


async def _connect(settings: Settings, prices: Prices) -> Plan:
    health = metrics.Health()
    url, stop_serving = await metrics.serve(settings.metrics, health)
    log.info("metrics are at %s/metrics, and health at /healthz", url)
    await create_missing_topics(settings)
    if settings.kafka_username:
        await _require_rights(settings)
    publisher = Publisher(settings, compress=True)
    await publisher.start()
    outbox = Outbox(publisher, prices)
    agents, upkeep = Agents(settings, prices, publisher, outbox), Upkeep(settings, prices, outbox, health)
    if settings.require_signatures:
        await agents.doorman.grants()
    cxdb = [CxdbAgent(settings, publisher).run] if settings.cxdb_url else []
    announcer = partial(announce, settings.database_url, publisher)
    return Plan(
        agents={("raw",): agents.conversation, ("usage",): agents.cost, ("items", "calls"): agents.sink},
        tasks=[upkeep.maintain, upkeep.watch_database, upkeep.watch_broker, announcer, *cxdb],
        stored_offsets=agents.stored_offsets,
        closers=[stop_serving, publisher.stop, agents.doorman.close],
    )
