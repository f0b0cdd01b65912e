"""`turnlog replay`."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from decimal import Decimal

from tqdm import tqdm

from ..agents import overview
from ..sinks import comparison, generations, offsets
from ..sinks.database import Database
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output
from .access import changing_tables
from .output import money, plural

POLL_S = 0.25
STALL_S = 20


def replay(settings: Settings, args: Namespace) -> None:
    with changing_tables(settings) as db:
        match args.action:
            case None:
                _fill(settings, db)
                output.lines(
                    ["The replay is complete, and stays current. Next: replay diff, then replay promote."]
                )
            case "diff":
                rows = _differences(db)
                output.json_lines(rows) if args.json else output.lines(_report(rows))
            case "promote":
                generations.switch(db, forward=True)
                output.lines(["Readers see the replay. `replay undo` goes back, until `replay discard`."])
            case "undo":
                generations.switch(db, forward=False)
                output.lines(["Readers see the earlier rows again. The replay is kept."])
            case _:
                generations.discard(db)
                output.lines(["Only the live generation remains."])


def _fill(settings: Settings, db: Database) -> None:
    generation = generations.start_replay(db, overview.PARSER_VERSION).id
    with tqdm(unit=" records", mininterval=0.2 if sys.stderr.isatty() else 10) as bar:

        def report(unfiled: int = 0) -> bool:
            done, total = generations.progress(db, generation)
            bar.total = total + unfiled
            bar.update(done - bar.n)
            return done == bar.total

        try:
            report()
            if settings.database_url:
                asyncio.run(_follow_workers(settings, db, report))
            else:
                from ..agents import embedded
                from ..agents.price_table import load_prices

                embedded.catch_up(db, load_prices(settings), generation, report)
                if not report():
                    raise UserError("the archive has records of a later format: upgrade turnlog")
        except KeyboardInterrupt:
            with changing_tables(settings) as fresh:  # the signal may have cut a statement short
                generations.pause_replay(fresh)
            bar.write("The replay is paused. `turnlog replay` resumes it.", sys.stderr)
            raise


async def _follow_workers(settings: Settings, db: Database, report: Callable[[int], bool]) -> None:
    """Until they have filed all that the raw topic held at the start, and folded all that is filed."""
    from ..topics import kafka

    async with kafka.inspecting(settings) as broker:
        spans = await broker.spans("raw")
    last, polls = None, 0
    while True:
        unfiled = kafka.remaining(spans, offsets.stored(db))
        if report(unfiled):
            return
        now = unfiled, generations.lags(db)
        last, polls = now, polls + 1 if now == last else 0
        if polls == STALL_S / POLL_S:
            tqdm.write("Nothing moves. Is a `turnlog worker` of this release running?", sys.stderr)
        await asyncio.sleep(POLL_S)


def _differences(db: Database) -> list[comparison.Row]:
    old, new = sorted(generation.id for generation in generations.pair(db))
    if any(not lag.generation.live for lag in generations.lags(db)):
        raise UserError("the replay is unfinished; `turnlog replay` resumes it")
    return list(comparison.compare(db, old, new))


def _report(rows: list[comparison.Row]) -> Iterator[str]:
    if not rows:
        yield "The replay changes nothing that a reader can see."
        return
    counts = ("items_gained", "items_lost", "items_changed", "calls_gained")
    cells = (
        (
            row["session_id"],
            row["user_id"],
            *(row[name] for name in counts),
            money(row["cost_before_usd"]),
            money(row["cost_after_usd"]),
            ", ".join(row["differs_in"]),
        )
        for row in rows
    )
    header = (
        "SESSION",
        "USER",
        "ITEMS GAINED",
        "LOST",
        "CHANGED",
        "CALLS GAINED",
        "COST",
        "BECOMES",
        "DIFFERS IN",
    )
    yield from output.table(header, cells, range(2, 8))
    before, after = (Decimal(sum(row[f"cost_{side}_usd"] for row in rows)) for side in ("before", "after"))
    lacked, lacks = (sum(row[f"unpriced_{side}"] for row in rows) for side in ("before", "after"))
    yield (
        f"In {plural(len(rows), 'session')}, the cost goes from {money(before)} to {money(after)},"
        f" and unpriced calls from {lacked:,} to {lacks:,}."
    )
