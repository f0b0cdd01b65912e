"""Runs the stages in one process, from the spool straight to the tables."""

from collections.abc import Iterable

from ..sinks import tables
from ..sinks.database import Database
from .cost import priced
from .pipeline import Pipeline
from .pricing import Prices


def run(
    db: Database, prices: Prices, batches: Iterable[list[bytes]], pipeline: Pipeline | None = None
) -> None:
    """Commits each batch before it asks for the next."""
    pipeline = pipeline or Pipeline()
    for batch in batches:
        with db.transaction():
            tables.write(db, [priced(prices, changes) for changes in pipeline.process(db, batch).changes])
