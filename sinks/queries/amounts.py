"""What is added up over calls. Costs are whole numbers of their last place, as SQLite has no decimals."""

from collections.abc import Iterable
from decimal import Decimal

from .filters import Row

_COST = "CAST(round(cost_usd * 10000000000) AS BIGINT)"
OF_A_CALL = {
    "calls": "1",
    **{name: name for name in ("input_tokens", "output_tokens", "cache_read_tokens")},
    "cache_write_tokens": "cache_write_5m_tokens + cache_write_1h_tokens",
    "cost_usd": f"coalesce({_COST}, 0)",
    "notional_usd": f"coalesce(CASE WHEN subscription THEN {_COST} END, 0)",
    "unpriced_calls": "CASE WHEN cost_usd IS NULL THEN 1 ELSE 0 END",
    "transcript_calls": "CASE WHEN source = 'transcript' THEN 1 ELSE 0 END",
}
AMOUNTS = tuple(OF_A_CALL)
SUMS_OF_CALLS = ", ".join(f"sum({value}) AS {name}" for name, value in OF_A_CALL.items())


def totals(sums: Row) -> Row:
    """Whole numbers from the database, as readers get them."""
    row: Row = {name: int(sums[name] or 0) for name in AMOUNTS}
    row |= {name: Decimal(row[name]).scaleb(-10) for name in ("cost_usd", "notional_usd")}
    return row | {"lower_bound": bool(row["transcript_calls"] or sums.get("lower_bound"))}


def total(rows: Iterable[Row]) -> Row:
    """The sum of rows of `usage` or `sessions`."""
    whole = totals(dict.fromkeys(AMOUNTS))
    for row in rows:
        whole |= {name: whole[name] + row[name] for name in AMOUNTS}
    return whole | {"lower_bound": bool(whole["transcript_calls"])}
