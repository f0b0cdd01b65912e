"""Both ends of some traffic: the provider, and a client that times each call."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from traffic import Trip

TICKET = "x-bench-trip"


class Player:
    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._trips: dict[str, Trip] = {}
        self._tickets = map(str, itertools.count())
        self._sockets: dict[str, tuple[str, aiohttp.ClientWebSocketResponse]] = {}
        self.pause = 0.0  # between the chunks of a response

    @contextlib.asynccontextmanager
    async def playing(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=2**30)
        app.router.add_post("/{path:.*}", self._stream)
        app.router.add_get("/{path:.*}", self._frames)
        runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, self._listener).start()
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as self._client:
            yield
        await runner.cleanup()

    async def call(self, trip: Trip, base: str) -> float:
        """The seconds until the last byte. It fails unless the response arrives whole."""
        if trip.socket and base not in self._sockets:
            ticket = next(self._tickets)
            headers = trip.headers | {TICKET: ticket}
            self._sockets[base] = ticket, await self._client.ws_connect(base + trip.path, headers=headers)
        ticket, link = self._sockets[base] if trip.socket else (next(self._tickets), None)
        self._trips[ticket], began = trip, time.perf_counter()
        if link:
            await link.send_str(trip.body.decode())
            received = "".join([await link.receive_str() for _ in trip.chunks]).encode()
        else:
            headers = trip.headers | {TICKET: ticket}
            async with self._client.post(base + trip.path, headers=headers, data=trip.body) as response:
                received = await response.read()
        seconds = time.perf_counter() - began
        if received != b"".join(self._trips.pop(ticket).chunks):
            raise RuntimeError(f"{base} changed a response to {received[:200]!r}")
        return seconds

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        if await request.read() != self._trips[request.headers[TICKET]].body:
            raise web.HTTPBadRequest(text="the request was changed")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for chunk in self._trips[request.headers[TICKET]].chunks:
            await response.write(chunk)
            if self.pause:
                await asyncio.sleep(self.pause)
        return response

    async def _frames(self, request: web.Request) -> web.StreamResponse:
        link = web.WebSocketResponse(max_msg_size=0)
        await link.prepare(request)
        async for _ in link:
            for chunk in self._trips[request.headers[TICKET]].chunks:
                await link.send_str(chunk.decode())
        return link
