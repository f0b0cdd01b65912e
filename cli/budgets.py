"""`turnlog budgets`: where each budget stands."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import UTC, datetime

from ..sinks import alerts
from ..sinks.queries import Row
from ..sinks.queries.budgets import Budgets
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output, reports
from .access import tables


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON Lines")


def run(settings: Settings, args: Namespace) -> None:
    if not settings.budgets:
        raise UserError(f"{settings.config_file} has no [[budgets]]")
    budgets = Budgets(settings)
    with tables(settings) as db:
        rows = [row | alerts.state(db, row["id"]) for row in budgets.standing(db, datetime.now(UTC))]
    output.json_lines(rows) if args.json else output.lines(_report(rows, str(budgets.zone)))


def _report(rows: list[Row], zone: str) -> Iterator[str]:
    cells = (
        (
            f"{row['scope']} {row['name']}",
            row["period"],
            row["period_start"],
            reports.cost(row),
            output.money(row["limit_usd"]),
            f"{int(100 * row['cost_usd'] / row['limit_usd'])}%",
            ": ".join(filter(None, (row["alert"], row["trouble"]))),
        )
        for row in rows
    )
    yield from output.table(
        ("BUDGET", "PERIOD", f"FROM ({zone})", "SPENT", "LIMIT", "USED", "ALERT"), cells, range(3, 6)
    )
    yield from reports.legend(rows)
