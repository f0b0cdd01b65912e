"""Writes to stdout. Captured text stays text: none of it can steer a terminal."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

# Control characters but the tab, line separators, and the marks that reverse the order of text.
UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def safe(text: str) -> str:
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def lines(texts: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdout.writelines(safe(text).rstrip() + "\n" for text in texts)
    sys.stdout.flush()


def json_lines(rows: Iterable[dict[str, Any]]) -> None:
    """In ASCII, which every terminal and locale takes as it is."""
    encoder = json.JSONEncoder(default=_plain, separators=(",", ":"))
    sys.stdout.writelines(encoder.encode(row) + "\n" for row in rows)
    sys.stdout.flush()


def _plain(value: datetime | Decimal) -> str | float:
    return value.isoformat() if isinstance(value, datetime) else float(value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: range) -> Iterator[str]:
    """`right` is the columns that hold numbers."""
    cells = [
        header,
        *([f"{v:,}" if isinstance(v, int) else safe(str(v or "-")) for v in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        )


def money(amount: Decimal) -> str:
    return f"${amount:,.4f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(text: str, width: int) -> str:
    words = " ".join(text[: 4 * width].split())
    return words if len(words) <= width and len(text) <= 4 * width else words[: width - 3] + "..."
