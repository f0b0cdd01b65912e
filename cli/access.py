"""How commands reach the tables."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain
from typing import TYPE_CHECKING

from ..proxy_edge import gaps, membership
from ..proxy_edge.spool import Spool, waiting
from ..sinks import erasure, generations
from ..sinks.database import MIGRATIONS, Database, open_embedded
from ..topics.errors import UserError
from ..topics.settings import Settings

if TYPE_CHECKING:
    from ..agents.pipeline import Pipeline
    from ..topics.records import Record

SHIP_TIMEOUT_S = 30


def is_local(settings: Settings) -> bool:
    """Whether commands work on the embedded tables. A joined home keeps its own records there too."""
    return not settings.database_url and (not settings.kafka or bool(membership.read(settings.home)))


@contextlib.contextmanager
def tables(settings: Settings) -> Iterator[Database]:
    """The team's database, or else the embedded one, brought up to date."""
    if settings.database_url:
        from ..sinks.postgres import Postgres

        db = Postgres(settings.database_url)
    elif not is_local(settings):
        raise UserError("in team mode, this command needs TURNLOG_DATABASE_URL")
    else:
        process_spool(settings)
        db = open_embedded(settings)
    with contextlib.closing(db):
        if db.schema_version() < len(MIGRATIONS):
            raise UserError("the database lacks this release's tables; `turnlog worker` creates them")
        yield db


def changing_tables(settings: Settings) -> contextlib.AbstractContextManager[Database]:
    """For commands that the workers carry out."""
    if settings.database_url and not settings.kafka:
        raise UserError("in team mode, this command needs TURNLOG_KAFKA")
    return tables(settings)


def process_spool(
    settings: Settings, pipeline: "Pipeline | None" = None, more: Callable[[], bool] = bool
) -> None:
    """Does a worker's work, and loads the stages only if there is any. `more` can wait for new records."""
    gaps.report(settings)
    with Spool(settings, "embedded") as spool, contextlib.closing(open_embedded(settings)) as db:
        before = settings.expiry()
        expired = before and erasure.has_expired(db, before)
        behind = [lag.generation.id for lag in generations.lags(db) if lag.generation.live]
        if not (spool.depth() or expired or behind):
            return _alert(settings, db, False)
        from ..agents import embedded
        from ..agents.price_table import load_prices

        prices = load_prices(settings)
        if behind:
            embedded.catch_up(db, prices, behind[0])
        db.rows("PRAGMA temp_store = MEMORY")  # or each row's undo log goes through a temporary file
        rounds = chain([True], iter(more, False))
        batches = ([each.message for each in batch] for _ in rounds for batch in spool.batches())
        embedded.run(db, prices, batches, pipeline)
        if before:
            embedded.expire(db, prices, before)
        db.scrub()
        return _alert(settings, db, True)


def _alert(settings: Settings, db: Database, has_new_rows: bool) -> None:
    if settings.budget_webhook:
        from ..sinks.alerts import watch_embedded

        watch_embedded(settings, db, has_new_rows)


def update_cxdb(settings: Settings, wait: float = 60) -> None:
    """In a team, the workers do it."""
    if settings.cxdb_url and not settings.kafka:
        from .cxdb import deliver

        deliver(settings, wait)


def order(record: "Record", user: str, session: str, at: datetime | None = None) -> list[bytes]:
    from ..topics import codec

    stream, at = secrets.token_hex(12), at or datetime.now(UTC)
    head = codec.Head(user=user, stream=stream, seq=0, session=session, kind=record.kind, at=at)
    return list(codec.encode(head, record))


def enqueue(settings: Settings, messages: Iterable[tuple[str, list[bytes]]]) -> None:
    """Puts each user's messages behind all that this home has captured, on their way to `tables`."""
    local = is_local(settings)
    with Spool(settings, "embedded" if local else "team") as spool:
        for user, theirs in messages:
            if not local and settings.invitation and user != settings.user:  # workers would reject them
                raise UserError(
                    f"this home's invitation speaks only for {settings.user}:"
                    " use a TURNLOG_HOME that has the administrator's Kafka login"
                )
            spool.append(user, theirs, reserve=True)


def hand_on(settings: Settings) -> None:
    if not settings.kafka or membership.read(settings.home):
        process_spool(settings)
    if not is_local(settings) and (delay := ship(settings)):
        raise UserError(f"{delay}; the order waits in the spool")


def ship(settings: Settings) -> str | None:
    """Why the team's spool is not empty yet, in an outage. It raises for a refusal, which does not pass."""
    from ..proxy_edge import courier
    from ..proxy_edge.shipper import Shipper

    shipper = Shipper(settings)
    if shipper.drain(SHIP_TIMEOUT_S) or not waiting(settings, "team"):
        return None
    courier.leave_behind(settings)
    if shipper.refused:
        raise UserError(f"{shipper.trouble}; the order waits in the spool")
    return shipper.trouble or "Kafka is slow"
