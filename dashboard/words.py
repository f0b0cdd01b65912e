"""Numbers and times as pages show them."""

import json
import re
from datetime import datetime, tzinfo
from decimal import Decimal

from ..sinks.queries import Row
from ..topics.jsontext import as_object

# They would reverse the order of the text around them, or show as nothing.
HIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]")
MAIN_ARGUMENTS = ("command", "cmd", "file_path", "path", "pattern", "skill", "description", "prompt", "query")
TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
SPANS = ((86_400, "d"), (3600, "h"), (60, "min"))


def money(amount: Decimal | float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:,.4f}" if 0 < abs(amount) < 0.1 else f"${amount:,.2f}"


def cost(total: Row, name: str = "cost_usd", of: str = "calls") -> str:
    """An unknown price is never zero, and a sum that lacks calls says so."""
    if total["unpriced_calls"] and not total[name] and total[of]:
        return "unknown"
    return "≥ " * bool(total["unpriced_calls"] or total["lower_bound"]) + money(total[name])


def tokens(total: Row) -> int:
    return sum(total[name] for name in TOKENS)


def read_by(call: Row) -> int:
    written = call["cache_write_5m_tokens"] + call["cache_write_1h_tokens"]
    return call["input_tokens"] + call["cache_read_tokens"] + written


def cached(total: Row) -> str:
    return percent(total["cache_read_tokens"], tokens(total) - total["output_tokens"])


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def plural(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{ending * (number != 1)}"


def short(number: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:,.0f}{letter}" if number >= size * 100 else f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def span(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    size, unit = next((each for each in SPANS if seconds >= each[0]), (1, "s"))
    return f"{seconds:.2g} s" if 0 < seconds < 10 else f"{seconds / size:.0f} {unit}"


def ago(at: datetime, now: datetime) -> str:
    seconds = (now - at).total_seconds()
    return (
        "just now" if abs(seconds) < 60 else f"{span(seconds)} ago" if seconds > 0 else f"in {span(-seconds)}"
    )


def clock(at: datetime, zone: tzinfo) -> str:
    local = at.astimezone(zone)
    return f"{local.hour:02}:{local.minute:02}"


def visible(text: str) -> str:
    return HIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def gist(item: Row) -> str:
    """One line of an item. Of a tool call, the argument that says most."""
    given = as_object(item["text"]) if item["kind"] == "tool_call" else {}
    text = next((each for name in MAIN_ARGUMENTS if isinstance(each := given.get(name), str)), item["text"])
    return visible(" ".join(text[:160].split()))


def indented(text: str) -> str:
    try:
        return json.dumps(json.loads(text), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError):
        return text


def place(repository: str | None) -> str:
    """Without its host."""
    return (repository or "").split("/", 1)[-1]
