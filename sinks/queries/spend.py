"""Tokens and cost, by any grouping. The rows of every grouping add up to the same total."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from ...topics.errors import UserError
from ..database import Database
from . import facts
from . import sums as summed
from .amounts import AMOUNTS, totals
from .days import day_name, day_sql
from .filters import Filter, Row

# The column that each is made from.
GROUPS = {
    "day": "quarter",
    "user": "user_id",
    "team": "user_id",
    "label": "CAST(labels AS TEXT)",
    "session": "session_id",
    "tool": "part",
    "skill": "part",
    **{name: name for name in ("repository", "branch", "model", "client", "purpose")},
}
Key = tuple[str | None, ...]


def usage(db: Database, group: str, only: Filter) -> list[Row]:
    """A row for each value of a grouping in GROUPS, or of one label as in `label:ticket`.

    The value is under the key `group`, and None if the calls have none. Beside it are calls, input_tokens,
    output_tokens, cache_read_tokens, cache_write_tokens, cost_usd, notional_usd, unpriced_calls,
    transcript_calls and lower_bound; by tool, also uses. Days come in order, and all else dearest first.
    """
    return _grouped(db, [group], only)


def usage_by_day(db: Database, group: str, only: Filter) -> list[Row]:
    """Like `usage`, with a row for each `day` and value. Days with no calls are left out."""
    return _grouped(db, list(dict.fromkeys(["day", group])), only)


def _grouped(db: Database, groups: list[str], only: Filter) -> list[Row]:
    sums: dict[Key, Counter[str]] = defaultdict(Counter)
    for row in _sums(db, [_kind(group) for group in groups], only):
        key = tuple(_name(group, row[f"key{n}"], only) for n, group in enumerate(groups))
        sums[key].update({name: int(row[name]) for name in AMOUNTS})
    if groups[-1] == "tool":
        sums = _shared_among_tools(sums)
    rows = [
        dict(zip(groups, key, strict=True)) | totals(amounts) | _uses(groups[-1], amounts)
        for key, amounts in sums.items()
    ]
    return sorted(rows, key=lambda row: (row.get("day", ""), -row["cost_usd"], row[groups[-1]] or ""))


def _kind(group: str) -> str:
    if (kind := "label" if group.startswith("label:") else group) not in GROUPS:
        raise UserError(f"cannot group by {group!r}; choose {', '.join(GROUPS)} or label:NAME")
    return kind


def _sums(db: Database, kinds: list[str], only: Filter) -> list[Row]:
    keys = [day_sql(only.zone) if kind == "day" else GROUPS[kind] for kind in kinds]
    facet = kinds[-1] if kinds[-1] in facts.PARTS else "plain"
    source, values = summed.spending(db, only, facet)
    query = f"""SELECT {", ".join(f"{key} AS key{n}" for n, key in enumerate(keys))},
        {", ".join(f"sum({name}) AS {name}" for name in AMOUNTS)}
        FROM ({source}) facts GROUP BY {", ".join(str(n + 1) for n in range(len(keys)))}"""
    return db.rows(query, values)


def _name(group: str, value: Any, only: Filter) -> str | None:
    if value is None:
        return None
    match group.partition(":"):
        case "day", _, _:
            return day_name(value)
        case "user", _, _:
            return only.people.person(value).name
        case "team", _, _:
            return only.people.person(value).team
        case "label", ":", name:
            return json.loads(value).get(name)
        case "label", _, _:
            return ",".join(f"{name}={text}" for name, text in sorted(json.loads(value).items())) or None
        case "tool", _, _:
            return facts.TOOL_SEPARATOR.join(sorted(value.split(facts.TOOL_SEPARATOR)))
    return value


def _shared_among_tools(sums: dict[Key, Counter[str]]) -> dict[Key, Counter[str]]:
    """Calls that used the same tools are split equally among those uses, with nothing left over."""
    shares: dict[Key, Counter[str]] = defaultdict(Counter)
    for (*rest, used), amounts in sums.items():
        tools = used.split(facts.TOOL_SEPARATOR) if used else [None]
        for name in AMOUNTS:
            for tool, share in zip(tools, _split(amounts[name], len(tools)), strict=True):
                shares[*rest, tool][name] += share
        for tool in filter(None, tools):
            shares[*rest, tool].update(uses=amounts["calls"], lower_bound=amounts["transcript_calls"])
    return shares


def _split(whole: int, parts: int) -> Iterator[int]:
    return (whole // parts + (n < whole % parts) for n in range(parts))


def _uses(group: str, amounts: Counter[str]) -> Row:
    return {"uses": amounts["uses"]} if group == "tool" else {}
