"""Tables for people."""

from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo

from ..sinks.queries import Filter, Row, total
from .filters import is_narrow
from .output import money, plural, shortened, table

COUNTS = {
    "CALLS": "calls",
    "INPUT": "input_tokens",
    "CACHE READ": "cache_read_tokens",
    "CACHE WRITE": "cache_write_tokens",
    "OUTPUT": "output_tokens",
}
NOTHING = "Nothing recorded here. Start with: turnlog claude, turnlog codex, or turnlog run -- COMMAND"
LOWER_BOUND = "+ is a lower bound: it includes calls from transcripts, which leave out side requests."


def nothing(only: Filter) -> str:
    return "Nothing recorded here fits those filters." if is_narrow(only) else NOTHING


def sessions(rows: list[Row], zone: tzinfo) -> Iterator[str]:
    short = id_length(row["id"] for row in rows)
    cells = (
        (
            row["id"][:short],
            local(row["last_at"], zone),
            state(row),
            row["user"],
            row["client"],
            row["repository"] or row["directory"],
            row["calls"],
            cost(row),
            row["unpriced_calls"],
            shortened(row["title"] or "", 50),
        )
        for row in rows
    )
    header = f"SESSION,LAST ({zone}),STATE,USER,CLIENT,PLACE,CALLS,COST,UNPRICED,TITLE".split(",")
    yield from table(header, cells, range(6, 9))
    yield from legend(rows)


def usage(rows: list[Row], group: str, zone: tzinfo) -> Iterator[str]:
    whole = total(rows) | {group: "total", "uses": sum(row.get("uses", 0) for row in rows)}
    counts = {"USES": "uses"} | COUNTS if group == "tool" else COUNTS
    cells = (
        (row[group], *(row[name] for name in counts.values()), cost(row), row["unpriced_calls"])
        for row in (*rows, whole)
    )
    first = f"DAY ({zone})" if group == "day" else group.upper()
    yield from table((first, *counts, "COST", "UNPRICED"), cells, range(1, len(counts) + 3))
    yield from caveats(whole)


def context(parts: list[Row]) -> Iterator[str]:
    cells = [(part["tokens"], part["kind"], shortened(part.get("text", ""), 80)) for part in parts]
    return table(
        ("TOKENS", "PART", "TEXT"), [*cells, (sum(part["tokens"] for part in parts), "total", "")], range(1)
    )


def id_length(ids: Iterable[str]) -> int | None:
    """Codex's ids begin with the time, so that eight characters are seldom enough."""
    ids = set(ids)
    return next((n for n in (8, 13, 18) if len({each[:n] for each in ids}) == len(ids)), None)


def local(at: datetime, zone: tzinfo) -> str:
    return f"{at.astimezone(zone):%Y-%m-%d %H:%M}"


def state(session: Row) -> str:
    helpers = session["live_subagents"]
    return session["state"] + (f", {plural(helpers, 'subagent')}" if helpers else "")


def cost(totals: Row, name: str = "cost_usd") -> str:
    return "~" * bool(totals["notional_usd"]) + money(totals[name]) + "+" * bool(totals["lower_bound"])


def legend(rows: list[Row]) -> Iterator[str]:
    if any(row["notional_usd"] for row in rows):
        yield "~ includes notional cost: subscription traffic at API prices."
    if any(row["lower_bound"] for row in rows):
        yield LOWER_BOUND


def caveats(totals: Row) -> Iterator[str]:
    if unpriced := totals["unpriced_calls"]:
        yield f"The cost lacks {plural(unpriced, 'unpriced call')}; `turnlog export calls` says why."
    if notional := totals["notional_usd"]:
        yield f"{money(notional)} of the cost is notional: subscription traffic at API prices."
    if totals["lower_bound"]:
        yield LOWER_BOUND
