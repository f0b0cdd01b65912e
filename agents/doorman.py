"""Turns away the raw messages that their sender had no right to send, before anything is archived."""

import asyncio
import contextlib
import logging

from aiokafka.errors import KafkaError

from ..topics import kafka, security, signing
from ..topics.keys import Keyring
from ..topics.settings import Settings
from ..topics.signing import Grant, Incoming, Rejection

RETRY_S = 1

log = logging.getLogger("turnlog.worker")


class Doorman:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connection = contextlib.AsyncExitStack()
        self._keyring: Keyring | None = None

    async def sort(self, messages: list[Incoming]) -> tuple[list[Incoming], list[tuple[Incoming, Rejection]]]:
        if not self._settings.require_signatures:
            return messages, []
        # Read after the messages were, so it has every key and revocation that came before them.
        grants = await self.grants()
        judged = await asyncio.to_thread(lambda: [(each, signing.judge(grants, each)) for each in messages])
        return [each for each, why in judged if not why], [(each, why) for each, why in judged if why]

    async def grants(self) -> dict[str, Grant]:
        """An outage only delays it."""
        while True:
            try:
                if not self._keyring:
                    broker = kafka.Inspector(self._settings)
                    self._connection.push_async_callback(broker.stop)
                    await broker.start()
                    self._keyring = Keyring(self._settings, broker)
                return await self._keyring.current()
            except (KafkaError, OSError) as error:
                if refused := await security.refusal(self._settings, error):
                    raise refused from error
                log.warning("cannot read the signing keys: %r; trying again", error)
                self._keyring = None
                await self.close()
                await asyncio.sleep(RETRY_S)

    async def close(self) -> None:
        await self._connection.aclose()
