"""`turnlog cache`: misses of the providers' prompt caches."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import timedelta, tzinfo

from ..sinks import queries
from ..sinks.queries import Row
from ..topics.settings import Settings
from . import filters, output, reports
from .access import tables

DETAILS = {
    "expiry": lambda miss: f"idle for {timedelta(seconds=miss['idle_s'])}",
    "model": lambda miss: f"{miss['previous_model']} to {miss['model']}",
    "tools": lambda miss: f"prompts diff {miss['previous_tools_id'][:12]} {miss['tools_id'][:12]}",
    "system": lambda miss: f"prompts diff {miss['previous_system_id'][:12]} {miss['system_id'][:12]}",
}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cause", choices=queries.CAUSES, help="only misses with this cause")
    parser.add_argument("--totals", action="store_true", help="only the totals by cause")
    filters.add(parser)
    filters.add_limit(parser)


def run(settings: Settings, args: Namespace) -> None:
    from ..agents.cache_loss import pricer

    only = filters.chosen(settings, args)
    with tables(settings) as db:
        misses = queries.cache_misses(db, only, pricer(settings))
    misses = [miss for miss in misses if args.cause in (None, miss["cause"])]
    totals, dearest = queries.miss_totals(misses), [] if args.totals else misses[: args.limit]
    if args.json:
        output.json_lines(totals if args.totals else dearest)
    else:
        output.lines(_report(totals, dearest, only.zone))


def _report(totals: list[Row], dearest: list[Row], zone: tzinfo) -> Iterator[str]:
    if not totals:
        yield "No cache miss."
        return
    whole = {name: "total" if name == "cause" else sum(row[name] for row in totals) for name in totals[0]}
    cells = (
        (
            row["cause"],
            row["misses"],
            row["lost_tokens"],
            reports.cost(row, "extra_usd"),
            row["unpriced_calls"],
        )
        for row in (*totals, whole)
    )
    yield from output.table(("CAUSE", "MISSES", "LOST TOKENS", "EXTRA COST", "UNPRICED"), cells, range(1, 5))
    if dearest:
        yield ""
        header = ("SESSION", f"AT ({zone})", "USER", "LOST TOKENS", "EXTRA COST", "CAUSE", "DETAIL")
        short = reports.id_length(miss["session_id"] for miss in dearest)
        yield from output.table(header, (_cells(miss, short, zone) for miss in dearest), range(3, 5))
    yield from reports.caveats(whole)


def _cells(miss: Row, short: int | None, zone: tzinfo) -> tuple[object, ...]:
    extra = miss["extra_usd"]
    return (
        miss["session_id"][:short],
        reports.local(miss["started_at"], zone),
        miss["user_id"],
        miss["lost_tokens"],
        None if extra is None else "~" * miss["subscription"] + output.money(extra),
        miss["cause"],
        DETAILS[miss["cause"]](miss) if miss["cause"] in DETAILS else None,
    )
