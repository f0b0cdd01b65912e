"""The team's three agents.

raw ─► conversation ─► items ───────────────► sink ─► PostgreSQL
                    └► usage ─► cost ─► calls ─┘
"""

import asyncio
import contextlib
import logging

from aiokafka.errors import KafkaError

from ..sinks import archive, generations, tables
from ..sinks.database import Database
from ..sinks.postgres import Postgres
from ..topics import codec, rows
from ..topics.errors import BadRecord, UserError
from ..topics.kafka import Outgoing, Publisher, create_missing_topics, topic_name
from ..topics.rows import Changes
from ..topics.settings import Settings
from . import faust_loop, metrics
from .connection import Connection
from .cost import priced
from .cxdb_agent import CxdbAgent
from .faust_loop import Incoming, Plan
from .outbox import Outbox, dead_letter
from .pipeline import Pipeline
from .price_table import load_prices
from .pricing import Prices
from .upkeep import Upkeep

log = logging.getLogger("turnlog.worker")


class Agents:
    def __init__(self, settings: Settings, prices: Prices, publisher: Publisher, outbox: Outbox) -> None:
        self._url, self._raw_topic = settings.database_url, topic_name(settings, "raw")
        self._prices, self._publisher, self._outbox = prices, publisher, outbox
        self._archive = Connection(self._url, self._forget_sessions)
        self._tables, self._offsets = Connection(self._url), Connection(self._url)
        self._filed: dict[int, int] = {}
        self._forget_sessions()

    def _forget_sessions(self) -> None:
        self._pipeline = Pipeline(self._prices)

    async def filed_offsets(self) -> dict[int, int]:
        return await self._offsets.transact(lambda db: archive.filed_offsets(db, self._raw_topic))

    async def conversation(self, messages: list[Incoming]) -> None:
        offsets = {message.partition: message.offset + 1 for message in messages}

        def fold(db: Database) -> list[Outgoing]:
            stored = archive.filed_offsets(db, self._raw_topic)
            if any(stored.get(partition, 0) < offset for partition, offset in self._filed.items()):
                raise UserError("the database has lost records that it had filed; a restart reads them again")
            changes, unreadable = self._pipeline.process(db, (message.value for message in messages))
            archive.note_offsets(db, self._raw_topic, offsets)
            return self._outbox.prepare(db, changes) + [dead_letter(*each) for each in unreadable]

        await self._publisher.publish(await self._archive.transact(fold))
        self._filed |= offsets
        metrics.CACHE_BYTES.set(self._pipeline.cache.size)

    async def cost(self, messages: list[Incoming]) -> None:
        batch, dead = _read(messages)
        done = (priced(self._prices, changes) for changes in batch)
        await self._publisher.publish(
            [Outgoing("calls", each.user_id, each.model_dump_json().encode()) for each in done] + dead
        )

    async def sink(self, messages: list[Incoming]) -> None:
        batch, dead = _read(messages)

        def write(db: Database) -> None:
            active = {generation.id for generation in generations.hold(db)}
            tables.write(db, tables.still_current(db, [each for each in batch if each.generation in active]))

        if batch := [changes for changes in batch if not changes.stored]:
            await self._tables.transact(write)
        await self._publisher.publish(dead)


def _read(messages: list[Incoming]) -> tuple[list[Changes], list[Outgoing]]:
    batch, dead = [], []
    for message in messages:
        try:
            batch.append(codec.read(Changes, message.value, rows.VERSION))
        except BadRecord as error:
            dead.append(dead_letter(str(error), message.value))
    return batch, dead


def work(settings: Settings) -> None:
    if not settings.kafka or not settings.database_url:
        raise UserError("a worker needs TURNLOG_KAFKA and TURNLOG_DATABASE_URL")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log.setLevel(logging.INFO)
    with contextlib.closing(Postgres(settings.database_url)) as database:
        database.migrate()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        plan = loop.run_until_complete(_connect(settings, load_prices(settings)))
    except KafkaError as error:
        raise UserError(f"cannot use Kafka at {settings.kafka}: {error}") from error
    faust_loop.run(settings, loop, plan)


async def _connect(settings: Settings, prices: Prices) -> Plan:
    health = metrics.Health()
    url, stop_serving = await metrics.serve(settings.metrics, health)
    log.info("metrics are at %s/metrics, and health at /healthz", url)
    await create_missing_topics(settings)
    publisher = Publisher(settings, compress=True)
    await publisher.start()
    outbox = Outbox(publisher, prices)
    agents, upkeep = Agents(settings, prices, publisher, outbox), Upkeep(settings, prices, outbox, health)
    cxdb = [CxdbAgent(settings, publisher).run] if settings.cxdb_url else []
    return Plan(
        agents={("raw",): agents.conversation, ("usage",): agents.cost, ("items", "calls"): agents.sink},
        tasks=[upkeep.maintain, upkeep.watch_database, upkeep.watch_broker, *cxdb],
        raw_offsets=agents.filed_offsets,
        closers=[stop_serving, publisher.stop],
    )
