"""Seeded text that is as hard to compress and to scan as real work: lines of Python's own library."""

import base64
import functools
import random
import re
import sysconfig
from pathlib import Path


@functools.cache
def _library() -> tuple[list[list[str]], list[str]]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [path.read_text("utf-8", "replace") for path in paths]
    prose = re.findall(r"\b[a-z]{2,12}\b", " ".join(re.findall(r"# (.*)", "".join(texts))))
    return [lines for text in texts if len(lines := text.splitlines()) > 200], prose


class Words(random.Random):
    def prose(self, size: int) -> str:
        words, runs = _library()[1], []
        for _ in range(size // 30 + 1):
            runs += words[(start := self.randrange(len(words) - 6)) : start + 6]
        return " ".join(runs)[:size].strip().capitalize()

    def output(self, mean: int = 2500) -> str:
        """What a tool prints: numbered lines of a file. Most are short, and a few are long."""
        lines, wanted = self.choice(_library()[0]), int(self.expovariate(1 / mean)) // 42 + 1
        start = self.randrange(max(1, len(lines) - wanted))
        return "\n".join(f"{n}\t{line}" for n, line in enumerate(lines[start : start + wanted], start + 1))

    def sealed(self, size: int) -> str:
        return base64.b64encode(self.randbytes(size * 3 // 4)).decode()
