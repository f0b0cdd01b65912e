"""The cost stage."""

from ..topics.rows import Changes
from .pricing import Prices


def priced(prices: Prices, changes: Changes) -> Changes:
    rows = [prices.price(row) if row.table == "calls" else row for row in changes.rows]
    return changes.model_copy(update={"rows": rows})
