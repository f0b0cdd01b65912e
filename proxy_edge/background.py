"""Runs the relay on a thread of its own, so that the main thread is free for the child and signals."""

import socket
import threading
from collections.abc import Callable, Mapping

from .observed import Observed
from .routes import Routes

HEAD_START_S = 0.02  # a child that ends at once does not pay for loading the relay


class BackgroundRelay:
    """Starts at once. Until aiohttp has loaded, connections wait in the listener's backlog."""

    def __init__(
        self,
        listener: socket.socket,
        routes: Routes,
        environ: Mapping[str, str],
        submit: Callable[[Observed], None],
    ) -> None:
        self.trouble: str | None = None
        self._listener, self._routes, self._environ, self._submit = listener, routes, environ, submit
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._wake: Callable[[float], object] | None = None
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def stop(self, grace: float = 0) -> None:
        """Gives open exchanges `grace` seconds to end, then cuts and submits them."""
        with self._lock:
            wake, self._wake = self._wake, None
            self._stopping.set()
        # A relay that is still loading has nothing to submit, and is not waited for.
        if wake and not self.trouble:
            wake(grace)
            self._thread.join(grace + 2)

    def _run(self) -> None:
        try:
            if self._stopping.wait(HEAD_START_S):
                return
            import asyncio
            import logging

            # The terminal is the child's. Without a handler, logging falls back to stderr.
            for name in ("aiohttp", "asyncio"):
                logging.getLogger(name).addHandler(logging.NullHandler())
            try:
                from uvloop import new_event_loop  # pyright: ignore[reportMissingImports]
            except ImportError:
                from asyncio import new_event_loop
            with asyncio.Runner(loop_factory=new_event_loop) as runner:
                runner.run(self._serve())
        except Exception as error:
            self.trouble = f"the edge stopped: {error!r}"
        finally:
            self._listener.close()  # a refused connection is better than one that hangs

    async def _serve(self) -> None:
        import asyncio

        from .relay import relaying

        loop = asyncio.get_running_loop()
        stop: asyncio.Future[float] = loop.create_future()
        with self._lock:
            if self._stopping.is_set():
                return
            self._wake = lambda grace: loop.call_soon_threadsafe(stop.set_result, grace)
        async with relaying(self._listener, self._routes, self._environ, self._submit) as relay:
            grace = await stop
            if grace and relay.open:
                await asyncio.wait(relay.open, timeout=grace)
