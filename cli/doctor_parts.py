"""The checks of turnlog's own parts. They create, upgrade, ship and process nothing."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from ..proxy_edge.health import laptop_status
from ..sinks.database import EMBEDDED_FILE, MIGRATIONS, SQLite
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import health
from .access import is_local, tables
from .doctor_findings import Check, Finding
from .output import plural

if TYPE_CHECKING:
    from ..topics.kafka import Inspector

NEARLY_FULL = 0.9
STALE_S = 600
REPORT = "upgrade turnlog and run `turnlog replay`; if that does not help, report it with `turnlog fixture`"
FLUSH = "run `turnlog flush`"


def checks(settings: Settings) -> Iterator[Check]:
    yield Check(["spool"], partial(_spool, settings), f"check the disk, and the files in {settings.home}")
    yield Check(["broker"], partial(_broker, settings), "start the broker, or correct TURNLOG_KAFKA")
    remedy = (
        "start PostgreSQL and `turnlog worker`, or correct TURNLOG_DATABASE_URL"
        if settings.database_url
        else f"check the disk, or restore {settings.home / EMBEDDED_FILE} from a backup"
    )
    yield Check(["database", "dead_letters", "drift", "cxdb.sink"], partial(_database, settings), remedy)
    remedy = "start CXDB, or correct TURNLOG_CXDB_URL and TURNLOG_CXDB_TOKEN"
    yield Check(["cxdb.server"], partial(_cxdb, settings), remedy)


def _spool(settings: Settings) -> list[Finding]:
    facts = laptop_status(settings)
    if problems := facts.pop("problems"):
        raise UserError("; ".join(problems))
    nearest = next(folder for folder in (settings.home, *settings.home.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return [Finding("fail", f"cannot write in {nearest}", "set TURNLOG_HOME to a folder of yours", facts)]
    said, other = health.spool_described(facts), facts["other_mode_messages"]
    if facts["spool_bytes"] >= NEARLY_FULL * facts["spool_cap_bytes"]:
        said += "; at the cap, records are dropped"
        return [Finding("fail", said, f"{FLUSH}, or raise TURNLOG_SPOOL_CAP_MB", facts)]
    stale = settings.kafka and (facts["spool_oldest_age_s"] or 0) > STALE_S
    troubles = (
        (facts["paused"], "capture is paused", "run `turnlog resume`"),
        (stale, "shipping is behind", FLUSH),
        (
            other,
            f"{other:,} wait for the other mode",
            f"{FLUSH} with{'out' * bool(settings.kafka)} TURNLOG_KAFKA",
        ),
        (facts["gaps"], f"{plural(facts['gaps'], 'exchange')} went unrecorded", "check the disk and the cap"),
    )
    found = [(what, remedy) for applies, what, remedy in troubles if applies]
    said = "; ".join([said, *["usage only"] * facts["usage_only"], *(what for what, _ in found)])
    return [Finding("warn" if found else "ok", said, "; ".join(remedy for _, remedy in found) or None, facts)]


def _broker(settings: Settings) -> list[Finding]:
    if not settings.kafka:
        return [Finding("skip", "TURNLOG_KAFKA is not set")]
    from ..topics import kafka

    async def look(broker: "Inspector") -> Finding:
        if settings.invitation and await broker.spans("raw"):  # it may see nothing else
            return Finding("ok", f"Kafka at {settings.kafka} accepts this laptop's invitation")
        wanted = {kafka.topic_name(settings, topic) for topic in get_args(kafka.Topic)}
        if missing := sorted(wanted - set(await broker.admin.list_topics())):
            said = f"Kafka at {settings.kafka} lacks {', '.join(missing)}"
            return Finding("fail", said, "start `turnlog worker`, or correct TURNLOG_TOPIC_PREFIX")
        lag = await broker.lag()
        described: Any = await broker.admin.describe_consumer_groups([kafka.consumer_group(settings)])
        workers = len(described[0].to_object()["groups"][0]["members"])
        said = f"Kafka at {settings.kafka}, {plural(workers, 'worker')}; lag {health.pairs(lag)}"
        data = {"workers": workers, "consumer_lag": lag}
        return Finding("ok" if workers else "warn", said, None if workers else "start `turnlog worker`", data)

    return [health.ask_broker(settings, look)]


def _database(settings: Settings) -> list[Finding]:
    file = settings.home / EMBEDDED_FILE
    if settings.database_url:
        opened, name = tables(settings), "PostgreSQL"
    elif not is_local(settings):
        return [Finding("skip", "TURNLOG_DATABASE_URL is not set; only queries need it")] * 4
    elif file.exists():
        opened, name = contextlib.closing(SQLite(file)), str(file)
    else:
        return [Finding("skip", "nothing has been processed yet")] * 4
    with opened as db:
        if db.schema_version() < len(MIGRATIONS):
            return [Finding("unknown", "the tables are an older release's", f"{FLUSH} to upgrade them")] * 4
        facts = health.of_tables(db)
        try:
            sink = _sink(health.of_cxdb(settings, db).get("cxdb"))
        except UserError:  # a bad setting
            sink = Finding("unknown", "see cxdb.server")
    dead, drift = facts.pop("dead_letters"), facts.pop("drift")
    database = Finding("ok", name, None, facts)
    if facts["unfolded"] and not facts["replay"]:
        said = f"{name}; {plural(facts['unfolded'], 'record')} wait for a newer release"
        database = Finding("warn", said, "upgrade turnlog", facts)
    return [
        database,
        Finding("warn", f"{dead:,}", f"see `turnlog dead`, then {REPORT}", {"count": dead})
        if dead
        else Finding("ok", "none", None, {"count": 0}),
        Finding("warn" if drift else "ok", health.pairs(drift), REPORT if drift else None, {"counts": drift}),
        sink,
    ]


def _sink(facts: dict[str, Any] | None) -> Finding:
    if not facts:
        return Finding("skip", "the sink is off")
    said = f"behind on {plural(facts['backlog'], 'session')}"
    if facts["trouble"]:
        return Finding("warn", f"{said}; {facts['trouble']}", f"{FLUSH}, or see the workers' log", facts)
    return Finding("ok", said, None, facts)


def _cxdb(settings: Settings) -> list[Finding]:
    if not settings.cxdb_url:
        return [Finding("skip", "TURNLOG_CXDB_URL is not set")]
    from ..sinks.cxdb.client import Client

    with contextlib.closing(Client(settings.cxdb_url, settings.cxdb_token)) as client:
        client.has_types()
        return [Finding("ok", f"CXDB at {client.url} answers")]
