"""`turnlog dashboard`."""

import asyncio
import contextlib
import html
import logging
import os
import signal
import socket
import sqlite3
import sys
import tempfile
import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output

if TYPE_CHECKING:
    from yarl import URL

    from ..dashboard.signin import SignIn
    from ..dashboard.site import Site

PORT = 8788
SPOOL_EVERY_S = 1

log = logging.getLogger("turnlog.dashboard")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="beyond loopback it needs OIDC; default: %(default)s"
    )
    listening_arguments(parser, PORT)


def listening_arguments(parser: ArgumentParser, port: int) -> None:
    parser.add_argument("--port", type=int, default=port, help="0 takes a free one; default: %(default)s")
    parser.add_argument("--no-open", action="store_true", help="do not open a browser")


def run(settings: Settings, args: Namespace) -> None:
    serve(settings, args.host, args.port, not args.no_open)


def serve(settings: Settings, host: str, port: int, browse: bool, synthetic: bool = False) -> None:
    from ..dashboard.signin import Token, is_loopback

    origin = _origin(settings)
    if not origin and not is_loopback(host):
        raise UserError(f"to listen on {host}, beyond loopback, set up sign-in: oidc_issuer is not set")
    logging.basicConfig(format="turnlog: %(message)s")
    site = _site(settings, synthetic)
    with _listener(host, port) as listener, _spool_processed(settings), contextlib.ExitStack() as stack:
        if origin:
            sign_in, address = _oidc(site, origin), str(origin)
        else:
            bound, port = listener.getsockname()[:2]
            sign_in = Token(settings.user)
            bound = f"[{bound}]" if ":" in bound else bound
            address = f"http://{bound}:{port}{sign_in.base}/?token={sign_in.token}"
            if browse and _has_desktop():
                _browse(stack.enter_context(tempfile.TemporaryDirectory()), address)
        asyncio.run(_served(site, sign_in, listener, address))


def _origin(settings: Settings) -> "URL | None":
    """Where a team reaches the dashboard. None without OIDC."""
    from yarl import URL

    from ..dashboard.signin import is_loopback

    names = ("oidc_issuer", "oidc_client_id", "dashboard_url")
    if not (missing := [name for name in names if not getattr(settings, name)]):
        for name in ("oidc_issuer", "dashboard_url"):
            try:
                url = URL(getattr(settings, name))
            except ValueError as error:
                raise UserError(f"{name} is not a URL: {error}") from None
            if not url.host or (
                url.scheme != "https" and not (url.scheme == "http" and is_loopback(url.host))
            ):
                raise UserError(f"{name} must begin with https://, unless it is on loopback")
        if (url := URL(settings.dashboard_url)).path_qs != "/":
            raise UserError("dashboard_url must have no path: the dashboard needs a host name of its own")
        return url.origin()
    if len(missing) < len(names):
        raise UserError(f"sign-in with OIDC also needs the setting {' and '.join(missing)}")
    return None


def _site(settings: Settings, synthetic: bool) -> "Site":
    from ..agents.cache_loss import pricer
    from ..dashboard.site import Site
    from ..sinks.database import open_embedded
    from ..sinks.queries import load_people, zone_named
    from .access import tables

    load_people(settings)  # a bad setting stops it now, and not at the first request
    zone_named(settings.time_zone)
    with tables(settings):
        pass
    in_team = bool(settings.database_url)
    return Site(
        settings,
        connect=lambda: tables(settings) if in_team else contextlib.closing(open_embedded(settings)),
        loss=pricer(settings),
        backlog=partial(_backlog, settings),
        owns_all=not (in_team or synthetic or settings.oidc_issuer),
        synthetic=synthetic,
    )


def _backlog(settings: Settings) -> dict[str, Any]:
    from ..proxy_edge.spool import Spool
    from .access import is_local
    from .health import ask_broker

    try:
        if is_local(settings):
            with Spool(settings, "embedded") as spool:
                return {"lag": {"spool": spool.depth()}, "trouble": None}
        if not settings.kafka:
            return {"lag": None, "trouble": "set TURNLOG_KAFKA for the dashboard to see it"}
        return {"lag": ask_broker(settings, lambda broker: broker.lag()), "trouble": None}
    except UserError as error:
        log.warning("%s", error)
        return {"lag": None, "trouble": "it cannot be read; the dashboard's log says why"}


def _oidc(site: "Site", origin: "URL") -> "SignIn":
    from ..dashboard.access import belongs

    try:
        from ..dashboard.oidc import Oidc
    except ModuleNotFoundError as error:
        raise UserError('sign-in with OIDC needs the extra: in the clone, pip install ".[oidc]"') from error
    return Oidc(site.settings, origin, lambda email: asyncio.to_thread(belongs, site, email))


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port}: {error}; choose another with --port") from None


@contextlib.contextmanager
def _spool_processed(settings: Settings) -> Iterator[None]:
    """With no worker, the dashboard does that work, so that its pages are live."""
    if settings.database_url:
        yield
        return
    from ..agents.pipeline import Pipeline
    from ..agents.price_table import load_prices
    from .access import process_spool

    def work() -> None:
        pipeline, said = None, ""
        while not stop.wait(SPOOL_EVERY_S):
            try:
                process_spool(settings, pipeline := pipeline or Pipeline(load_prices(settings)))
                said = ""
            except (UserError, sqlite3.Error, OSError) as error:
                if str(error) != said:
                    log.error("cannot process the spool: %s", error)
                pipeline, said = None, str(error)  # its state may be ahead of the tables

    stop, thread = threading.Event(), threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _has_desktop() -> bool:
    shown = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return bool(shown) and sys.stdout.isatty()


def _browse(folder: str, address: str) -> None:
    """Through a private file: other users of the machine can read a browser's command line."""
    page = Path(folder, "turnlog.html")
    page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(address)}">', "utf-8")
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()


async def _served(site: "Site", sign_in: "SignIn", listener: socket.socket, address: str) -> None:
    from aiohttp import web

    from ..dashboard.server import application

    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stop.set))
    runner = web.AppRunner(application(site, sign_in), access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        output.lines([f"The dashboard is at {address}", "Ctrl-C stops it."])
        await stop.wait()
    finally:
        await runner.cleanup()
