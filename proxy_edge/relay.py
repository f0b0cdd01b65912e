"""Relays HTTP and SSE unchanged, and hands each model exchange over once its last byte has left."""

import asyncio
import base64
import contextlib
import functools
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from . import network
from .observed import MAX_BODY_BYTES, Observed
from .routes import LOOPBACK_NAMES, Routes, is_model_exchange
from .sockets import tunnel
from .turns import Turns

Submit = Callable[[Observed], None]

PER_HOP = frozenset(
    {
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# Node's fetch sends Sec-Fetch-Mode, but only browsers send these.
BROWSER_HEADERS = ("Origin", "Sec-Fetch-Site")
# aiohttp answers 400 above its own limits, and 8 KB is too little for Codex's turn metadata.
PARSER_OPTIONS: dict[str, Any] = {
    "auto_decompress": False,
    "max_line_size": 2**20,
    "max_field_size": 2**20,
    "max_headers": 2**12,
    "read_bufsize": 2**20,
}
CONNECT_TIMEOUT_S = 30


@contextlib.asynccontextmanager
async def relaying(
    listener: socket.socket, routes: Routes, environ: Mapping[str, str], submit: Submit
) -> AsyncIterator["Relay"]:
    """Serves `listener`. On leaving, exchanges that are still open are cut and submitted."""
    connector = aiohttp.TCPConnector(
        limit=0, ssl=network.tls_context(environ), socket_factory=functools.partial(_socket, routes.port)
    )
    async with aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        **PARSER_OPTIONS,
    ) as session:
        relay = Relay(session, routes, environ, submit)
        handlers = web.Server(relay.handle, handler_cancellation=True, access_log=None, **PARSER_OPTIONS)
        server = await asyncio.get_running_loop().create_server(handlers, sock=listener, backlog=1024)
        try:
            yield relay
        finally:
            server.close()
            for connection in handlers.connections:
                connection.force_close()
            for task in relay.open:
                task.cancel()
            await asyncio.gather(*relay.open, return_exceptions=True)


class Relay:
    def __init__(
        self, session: aiohttp.ClientSession, routes: Routes, environ: Mapping[str, str], submit: Submit
    ) -> None:
        self._session, self._routes, self._submit = session, routes, submit
        self._proxy_for = functools.cache(functools.partial(network.proxy_for, environ))
        self.open: set[asyncio.Task[Any]] = set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if refusal := _refusal(request):
            return _error(403, refusal)
        task = asyncio.current_task()
        assert task
        self.open.add(task)
        try:
            return await self._exchange(request)
        except Exception as error:
            return _failure(request, error)
        finally:
            self.open.discard(task)

    async def _exchange(self, request: web.BaseRequest) -> web.StreamResponse:
        url = URL(self._routes.url(request.raw_path, request.headers), encoded=True)
        headers = _end_to_end(request.headers)
        if url.raw_user or url.raw_password:
            login = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            headers.setdefault("Authorization", f"Basic {login}")
            url = url.with_user(None)
        observed = Observed(request.method, str(url), list(request.headers.items()), time.time())
        upgrade = _is_upgrade(request.headers)
        recorded = is_model_exchange(request.method, observed.url, socket=upgrade)
        sent, received = _Kept(observed, observed.request), _Kept(observed, observed.response)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0

        async def body() -> AsyncIterator[bytes]:
            while chunk := await request.content.readany():
                if recorded:
                    sent.add(chunk, len(chunk))
                yield chunk

        observed.ending = "client_abort"  # what holds if this task is cancelled
        try:
            try:
                async with self._session.request(
                    request.method,
                    url,
                    headers=headers,
                    data=body() if request.body_exists else None,
                    allow_redirects=False,
                    proxy=self._proxy_for(url.scheme, url.raw_host or "", url.port),
                ) as upstream:
                    observed.status, observed.response_headers = upstream.status, [*upstream.headers.items()]
                    await _write_head(request, upstream, self._routes)
                    if upstream.status == 101:
                        await tunnel(request, upstream, Turns(observed, self._submit) if recorded else None)
                        return _Sent(request, keep_alive=False)
                    while chunk := await upstream.content.readany():
                        if recorded:
                            received.add((time.time(), chunk), len(chunk))
                        await request.writer.write(chunk)
                    await request.writer.write_eof()
                observed.ending = "complete"
                response = _Sent(request, keep_alive=request.version >= aiohttp.HttpVersion11)
            except Exception as error:
                if request.transport and not request.transport.is_closing():
                    observed.ending = "upstream_abort"
                response = _failure(request, error)
                if not isinstance(response, _Sent):
                    await response.prepare(request)
                    await response.write_eof()
            if recorded and not request.content.at_eof():
                # The upstream answered or failed early. The record still needs the whole request.
                await asyncio.sleep(0)  # lets aiohttp's cancelled upload release the stream
                async for _ in body():
                    pass
            return response
        finally:
            if recorded and not upgrade:
                observed.ended = time.time()
                self._submit(observed)


class _Kept:
    """Fills one body of an exchange, or empties it for good once it passes the limit."""

    def __init__(self, observed: Observed, pieces: list[Any]) -> None:
        self._observed, self._pieces, self._size = observed, pieces, 0

    def add(self, piece: Any, size: int) -> None:
        self._size += size
        if self._size <= MAX_BODY_BYTES:
            self._pieces.append(piece)
        else:
            self._pieces.clear()
            self._observed.omitted = "too_large"


class _Sent(web.StreamResponse):
    """A response that is already on the wire. An ordinary one would gain Date, Server and Content-Type."""

    def __init__(self, request: web.BaseRequest, *, keep_alive: bool) -> None:
        super().__init__()
        self._reusable = keep_alive and request.keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._reusable

    async def prepare(self, request: web.BaseRequest) -> None:
        """The head has been sent."""

    async def write_eof(self, data: bytes = b"") -> None:
        """The body has been sent, or must stay cut."""


async def _write_head(request: web.BaseRequest, upstream: aiohttp.ClientResponse, routes: Routes) -> None:
    headers = _end_to_end(upstream.headers)
    if 300 <= upstream.status < 400 and "Location" in headers:
        headers["Location"] = routes.location(headers["Location"], request.raw_path, request.headers)
    bodiless = request.method == "HEAD" or upstream.status in (101, 204, 304)
    if not bodiless and "Content-Length" not in headers and request.version >= aiohttp.HttpVersion11:
        headers["Transfer-Encoding"] = "chunked"
        request.writer.enable_chunking()
    await request.writer.write_headers(f"HTTP/1.1 {upstream.status} {upstream.reason or ''}", headers)
    # If some of the body is here already, the head leaves in one packet with it.
    if not upstream.content.total_bytes or upstream.content.exception():
        request.writer.send_headers()


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    dropped = PER_HOP.union(name.strip() for name in headers.get("Connection", "").lower().split(","))
    if _is_upgrade(headers):
        dropped -= {"connection", "upgrade"}
    # aiohttp's client keeps the repeats of a header only if they are spelled alike.
    spellings: dict[str, str] = {}
    return CIMultiDict(
        (spellings.setdefault(lower, name), value)
        for name, value in headers.items()
        if (lower := name.lower()) not in dropped
    )


def _is_upgrade(headers: CIMultiDictProxy[str]) -> bool:
    return headers.get("Upgrade", "").lower() == "websocket"


def _refusal(request: web.BaseRequest) -> str | None:
    if any(name in request.headers for name in BROWSER_HEADERS):
        return "the edge does not serve browsers"
    with contextlib.suppress(ValueError):
        host = urlsplit("//" + request.headers.get("Host", "")).hostname
        if host in LOOPBACK_NAMES and request.raw_path.startswith("/"):
            return None
    return "the edge serves only its own loopback address"


def _failure(request: web.BaseRequest, error: Exception) -> web.StreamResponse:
    if request.writer.output_size:
        # Closing without the body's end tells the client that the stream broke.
        request.protocol.force_close()
        return _Sent(request, keep_alive=False)
    # Never 400, which makes Claude Code retry with other features and models. The text of other
    # errors can quote a URL, and with it a proxy's password.
    detail = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
    return _error(502, f"no answer from the upstream: {detail}")


def _error(status: int, message: str) -> web.Response:
    """In a shape that the SDKs of both providers show to the user."""
    error = {"type": "api_error", "message": f"turnlog: {message}"}
    return web.json_response({"type": "error", "error": error}, status=status)


def _socket(own_port: int, address: aiohttp.AddrInfoType) -> socket.socket:
    """Opens an outgoing socket. Only here, after name lookup, does every loop to the edge show."""
    family, kind, protocol, _, (host, port, *_) = address
    if port == own_port and (network.is_loopback(str(host)) or host == "0.0.0.0"):
        raise OSError("it is the edge itself")
    opened = socket.socket(family, kind, protocol)
    # With no read timeout, only this ever ends a call whose peer has vanished.
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return opened
