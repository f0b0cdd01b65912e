"""Reads `.env` files, and finds those that a program may load by itself."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

LINE = re.compile(r"""^\s*(?:export\s+)?(\w+)\s*=[ \t]*["']?([^\s"']*)""", re.MULTILINE)
# What python-dotenv, dotenv, Bun, Next.js and Vite look for.
NAMES = tuple(
    f".env{mode}{local}" for mode in ("", ".development", ".production", ".test") for local in ("", ".local")
)
FILE_ARGUMENT = re.compile(r"(?:^|[./\\])env(?:\.[\w.-]+)?$")
MAX_WORDS = 64  # of a command line, which may list thousands of files


def read(path: Path) -> dict[str, str]:
    try:
        return dict(LINE.findall(path.read_text("utf-8-sig", "replace")))
    except (OSError, ValueError):
        return {}


def in_reach(words: Iterable[str]) -> dict[str, Path]:
    """Each variable that such a file gives a value, and the nearest file that does."""
    found: dict[str, Path] = {}
    for path in dict.fromkeys(_candidates(list(words)[:MAX_WORDS])):
        if os.path.isfile(path):  # reading a pipe would take its content from the program
            found = {name: path for name, value in read(path).items() if value} | found
    return found


def _candidates(words: list[str]) -> Iterator[Path]:
    """Loaders search upwards from the working directory or from the script, or are given a file."""
    starts: list[Path] = []
    values = (word.partition("=")[2] if word.startswith("-") else word for word in words)
    for value in filter(os.path.exists, (".", *values)):
        with contextlib.suppress(OSError):  # a deleted working directory
            path = Path(os.path.abspath(value))
            starts.append(path if path.is_dir() else path.parent)
            if FILE_ARGUMENT.search(value):
                yield path
    for folder in dict.fromkeys(each for start in starts for each in (start, *start.parents)):
        yield from (folder / name for name in NAMES)
