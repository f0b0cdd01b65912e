"""The geometry of the chart of days. Sizes are percentages, so that the SVG fits any width."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import date, timedelta

from ..sinks.queries import Row
from . import words

COLOURS = 7  # and one more for all the others
OTHER = "all others"
MOST_BARS = 100
LABELS = 8
MEASURES: dict[str, tuple[Callable[[Row], float], Callable[[float], str]]] = {
    "cost": (lambda row: float(row["cost_usd"]), words.money),
    "tokens": (words.tokens, words.short),
}


def colours(rows: list[Row], by: str, measure: str) -> dict[str | None, int]:
    """The largest series, each with the number of its colour."""
    sums: dict[str | None, float] = defaultdict(float)
    for row in rows:
        sums[row[by]] += MEASURES[measure][0](row)
    ranked = sorted((name for name in sums if sums[name]), key=lambda name: -sums[name])
    return {name: number for number, name in enumerate(ranked[:COLOURS])}


def by_day(rows: list[Row], by: str, measure: str, since: date | None, until: date) -> Row:
    """Stacked bars, one for each day. In a long range, a bar holds several days."""
    value_of, said = MEASURES[measure]
    days = [date.fromisoformat(row["day"]) for row in rows]
    first, last = min([*days, since or date.max, until]), max([*days, until])
    width = math.ceil(((last - first).days + 1) / MOST_BARS)
    number = (last - first).days // width + 1
    series = {"all calls": 0} if by == "day" else colours(rows, by, measure)
    sums: list[dict[int, float]] = [defaultdict(float) for _ in range(number)]
    for day, row in zip(days, rows, strict=True):
        if value := value_of(row):
            sums[(day - first).days // width][0 if by == "day" else series.get(row[by], COLOURS)] += value
    names = {colour: name or "(none)" for name, colour in series.items()} | {COLOURS: OTHER}
    step = _step(max(sum(each.values()) for each in sums))
    bars = []
    for index, stack in enumerate(sums):
        start, top, parts = first + timedelta(index * width), 100.0, []
        for colour, value in sorted(stack.items()):
            top -= (height := 25 * value / step)
            parts.append(
                {"colour": colour, "y": top, "height": height, "says": f"{names[colour]}: {said(value)}"}
            )
        bars.append(
            {
                "since": start,
                "until": start + timedelta(min(width, (date.max - start).days)),
                "x": 100 * index / number,
                "parts": parts,
                "total": said(sum(stack.values())),
                "labelled": index % math.ceil(number / LABELS) == 0,
            }
        )
    used = Counter(colour for stack in sums for colour in stack)
    return {
        "bars": bars,
        "width": 100 / number,
        "days": width,
        "ticks": [(100 - 25 * n, said(step * n).removesuffix(".00")) for n in range(5)],
        "legend": [(colour, names[colour]) for colour in sorted(used)],
        "colours": series,
    }


def _step(highest: float) -> float:
    """A round number, of which four reach the highest bar."""
    power = 10 ** math.floor(math.log10(highest / 4)) if highest > 0 else 1
    return next(
        power * each for each in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 20) if 4 * power * each >= highest
    )
