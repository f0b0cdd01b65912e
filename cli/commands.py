"""The commands that print rows, and those that only start another part."""

import sys
from argparse import Namespace

from ..sinks import queries
from ..topics.settings import Settings
from . import output, reports, timeline
from .access import tables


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
    with tables(settings) as db:
        if args.table == "har":
            from ..sinks.har import har

            sys.stdout.writelines(har(db, args.user))
        else:
            output.json_lines(queries.export(db, args.table, args.user))


def sessions(settings: Settings, args: Namespace) -> None:
    with tables(settings) as db:
        rows = queries.sessions(db, queries.Filter(args.user, args.since, args.until), args.limit)
    output.json_lines(rows) if args.json else output.lines(reports.sessions(rows))


def usage(settings: Settings, args: Namespace) -> None:
    with tables(settings) as db:
        rows = queries.usage(db, args.by, queries.Filter(args.user, args.since, args.until))
    output.json_lines(rows) if args.json else output.lines(reports.usage(rows, args.by))


def context(settings: Settings, args: Namespace) -> None:
    with tables(settings) as db:
        rows = queries.context(db, args.call, args.user)
    output.json_lines(rows) if args.json else output.lines(reports.context(rows))


def show(settings: Settings, args: Namespace) -> None:
    with tables(settings) as db:
        session = queries.find_session(db, args.session, args.user)
        session |= {table: queries.session_rows(db, table, session) for table in ("threads", "items")}
        calls = queries.session_rows(db, "calls", session)
    if args.json:
        output.json_lines([session | {"calls": calls}])
    else:
        output.lines(timeline.Timeline(session, calls, args.full).lines())
