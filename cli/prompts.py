"""`turnlog prompts`: versions of system prompts and tool sets."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import tzinfo

from ..sinks import queries
from ..sinks.queries import Row
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import filters, output, reports
from .access import tables

WANTED = {"list": (0, "no id"), "sections": (1, "one id"), "show": (1, "one id"), "diff": (2, "two ids")}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=list(WANTED), default="list")
    parser.add_argument("ids", nargs="*", metavar="ID", help="a version's id, or its start")
    parser.add_argument("--tools", action="store_true", help="list tool sets instead")
    parser.add_argument("--section", metavar="TITLE", help="only sections with this in their title")
    filters.add(parser)
    filters.add_limit(parser)


def run(settings: Settings, args: Namespace) -> None:
    count, wanted = WANTED[args.action]
    if len(args.ids) != count:
        raise UserError(f"`turnlog prompts {args.action}` takes {wanted}")
    only = filters.chosen(settings, args)
    with tables(settings) as db:
        found = [queries.find_prompt(db, name, only) for name in args.ids]
        rows = [] if found else queries.prompts(db, only, "tools" if args.tools else "system", args.limit)
    if found:
        sections = [section for prompt in found for section in queries.prompt_sections(prompt)]
        if args.section and not _titled(sections, args.section):
            raise UserError(f"no section has {args.section!r} in its title; see `turnlog prompts sections`")
        rows = _titled(queries.prompt_diff(*found) if count == 2 else sections, args.section or "")
    if args.json:
        output.json_lines(rows)
    else:
        output.lines(REPORTS[args.action](rows) if found else _listed(rows, only.zone))


def _titled(sections: list[Row], part: str) -> list[Row]:
    return [section for section in sections if part.casefold() in section["title"].casefold()]


def _listed(rows: list[Row], zone: tzinfo) -> Iterator[str]:
    if not rows:
        yield "No call used one."
        return
    cells = (
        (
            row["id"][:12],
            *(reports.local(row[name], zone) for name in ("first_at", "last_at")),
            row["user_id"],
            " ".join(filter(None, (row["client"], row["client_version"]))),
            *(row[name] for name in ("sessions", "calls", "size")),
            output.shortened(row["opening"], 50),
        )
        for row in rows
    )
    header = ("PROMPT", f"FIRST ({zone})", "LAST", "USER", "CLIENT", "SESSIONS", "CALLS", "SIZE", "OPENING")
    yield from output.table(header, cells, range(5, 8))


def _outline(sections: list[Row]) -> Iterator[str]:
    return output.table(("SIZE", "SECTION"), [(len(s["text"]), s["title"]) for s in sections], range(1))


def _shown(sections: list[Row]) -> Iterator[str]:
    for section in sections:
        yield f"== {section['title']}"
        yield from section["text"].replace("\r\n", "\n").split("\n")
        yield ""


def _differences(changes: list[Row]) -> Iterator[str]:
    if not changes:
        yield "No difference."
    for change in changes:
        yield f"== {change['title']} ({change['change']})"
        yield from change["lines"]


REPORTS = {"sections": _outline, "show": _shown, "diff": _differences}
