"""Ships the spool to the raw topic. A message leaves the spool only once the broker holds it."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from aiokafka.errors import UnknownTopicOrPartitionError

from ..topics import security
from ..topics.errors import UserError
from ..topics.kafka import Publisher, topic_name
from ..topics.settings import Settings
from .envelopes import Envelopes
from .spool import Spool

# The idempotent producer would wait for a lost broker for ever. A stalled batch, the longest pause
# and a new connection add up to less than a minute.
RETRY_S = (0.2, 0.5, 1, 2, 5)
REFUSED_RETRY_S = (*RETRY_S, 30)
CONNECT_TIMEOUT_S = 10
BATCH_TIMEOUT_S = 30
BATCH_BYTES = 2**19  # small enough for a slow uplink to meet that timeout


class Shipper:
    """Runs in its own thread, so that no broker can stall capture or exit."""

    def __init__(self, settings: Settings) -> None:
        for name in ("aiokafka", "asyncio"):  # stderr belongs to the agent
            logging.getLogger(name).addHandler(logging.NullHandler())
        self._settings = settings
        self._publisher: Publisher | None = None
        self._progress = threading.Condition()
        self._asked = self._taken = self._served = self._failed = self._failures = 0
        self.trouble: str | None = None
        self.refused = False  # whether the trouble is a login, a certificate or a right, and no outage
        threading.Thread(target=self._run, name="shipper", daemon=True).start()

    def wake(self) -> int:
        with self._progress:
            self._asked += 1
            self._progress.notify_all()
            return self._asked

    def drain(self, timeout: float | None, patient: bool = False) -> bool:
        """Waits until all that is spooled has shipped. A refusal, or unless patient any failure, ends it."""
        asked = self.wake()
        with self._progress:
            self._progress.wait_for(
                lambda: self._served >= asked or (self._failed >= asked and (self.refused or not patient)),
                timeout,
            )
        return self._served >= asked

    def _run(self) -> None:
        while True:
            # A loop for each connection: closing it ends whatever tasks a stuck producer leaves.
            with contextlib.suppress(Exception, asyncio.CancelledError):
                asyncio.run(self._until_failure())
            pauses = REFUSED_RETRY_S if self.refused else RETRY_S
            self._wait(pauses[min(self._failures, len(pauses)) - 1])

    def _wait(self, timeout: float | None) -> None:
        with self._progress:
            self._progress.wait_for(lambda: self._asked > self._taken, timeout)

    async def _until_failure(self) -> None:
        asyncio.get_running_loop().set_default_executor(_DaemonThreads())
        try:
            while True:
                self._taken = self._asked
                await self._ship()
                with self._progress:
                    self._failures, self.trouble, self._served = 0, None, self._taken
                    self.refused = False
                    self._progress.notify_all()
                await asyncio.to_thread(self._wait, None)
        except Exception as error:
            refusal = await security.refusal(self._settings, error)
            with self._progress:
                self._failures += 1
                self.trouble, self._failed = self._explain(refusal or error), self._taken
                self.refused = bool(refusal)
                self._progress.notify_all()
        finally:
            publisher, self._publisher = self._publisher, None
            if publisher:
                await publisher.abandon()

    async def _ship(self) -> None:
        if not (spool := Spool.existing(self._settings)):
            return
        with spool:
            for batch in spool.batches(BATCH_BYTES):
                if self._publisher is None:
                    self._publisher = Publisher(self._settings)
                    self._envelopes = Envelopes(self._settings)
                    async with asyncio.timeout(CONNECT_TIMEOUT_S):
                        await self._publisher.start()
                        await self._envelopes.open(self._publisher)
                async with asyncio.timeout(BATCH_TIMEOUT_S):
                    await self._publisher.publish(map(self._envelopes.around, batch))

    def _explain(self, error: Exception) -> str:
        if isinstance(error, UserError):
            return str(error)
        if isinstance(error, UnknownTopicOrPartitionError):
            name = error.args[0] if error.args else topic_name(self._settings, "raw")
            return f"the topic {name} does not exist (`turnlog worker` creates it)"
        cause = "no answer" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
        return f"cannot ship to Kafka at {self._settings.kafka} ({cause})"


class _DaemonThreads(ThreadPoolExecutor):
    """Python joins a pool's threads at exit, so a name lookup that hangs would hold the launch."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return future
