"""One function for each command but the launches."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator

from ..proxy_edge import gaps
from ..proxy_edge.spool import Spool
from ..sinks import queries
from ..sinks.database import MIGRATIONS, Database, open_embedded
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output, reports, timeline


def edge(settings: Settings, args: Namespace) -> int:
    from ..proxy_edge.launch import serve

    return serve(settings, args.port)


def worker(settings: Settings, _: Namespace) -> None:
    from ..agents.worker import work

    work(settings)


def demo(_settings: Settings, _: Namespace) -> None:
    from .demo import recorded_demo

    with recorded_demo() as scratch:
        show(scratch, Namespace(session="latest", user=None, json=False, full=False))
    output.lines(
        ["", "That session was synthetic, and is not kept. Record your own: turnlog claude, turnlog codex"]
    )


def prices(settings: Settings, args: Namespace) -> None:
    from ..agents.price_table import refresh_prices

    output.lines([refresh_prices(settings, args.url)])


def export(settings: Settings, args: Namespace) -> None:
    with _reading(settings) as db:
        if args.table == "har":
            from ..sinks.har import har

            sys.stdout.writelines(har(db, args.user))
        else:
            output.json_lines(queries.export(db, args.table, args.user))


def sessions(settings: Settings, args: Namespace) -> None:
    with _reading(settings) as db:
        rows = queries.sessions(db, queries.Filter(args.user, args.since, args.until), args.limit)
    output.json_lines(rows) if args.json else output.lines(reports.sessions(rows))


def usage(settings: Settings, args: Namespace) -> None:
    with _reading(settings) as db:
        rows = queries.usage(db, args.by, queries.Filter(args.user, args.since, args.until))
    output.json_lines(rows) if args.json else output.lines(reports.usage(rows, args.by))


def context(settings: Settings, args: Namespace) -> None:
    with _reading(settings) as db:
        rows = queries.context(db, args.call, args.user)
    output.json_lines(rows) if args.json else output.lines(reports.context(rows))


def show(settings: Settings, args: Namespace) -> None:
    with _reading(settings) as db:
        session = queries.find_session(db, args.session, args.user)
        session |= {table: queries.session_rows(db, table, session) for table in ("threads", "items")}
        calls = queries.session_rows(db, "calls", session)
    if args.json:
        output.json_lines([session | {"calls": calls}])
    else:
        output.lines(timeline.Timeline(session, calls, args.full).lines())


def process_spool(settings: Settings) -> None:
    gaps.report(settings)
    with contextlib.closing(Spool(settings)) as spool:
        if not spool.depth():
            return
        from ..agents import embedded
        from ..agents.price_table import load_prices

        with contextlib.closing(open_embedded(settings)) as db:
            embedded.run(
                db, load_prices(settings), ([each.message for each in batch] for batch in spool.batches())
            )


@contextlib.contextmanager
def _reading(settings: Settings) -> Iterator[Database]:
    """The team's database, or else the embedded one, brought up to date."""
    if settings.database_url:
        from ..sinks.postgres import Postgres

        db = Postgres(settings.database_url)
    elif settings.kafka:
        raise UserError("in team mode, queries need TURNLOG_DATABASE_URL")
    else:
        process_spool(settings)
        db = open_embedded(settings)
    with contextlib.closing(db):
        if db.schema_version() < len(MIGRATIONS):
            raise UserError("the database lacks this release's tables; `turnlog worker` creates them")
        yield db
