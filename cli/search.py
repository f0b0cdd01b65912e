"""`turnlog search`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import tzinfo

from ..sinks import queries
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import filters, output, reports
from .access import tables


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("terms", nargs="+", metavar="TERM", help="all must occur; put -- before one like -x")
    filters.add(parser)
    filters.add_limit(parser)


def run(settings: Settings, args: Namespace) -> None:
    if not (text := " ".join(args.terms).strip()):
        raise UserError("there is nothing to search for")
    only = filters.chosen(settings, args)
    with tables(settings) as db:
        hits = queries.search(db, text, only, args.limit)
    output.json_lines(hits) if args.json else output.lines(_report(hits, only.zone))


def _report(hits: list[queries.Row], zone: tzinfo) -> Iterator[str]:
    if not hits:
        yield "No item holds all of that."
    short = reports.id_length(hit["session_id"] for hit in hits)
    for hit in hits:
        about = (
            hit["session_id"][:short],
            f"{reports.local(hit['at'], zone)} {zone}",
            hit["user_id"],
            " ".join(filter(None, (hit["kind"], hit["name"]))),
            output.shortened(hit["title"] or "", 50),
        )
        yield "  ".join(about)
        yield "    " + "".join(hit["snippet"]).strip()
