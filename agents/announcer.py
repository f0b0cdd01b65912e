"""Tells the readers of the topics which generation is live.

Workers do it, not the command that switches: a crash between its commit and its message would lose the news.
"""

import asyncio
import logging
import time

from aiokafka.errors import KafkaError

from ..sinks import generations
from ..topics.kafka import Outgoing, Publisher
from ..topics.rows import Changes
from .connection import Connection

POLL_S = 0.5
REPEAT_S = 3600  # far within any retention, so that a new reader finds one

log = logging.getLogger("turnlog.worker")


async def announce(database_url: str, publisher: Publisher) -> None:
    connection, said, said_at = Connection(database_url), None, 0.0
    while True:
        now = await connection.transact(generations.standing)
        news = now.model_dump(exclude={"serial"})
        if news != said or time.monotonic() - said_at > REPEAT_S:
            changes = Changes(generation=now.live, user_id="", session_id="", stored=True, generations=now)
            try:
                await publisher.publish([Outgoing("items", "", changes.model_dump_json().encode())])
                said, said_at = news, time.monotonic()
            except KafkaError as error:
                log.warning("cannot announce the live generation: %r; trying again", error)
        await asyncio.sleep(POLL_S)
