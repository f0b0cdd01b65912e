"""The only module that imports Faust. It owns the order of work: process, await every output, ack.

Stock Faust can lose records, and each setting here closes one way:
- It acks an event whose agent raised, and `take()` acks records that nobody processed. So batches
  come from `noack_take()`, are acked in order by hand, and an error ends the process.
- Its producer ignores failed sends. So handlers publish through `topics.kafka.Publisher`.
- It drops records that were fetched during a rebalance, then seeks back only where a commit exists.
  So the consumer also seeks on partitions that have none.
- It counts a commit that a rebalance refused as done, and then ignores the acks of the records that
  it reads again. So the consumer takes that back.
- With any table declared, flow resumes before that seek. So there are no tables.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import faust
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from ..sinks.offsets import Offsets
from ..topics import security
from ..topics.errors import UserError
from ..topics.kafka import Topic, consumer_group, topic_name
from ..topics.settings import Settings
from ..topics.signing import Incoming
from . import metrics

BATCH = 100  # buffers count messages, and a message can have 1 MB
BATCH_WAIT_S = 0.05
PORTION_BYTES = 2**20  # of a batch, for one transaction, which holds them in several forms
CLOSE_WAIT_S = 2

log = logging.getLogger("turnlog.worker")


Handler = Callable[[list[Incoming]], Awaitable[None]]
Job = Callable[[], Awaitable[None]]


class Plan(NamedTuple):
    agents: dict[tuple[Topic, ...], Handler]
    tasks: list[Job]  # they run for as long as the worker
    stored_offsets: Callable[[], Awaitable[Offsets]]  # how far the database holds the topics that feed it
    closers: list[Job]


def _transport(settings: Settings, plan: Plan) -> type[driver.Transport]:
    raw, usage = topic_name(settings, "raw"), topic_name(settings, "usage")

    class RewindingConsumer(driver.Consumer):
        logger = driver.logger
        starts: Mapping[TP, int] = {}  # of the last seek

        async def _commit_offsets(
            self, offsets: Mapping[TP, int], start_new_transaction: bool = True
        ) -> bool:
            starts = self.starts
            if (
                not (done := await super()._commit_offsets(offsets, start_new_transaction))
                and self.starts is not starts
            ):
                self._committed_offset.update({tp: self.starts.get(tp) or None for tp in offsets})
            return done

        async def seek_to_committed(self) -> Mapping[TP, int]:
            """An empty or restored database lacks records that were committed. They are read again."""
            stored, committed = await plan.stored_offsets(), await super().seek_to_committed()
            if not committed:
                return committed
            starts = {}
            for tp, earliest in (await self.earliest_offsets(*committed)).items():
                start = max(committed[tp] or 0, 0)
                if tp.topic != usage:
                    start = min(start, stored.get((tp.topic, tp.partition), 0))
                if tp.topic == raw and start < earliest:
                    log.warning("%s no longer holds offsets %s to %s, never filed", tp, start, earliest - 1)
                starts[tp] = max(start, earliest)
            await self.seek_wait(starts)
            self.starts = starts
            return starts

    class Transport(driver.Transport):
        Consumer = RewindingConsumer

    return Transport


def _credentials(settings: Settings) -> Any:
    context = security.options(settings).get("ssl_context")
    if not settings.kafka_username:
        return context
    return faust.SASLCredentials(
        username=settings.kafka_username,
        password=settings.kafka_password,
        mechanism=settings.kafka_mechanism,
        ssl_context=context,
    )


class App(faust.App):
    def _create_directories(self) -> None:
        """They would hold only tables."""


def run(settings: Settings, loop: asyncio.AbstractEventLoop, plan: Plan) -> None:
    """Runs until a signal ends the process."""
    app = App(
        consumer_group(settings),
        broker=[f"kafka://{server}" for server in security.servers(settings)],
        broker_credentials=_credentials(settings),
        loop=loop,
        key_serializer="raw",
        value_serializer="raw",
        store="memory://",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        consumer_auto_offset_reset="earliest",
        consumer_metadata_max_age_ms=5000,  # how soon a new partition is read
        broker_commit_interval=1.0,
        broker_heartbeat_interval=1.0,
        broker_session_timeout=10.0,  # how long the partitions of a killed worker stand still
        broker_max_poll_records=BATCH,
        stream_buffer_maxsize=2 * BATCH,
        worker_redirect_stdouts=False,
    )
    app.transport = _transport(settings, plan)(app.conf.broker_consumer, app)
    for topics, handler in plan.agents.items():
        source, name = app.topic(*(topic_name(settings, topic) for topic in topics)), "-".join(topics)
        app.agent(source, name=name, concurrency=1)(_agent(name, handler))

    @app.task
    async def beside_the_agents(*_: Any) -> None:
        log.info("worker is ready")
        try:
            await asyncio.gather(*(task() for task in plan.tasks))
        except Exception as error:
            _stop(error)

    class Worker(faust.Worker):
        async def on_shutdown(self) -> None:
            for close in plan.closers:
                with contextlib.suppress(TimeoutError):  # what was not delivered was not acked
                    await asyncio.wait_for(close(), CLOSE_WAIT_S)

    status = 1
    try:
        worker = Worker(app, loop=loop, override_logging=False, quiet=True)
        worker.spinner = None
        worker.execute_from_commandline()
    except SystemExit as ending:
        status = int(bool(ending.code or app.crash_reason))
    finally:
        os._exit(status)  # a normal exit would wait for threads that may never hear from a server


def _agent(name: str, handler: Handler) -> Callable[[Any], Awaitable[None]]:
    async def agent(stream: Any) -> None:
        batches = stream.noack_take(BATCH, within=BATCH_WAIT_S)  # if it were collected, acks would resume
        try:
            async for events in batches:
                for messages in _portions([_incoming(event.message) for event in events]):
                    with metrics.BATCH_SECONDS.labels(name).time():
                        await handler(messages)
                for event in events:
                    await stream.ack(event)
                metrics.MESSAGES.labels(name).inc(len(events))
        except Exception as error:
            _stop(error)

    return agent


def _portions(messages: list[Incoming]) -> Iterator[list[Incoming]]:
    start = size = 0
    for end, message in enumerate(messages, 1):
        size += len(message.value)
        if size > PORTION_BYTES or end == len(messages):
            yield messages[start:end]
            start, size = end, 0


def _incoming(message: Any) -> Incoming:
    place = message.topic, message.partition, message.offset
    return Incoming(*place, message.value or b"", message.key or b"", message.headers or ())


def _stop(error: Exception) -> NoReturn:
    log.critical("stopping: %s", error, exc_info=not isinstance(error, UserError))
    os._exit(1)
