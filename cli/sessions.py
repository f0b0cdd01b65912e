"""`turnlog sessions`."""

from argparse import ArgumentParser, Namespace

from ..sinks import queries
from ..topics.settings import Settings
from . import filters, output, reports
from .access import tables


def arguments(parser: ArgumentParser) -> None:
    filters.add(parser)
    filters.add_limit(parser)


def run(settings: Settings, args: Namespace) -> None:
    only = filters.chosen(settings, args)
    with tables(settings) as db:
        rows = queries.sessions(db, only, args.limit)
    if args.json:
        output.json_lines(rows)
    else:
        output.lines(reports.sessions(rows, only.zone) if rows else [reports.nothing(only)])
