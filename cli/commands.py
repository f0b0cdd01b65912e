"""The commands that print rows, and those that only start another part."""

import sys
from argparse import Namespace

from ..sinks import queries
from ..topics.settings import Settings
from . import filters, output, reports, timeline
from .access import tables


def edge(settings: Settings, args: Namespace) -> int:
    from ..proxy_edge.launch import serve

    return serve(settings, args.port)


def worker(settings: Settings, _: Namespace) -> None:
    from ..agents.worker import work

    work(settings)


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


def context(settings: Settings, args: Namespace) -> None:
    with tables(settings) as db:
        rows = queries.context(db, args.call, args.user)
    output.json_lines(rows) if args.json else output.lines(reports.context(rows))


def show(settings: Settings, args: Namespace) -> None:
    only = filters.chosen(settings, args)
    with tables(settings) as db:
        session = queries.timeline(db, queries.find_session(db, args.session, only))
    if args.json:  # the tree would repeat every row
        output.json_lines([{name: session[name] for name in session if name not in ("lanes", "loose_calls")}])
    else:
        output.lines(timeline.Timeline(session, args.full, only.zone).lines())
