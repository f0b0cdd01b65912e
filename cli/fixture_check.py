"""The last look at a fixture. It shares no rule with the code that wrote it, and trusts none."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

LONGEST = 160  # characters with no stand-in among them
LARGEST = 10**14  # above any time in milliseconds, and below a card's number

STAND_IN = re.compile(r"(?<![A-Za-z0-9])(x\d{1,11}|\w{8}-\w{4}-7000-0000-\d{12})(?![A-Za-z0-9])")
# All that may hold a slash.
HARMLESS = re.compile(
    r"""</[a-z_-]*[>\ ] | (?<![\w/])/\0
    | \Ahttps://(api\.anthropic\.com|api\.openai\.com|chatgpt\.com|\0\.invalid)
      (/messages|/responses(/compact)?|/realtime|/chat/completions|/\0)\Z
    | \A(claude-cli|codex|\0)/[\d.]+
    | \A(application/json|text/event-stream)\Z""",
    re.VERBOSE,
)
METHOD = re.compile(r"(thread|turn|turnlog|item|model|mcpServer)(/[a-zA-Z]{4,20}){1,2}")
SIGNS = {
    "long": re.compile(rf"(?<![^\0])[^\0]{{{LONGEST + 1}}}|(?<![^\s\0])[^\s\0]{{65}}"),
    "path-like": re.compile(r"[/\\~@]|\b\d{1,3}(\.\d{1,3}){3}\b"),
    "base64-like": re.compile(
        r"[A-Za-z0-9+]{32}|(?=[A-Za-z+]{0,15}\d)[A-Za-z0-9+]{16}|[0-9a-f]{8}-[0-9a-f]{4}-|[A-Za-z0-9]==?\Z"
        r"|(?=[\w-]{0,19}[A-Z])(?=[\w-]{0,19}[a-z])(?=[\w-]{0,19}\d)[\w-]{20}"
    ),
}


def survivors(lines: Iterable[str]) -> Iterator[str]:
    """Says where, and never what."""
    passed: set[tuple[str, str]] = set()
    for number, line in enumerate(lines, 1):
        for key, text in set(_texts(json.loads(line), "")) - passed:
            rest = HARMLESS.sub("\0", STAND_IN.sub("\0", text))
            if not (key in ("name", "method") and METHOD.fullmatch(text)):
                yield from (
                    f"something {what} on line {number}" for what, sign in SIGNS.items() if sign.search(rest)
                )
            passed.add((key, text))


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield "", name
            yield from _texts(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, key)
    elif isinstance(value, str):
        yield from _texts(inner, "") if (inner := _wrapped(value)) else [(key, value)]
    elif isinstance(value, int | float) and abs(value) > LARGEST:
        yield key, f"{value:.0f}".zfill(16)


def _wrapped(text: str) -> Any:
    try:
        return text.endswith("}") and json.loads("{" + text.removeprefix("{"))
    except ValueError:
        return None
