"""The only module that imports Faust. It owns the order of work: process, await every output, ack.

Stock Faust can lose records, and each setting here closes one way:
- It acks an event whose agent raised, and `take()` acks records that nobody processed. So batches
  come from `noack_take()`, are acked in order by hand, and an error ends the process.
- Its producer ignores failed sends. So handlers publish through `topics.kafka.Publisher`.
- It drops records that were fetched during a rebalance, then seeks back only where a commit exists.
  So `RewindingConsumer` also seeks on partitions that have none.
- With any table declared, flow resumes before that seek. So there are no tables.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import faust
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from ..topics.errors import UserError
from ..topics.kafka import Topic, servers, topic_name
from ..topics.settings import Settings

Handler = Callable[[list[bytes]], Awaitable[None]]

BATCH = 100  # buffers count messages, and a message can have 1 MB
BATCH_WAIT_S = 0.05
CLOSE_WAIT_S = 2

log = logging.getLogger("turnlog.worker")


class RewindingConsumer(driver.Consumer):
    logger = driver.logger

    async def seek_to_committed(self) -> Mapping[TP, int]:
        committed = await super().seek_to_committed()
        if fresh := [tp for tp, offset in committed.items() if offset is None or offset < 0]:
            await self.seek_wait(await self.earliest_offsets(*fresh))
        return committed


class Transport(driver.Transport):
    Consumer = RewindingConsumer


class App(faust.App):
    def _create_directories(self) -> None:
        """They would hold only tables."""


def run(
    settings: Settings,
    loop: asyncio.AbstractEventLoop,
    handlers: dict[tuple[Topic, ...], Handler],
    close: Callable[[], Awaitable[None]],
) -> None:
    """Runs one agent for each handler, until a signal ends the process."""
    app = App(
        f"{settings.topic_prefix}-worker",
        broker=[f"kafka://{server}" for server in servers(settings)],
        loop=loop,
        key_serializer="raw",
        value_serializer="raw",
        store="memory://",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        consumer_auto_offset_reset="earliest",
        broker_commit_interval=1.0,
        broker_heartbeat_interval=1.0,
        broker_session_timeout=10.0,  # how long the partitions of a killed worker stand still
        broker_max_poll_records=BATCH,
        stream_buffer_maxsize=2 * BATCH,
        worker_redirect_stdouts=False,
    )
    app.transport = Transport(app.conf.broker_consumer, app)
    for topics, handler in handlers.items():
        source = app.topic(*(topic_name(settings, topic) for topic in topics))
        app.agent(source, name="-".join(topics), concurrency=1)(_agent(handler))

    @app.task
    async def announce(*_: Any) -> None:
        log.info("worker is ready")

    class Worker(faust.Worker):
        async def on_shutdown(self) -> None:
            with contextlib.suppress(TimeoutError):  # what was not delivered was not acked
                await asyncio.wait_for(close(), CLOSE_WAIT_S)

    Worker(app, loop=loop, override_logging=False, quiet=True).execute_from_commandline()


def _agent(handler: Handler) -> Callable[[Any], Awaitable[None]]:
    async def agent(stream: Any) -> None:
        batches = stream.noack_take(BATCH, within=BATCH_WAIT_S)  # if it were collected, acks would resume
        try:
            async for events in batches:
                await handler([event.message.value or b"" for event in events])
                for event in events:
                    await stream.ack(event)
        except Exception as error:
            log.critical("stopping: %s", error, exc_info=not isinstance(error, UserError))
            os._exit(1)

    return agent
