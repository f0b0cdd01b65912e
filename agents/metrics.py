"""A worker's Prometheus metrics, and its health."""

import errno
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, Histogram, generate_latest

from ..topics.errors import UserError
from ..topics.settings import DEFAULTS

MESSAGES = Counter("turnlog_messages", "Messages that an agent has processed and acked", ["agent"])
BATCH_SECONDS = Histogram("turnlog_batch_seconds", "Time for one batch, with its outputs", ["agent"])
LAG = Gauge("turnlog_lag_messages", "Messages that the workers have not committed", ["topic"])
BEHIND = Gauge("turnlog_behind_records", "Archived records that a generation lacks", ["generation"])
DEAD_LETTERS = Counter("turnlog_dead_letters", "Records that could not be processed")
REJECTED = Counter("turnlog_rejected", "Raw messages that their sender had no right to send")
DATABASE_FAILURES = Counter("turnlog_database_failures", "Transactions that were tried again")
CXDB_BACKLOG = Gauge("turnlog_cxdb_backlog_sessions", "Sessions whose latest rows are not in CXDB")
CXDB_FAILURES = Counter("turnlog_cxdb_failures", "Passes of the CXDB sink that were tried again")
CACHE_BYTES = Gauge("turnlog_cache_bytes", "Estimated size of the cached session state")

CHECK_TIMEOUT_S = 15


class Health:
    """Healthy while the database and the broker have both answered lately."""

    def __init__(self) -> None:
        self._answered = {"PostgreSQL": 0.0, "Kafka": 0.0}

    def answered(self, service: str) -> None:
        self._answered[service] = time.monotonic()

    async def page(self, _: web.Request) -> web.Response:
        silent = [
            name for name, at in self._answered.items() if not at or time.monotonic() - at > CHECK_TIMEOUT_S
        ]
        text = f"no answer from {' or '.join(silent)}" if silent else "ok"
        return web.Response(status=503 if silent else 200, text=text + "\n")


async def serve(address: str, health: Health) -> tuple[str, Callable[[], Awaitable[None]]]:
    """Returns the URL that it serves at, and how to stop it."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise UserError(f"the setting metrics must be like {DEFAULTS['metrics']}, not {address!r}")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"content-type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", health.page)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host.strip("[]"), int(port)).start()
    except OSError as error:
        if error.errno != errno.EADDRINUSE or address != DEFAULTS["metrics"]:
            raise UserError(f"cannot serve metrics on {address}: {error.strerror}") from error
        await web.TCPSite(runner, host, 0).start()  # a second worker on one machine
    return f"http://{host}:{runner.addresses[-1][1]}", runner.cleanup
