"""Ships the spool to the raw topic. A message leaves the spool only once the broker holds it."""

import asyncio
import contextlib
import logging
import threading

from aiokafka.errors import UnknownTopicOrPartitionError

from ..topics.kafka import Outgoing, Publisher, topic_name
from ..topics.settings import Settings
from .spool import Spool

RETRY_S = (0.2, 0.5, 1, 2, 5, 10)
BATCH_TIMEOUT_S = 120  # the idempotent producer would wait for a lost broker for ever


class Shipper:
    """Runs in its own thread, so that no broker can stall capture or exit."""

    def __init__(self, settings: Settings) -> None:
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)  # stderr belongs to the agent
        self._settings = settings
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _loop, _context: None)
        self._wanted = asyncio.Event()
        self._progress = threading.Condition()
        self._asked = self._served = self._failed = 0
        self.trouble: str | None = None
        threading.Thread(target=self._loop.run_until_complete, args=(self._run(),), daemon=True).start()

    def wake(self) -> None:
        self._asked += 1
        self._loop.call_soon_threadsafe(self._wanted.set)

    def drain(self, timeout: float | None, patient: bool = False) -> bool:
        """Whether all that was spooled by now is shipped. Unless patient, one failure ends the wait."""
        self.wake()
        asked = self._asked
        with self._progress:
            self._progress.wait_for(
                lambda: self._served >= asked or (self._failed >= asked and not patient), timeout
            )
        return self._served >= asked

    async def _run(self) -> None:
        failures, publisher, spool = 0, None, None
        while True:
            self._wanted.clear()
            asked = self._asked
            try:
                spool = spool or Spool(self._settings)
                for batch in spool.batches():
                    async with asyncio.timeout(BATCH_TIMEOUT_S):
                        if publisher is None:
                            publisher = Publisher(self._settings)
                            await publisher.start()
                        await publisher.publish(Outgoing("raw", each.user, each.message) for each in batch)
                failures, self.trouble, self._served = 0, None, asked
            except Exception as error:
                failures, self.trouble, self._failed = failures + 1, self._explain(error), asked
            with self._progress:
                self._progress.notify_all()
            if failures and publisher:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(publisher.stop(), 1)
                publisher = None
            pause = RETRY_S[min(failures, len(RETRY_S)) - 1] if failures else None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), pause)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, UnknownTopicOrPartitionError):
            return (
                f"the topic {topic_name(self._settings, 'raw')} does not exist (`turnlog worker` creates it)"
            )
        return f"cannot ship to Kafka at {self._settings.kafka} ({str(error) or type(error).__name__})"
