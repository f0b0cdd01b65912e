"""The HTTP server. Every view needs a visitor. Static files, the health check and signing in do not."""

import asyncio
import contextlib
import json
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

from aiohttp import web

from ..sinks.database import Unavailable
from ..sinks.queries import load_people
from ..topics.errors import UserError
from . import pages
from .ask import Ask
from .errors import Refusal, not_found
from .signin import SignIn, view_path
from .site import Site
from .views import VIEWS

THREADS = 8  # each holds a connection while it works
HEALTH = "/healthz"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
STATIC_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HTML = {"Content-Type": "text/html; charset=utf-8"}
STREAMED = ("session",)  # their templates ask nothing of the database
TREE = ("lanes", "loose_calls")  # a timeline's rows over again

log = logging.getLogger("turnlog.dashboard")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def application(site: Site, sign_in: SignIn) -> web.Application:
    threads = ThreadPoolExecutor(THREADS, "dashboard")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _check_origin(request, sign_in)
            return await handler(request)
        except web.HTTPNotFound:
            return _refused(request, not_found("page"))
        except Refusal as refusal:
            return _refused(request, refusal)
        except (UserError, sqlite3.DatabaseError) as error:  # not the visitor's fault, nor theirs to see
            log.error("%s", error)
            message = "The database or the people file cannot be used. The dashboard's log says why."
            return _refused(request, Refusal(503, "Unavailable", message))

    async def view(name: str, request: web.Request) -> web.StreamResponse:
        identity = await sign_in.identity(request)
        in_thread = partial(asyncio.get_running_loop().run_in_executor, threads)
        answer = await in_thread(partial(_answer, site, sign_in, name, identity, request))
        if isinstance(answer, web.Response):
            return answer
        response = web.StreamResponse(headers=HTML)
        with contextlib.suppress(ConnectionError):  # the visitor has gone on
            while piece := await in_thread(partial(next, answer, b"")):
                await response.prepare(request)
                await response.write(piece)
        return response

    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def secure(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(HEADERS)
        response.headers["Cache-Control"] = "no-cache" if request.path.startswith("/static/") else "no-store"
        if request.path.startswith("/static/") and response.status == 200:
            # Windows takes these from its registry, where they are often wrong.
            response.content_type = STATIC_TYPES[Path(request.path).suffix]

    async def close(_: web.Application) -> None:
        threads.shutdown(cancel_futures=True)

    app = web.Application(middlewares=[guard])
    for name in VIEWS:
        for path in ("/" if name == "usage" else f"/{name}", f"/api/{name}"):
            for base in ("", "/~{base}") if sign_in.base else ("",):
                app.router.add_get(base + path, partial(view, name), allow_head=False)
    app.add_routes([web.get(HEALTH, healthy), web.post("/auth/sign-out", sign_in.sign_out)])
    app.add_routes([*sign_in.open_routes(), web.static("/static", Path(__file__).with_name("static"))])
    app.on_response_prepare.append(secure)
    app.on_cleanup.append(close)
    return app


def _check_origin(request: web.Request, sign_in: SignIn) -> None:
    if request.path != HEALTH and not sign_in.serves(request):
        raise Refusal(421, "Wrong address", "The dashboard does not answer under this host name.")
    # Another site may link to a page. It may not fetch one, to time it or to sign someone out.
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not is_link:
        raise Refusal(403, "Refused", "Another site made this request.")


def _answer(
    site: Site, sign_in: SignIn, name: str, identity: str, request: web.Request
) -> web.Response | Iterator[bytes]:
    people = load_people(site.settings)  # each time, so that a change of rights holds at once
    with site.connect() as db:
        try:
            ask = Ask(site, db, people, identity, view_path(request), request.query)
            data = VIEWS[name](ask)
        except Unavailable:
            raise
        except UserError as error:
            raise Refusal(400, "That cannot be shown", f"{error}.") from error
        if view_path(request).startswith("/api/"):
            flat = {key: value for key, value in data.items() if key not in TREE}
            return web.json_response(text=json.dumps(flat, default=_plain))
        pieces = pages.render(name, data, ask=ask, can_sign_out=sign_in.can_sign_out)
        return pieces if name in STREAMED else _html(pieces)


def _refused(request: web.Request, refusal: Refusal) -> web.Response:
    if view_path(request).startswith("/api/"):
        return web.json_response({"error": refusal.message}, status=refusal.status)
    first = request.path.removesuffix(view_path(request)) + "/"
    return _html(pages.render("refusal", refusal=refusal, first=first), refusal.status)


def _html(pieces: Iterator[bytes], status: int = 200) -> web.Response:
    return web.Response(body=b"".join(pieces), status=status, headers=HTML)


def _plain(value: datetime | Decimal) -> str | float:
    return value.isoformat() if isinstance(value, datetime) else float(value)
