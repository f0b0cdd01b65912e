"""Tables for people."""

from collections.abc import Iterator

from ..sinks.queries import Row
from .output import money, plural, shortened, table

COUNTS = {
    "CALLS": "calls",
    "INPUT": "input_tokens",
    "CACHE READ": "cache_read_tokens",
    "CACHE WRITE": "cache_write_tokens",
    "OUTPUT": "output_tokens",
}
NOTHING = "Nothing recorded here. Start with: turnlog claude, turnlog codex, or turnlog run -- COMMAND"


def sessions(rows: list[Row]) -> Iterator[str]:
    if not rows:
        yield NOTHING
        return
    # Codex's ids begin with the time, so that eight characters are seldom enough.
    short = next(
        (n for n in (8, 13, 18) if len({r["id"][:n] for r in rows}) == len({r["id"] for r in rows})), None
    )
    cells = (
        (
            row["id"][:short],
            f"{row['last_at']:%Y-%m-%d %H:%M}",
            row["user_id"],
            row["client"],
            row["repository"] or row["directory"],
            row["calls"],
            _cost(row),
            row["unpriced_calls"],
            shortened(row["title"] or "", 50),
        )
        for row in rows
    )
    header = ("SESSION", "LAST (UTC)", "USER", "CLIENT", "PLACE", "CALLS", "COST", "UNPRICED", "TITLE")
    yield from table(header, cells, range(5, 8))
    if any(row["notional_usd"] for row in rows):
        yield "~ includes notional cost: subscription traffic at API prices."


def usage(rows: list[Row], group: str) -> Iterator[str]:
    if not rows:
        yield NOTHING
        return
    total: Row = {name: "total" if name == group else sum(row[name] for row in rows) for name in rows[0]}
    cells = (
        (row[group], *(row[name] for name in COUNTS.values()), _cost(row), row["unpriced_calls"])
        for row in (*rows, total)
    )
    yield from table(
        ("DAY (UTC)" if group == "day" else group.upper(), *COUNTS, "COST", "UNPRICED"), cells, range(1, 8)
    )
    yield from caveats(total)


def context(parts: list[Row]) -> Iterator[str]:
    cells = [(part["tokens"], part["kind"], shortened(part.get("text", ""), 80)) for part in parts]
    return table(
        ("TOKENS", "PART", "TEXT"), [*cells, (sum(part["tokens"] for part in parts), "total", "")], range(1)
    )


def _cost(total: Row) -> str:
    return "~" * bool(total["notional_usd"]) + money(total["cost_usd"])


def caveats(total: Row) -> Iterator[str]:
    if unpriced := total["unpriced_calls"]:
        yield f"The cost lacks {plural(unpriced, 'unpriced call')}; `turnlog export calls` says why."
    if notional := total["notional_usd"]:
        yield f"{money(notional)} of the cost is notional: subscription traffic at API prices."
