"""Runs the stages in one process, from the spool straight to the tables."""

from collections.abc import Callable, Iterable
from datetime import datetime

from ..sinks import generations, tables
from ..sinks.database import Database
from .cost import priced
from .pipeline import Pipeline
from .pricing import Prices


def run(
    db: Database, prices: Prices, batches: Iterable[list[bytes]], pipeline: Pipeline | None = None
) -> None:
    """Commits each batch before it asks for the next."""
    pipeline = pipeline or Pipeline(prices)
    for batch in batches:
        with db.transaction():
            changes = [each for each in pipeline.process(db, batch).changes if not each.stored]
            tables.write(db, [priced(prices, each) for each in tables.still_current(db, changes)])


def catch_up(
    db: Database, prices: Prices, generation: int, report: Callable[[], object] = lambda: None
) -> None:
    pipeline = Pipeline(prices)
    for user in [lag.user for lag in generations.lags(db) if lag.generation.id == generation]:
        while _committed(db, pipeline.catch_up, generation, user):
            report()


def expire(db: Database, prices: Prices, before: datetime) -> None:
    pipeline = Pipeline(prices)
    while _committed(db, pipeline.expire, before):
        pass


def _committed(db: Database, step: Callable[..., object], *arguments: object) -> bool:
    with db.transaction():
        return step(db, *arguments) is not None
