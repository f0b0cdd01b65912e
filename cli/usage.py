"""`turnlog usage`."""

from argparse import ArgumentParser, Namespace

from ..sinks import queries
from ..topics.settings import Settings
from . import filters, output, reports
from .access import tables


class _Groups(tuple[str, ...]):
    """The choices that help and completion list, and `label:NAME` too."""

    def __contains__(self, group: object) -> bool:
        return super().__contains__(group) or str(group).startswith("label:")


def arguments(parser: ArgumentParser) -> None:
    about = f"{', '.join(queries.GROUPS)}, or label:NAME for one label; default: day"
    parser.add_argument("--by", choices=_Groups(queries.GROUPS), default="day", metavar="GROUP", help=about)
    filters.add(parser)


def run(settings: Settings, args: Namespace) -> None:
    only = filters.chosen(settings, args)
    with tables(settings) as db:
        rows = queries.usage(db, args.by, only)
    if args.json:
        output.json_lines(row | {"time_zone": str(only.zone)} for row in rows)
    else:
        output.lines(reports.usage(rows, args.by, only.zone) if rows else [reports.nothing(only)])
