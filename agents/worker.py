"""The team's three agents.

raw ─► conversation ─► items ───────────────► sink ─► PostgreSQL
                    └► usage ─► cost ─► calls ─┘
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from aiokafka.errors import KafkaError

from ..sinks import tables
from ..sinks.database import Database, Unavailable
from ..sinks.postgres import Postgres
from ..topics import codec, rows
from ..topics.errors import BadRecord, UserError
from ..topics.kafka import Outgoing, Publisher, Topic, create_missing_topics
from ..topics.rows import Call, Changes, Item, Preamble
from ..topics.settings import Settings
from . import faust_loop
from .cost import priced
from .pipeline import Pipeline, unreadable
from .price_table import load_prices

T = TypeVar("T")

RETRY_S = 2
CUT_TEXT = 100_000  # characters, each of which can take six bytes in JSON
CUT_MARK = "\n[cut: the table has the whole text]"

log = logging.getLogger("turnlog.worker")


class Connection:
    """One agent's way to the database. An outage only delays its work."""

    def __init__(self, url: str, on_failure: Callable[[], None] = lambda: None) -> None:
        self._url, self._on_failure = url, on_failure
        self._db: Database | None = None

    async def transact(self, work: Callable[[Database], T]) -> T:
        while True:
            try:
                return await asyncio.to_thread(self._transact, work)
            except Unavailable as error:
                log.warning("%s; trying again", error)
                if self._db:
                    self._db.close()
                self._db = None
                self._on_failure()
                await asyncio.sleep(RETRY_S)

    def _transact(self, work: Callable[[Database], T]) -> T:
        self._db = self._db or Postgres(self._url)
        with self._db.transaction():
            return work(self._db)


class Agents:
    def __init__(self, settings: Settings, publisher: Publisher) -> None:
        self._publisher, self._prices = publisher, load_prices(settings)
        self._pipeline = Pipeline()
        self._archive = Connection(settings.database_url, self._forget_sessions)
        self._tables = Connection(settings.database_url)

    async def close(self) -> None:
        await self._publisher.stop()

    def _forget_sessions(self) -> None:
        self._pipeline = Pipeline()

    async def conversation(self, messages: list[bytes]) -> None:
        await self._publisher.publish(await self._archive.transact(lambda db: self._fold(db, messages)))

    async def cost(self, messages: list[bytes]) -> None:
        batch, dead = _read(messages)
        done = (priced(self._prices, changes) for changes in batch)
        outgoing = [Outgoing("calls", each.user_id, each.model_dump_json().encode()) for each in done]
        await self._publisher.publish(outgoing + [_dead(letter) for letter in dead])

    async def sink(self, messages: list[bytes]) -> None:
        batch, dead = _read(messages)
        await self._tables.transact(lambda db: tables.write(db, batch))
        await self._publisher.publish(map(_dead, dead))

    def _fold(self, db: Database, messages: list[bytes]) -> list[Outgoing]:
        batch, dead = self._pipeline.process(db, messages)
        outgoing = [_dead(letter) for letter in dead]
        for changes in batch:
            calls = [row for row in changes.rows if isinstance(row, Call)]
            others = [row for row in changes.rows if not isinstance(row, Call)]
            outgoing += self._fitted(db, "items", changes, others)
            outgoing += self._fitted(db, "usage", changes, calls)
        return outgoing

    def _fitted(
        self, db: Database, topic: Topic, changes: Changes, some: Sequence[rows.AnyRow]
    ) -> Iterator[Outgoing]:
        """Messages that a broker with default limits takes."""
        if not some:
            return
        changes = changes.model_copy(update={"rows": some})
        if len(value := changes.model_dump_json().encode()) <= codec.PART_BYTES:
            yield Outgoing(topic, changes.user_id, value)
        elif half := len(some) // 2:
            yield from self._fitted(db, topic, changes, some[:half])
            yield from self._fitted(db, topic, changes, some[half:])
        else:
            # The row goes straight to its table. The sink then passes over the cut copy, which is no newer.
            tables.write(db, [priced(self._prices, changes)])
            if isinstance(row := some[0], Item | Preamble) and len(row.text) > CUT_TEXT + len(CUT_MARK):
                cut = row.model_copy(update={"text": row.text[:CUT_TEXT] + CUT_MARK})
                yield from self._fitted(db, topic, changes, [cut])


def _read(messages: list[bytes]) -> tuple[list[Changes], list[tables.DeadLetter]]:
    batch, dead = [], []
    for message in messages:
        try:
            batch.append(codec.read(Changes, message, rows.VERSION))
        except BadRecord as error:
            dead.append(unreadable(message, error))
    return batch, dead


def _dead(letter: tables.DeadLetter) -> Outgoing:
    log.warning("dead letter %s: %s", letter.record_id or letter.id, letter.cause)
    headers = (("cause", letter.cause.encode()), ("record", (letter.record_id or "").encode()))
    return Outgoing("dead", letter.user or "", (letter.message or b"")[: codec.PART_BYTES + 10_000], headers)


def work(settings: Settings) -> None:
    if not settings.kafka or not settings.database_url:
        raise UserError("a worker needs TURNLOG_KAFKA and TURNLOG_DATABASE_URL")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log.setLevel(logging.INFO)
    database = Postgres(settings.database_url)
    database.migrate()
    database.close()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        agents = loop.run_until_complete(_connect(settings))
    except KafkaError as error:
        raise UserError(f"cannot use Kafka at {settings.kafka}: {error}") from error
    handlers: dict[tuple[Topic, ...], faust_loop.Handler] = {
        ("raw",): agents.conversation,
        ("usage",): agents.cost,
        ("items", "calls"): agents.sink,
    }
    faust_loop.run(settings, loop, handlers, agents.close)


async def _connect(settings: Settings) -> Agents:
    await create_missing_topics(settings)
    publisher = Publisher(settings, compress=True)
    await publisher.start()
    return Agents(settings, publisher)
