"""Relays a WebSocket as plain bytes, once its upgrade has passed through the HTTP relay.

The edge is not an end of the socket. So fragments, compression, pings, close codes and a missing
close frame all arrive as they were sent, and a fault in reading them cannot reach either peer.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import aiohttp
from aiohttp import web

from .turns import Side, Turns


async def tunnel(request: web.BaseRequest, upstream: aiohttp.ClientResponse, turns: Turns | None) -> None:
    """Joins the two connections until one of them ends."""
    assert upstream.connection and upstream.connection.protocol is not None
    client_http, server_http = request.protocol, upstream.connection.protocol
    ended: asyncio.Future[Side] = asyncio.get_running_loop().create_future()

    read = turns.feed if turns else lambda side, data: None
    client = _End("client", client_http, server_http.transport, read, ended)
    server = _End("server", server_http, client_http.transport, read, ended)
    closer: Side = "client"  # what holds if this task is cancelled
    try:
        # aiohttp gives a new parser the bytes that came right behind the handshake.
        client_http.set_parser(cast(Any, client))
        server_http.set_parser(server, None)
        client.take_over()
        server.take_over()
        closer = await ended
    finally:
        client_http.force_close()
        if turns:
            turns.close(closer)


class _End(asyncio.Protocol):
    """One of the two connections. It writes what it receives to the other, at the other's pace."""

    def __init__(
        self,
        side: Side,
        http: Any,
        peer: asyncio.Transport | None,
        read: Callable[[Side, bytes], None],
        ended: "asyncio.Future[Side]",
    ) -> None:
        self._side: Side = side
        self._http, self._peer, self._read, self._ended = http, peer, read, ended

    def take_over(self) -> None:
        if self._http.transport and not self._http.transport.is_closing():
            self._http.transport.set_protocol(self)
        else:
            self.feed_eof()

    def data_received(self, data: bytes) -> None:
        if self._peer and not self._peer.is_closing():
            self._peer.write(data)
        self._read(self._side, data)

    def pause_writing(self) -> None:
        if self._peer and not self._peer.is_closing():
            self._peer.pause_reading()

    def resume_writing(self) -> None:
        if self._peer and not self._peer.is_closing():
            self._peer.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.feed_eof()
        self._http.connection_lost(exc)

    # The two methods that aiohttp calls on a parser.

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.data_received(data)
        return False, b""

    def feed_eof(self) -> None:
        if not self._ended.done():
            self._ended.set_result(self._side)
