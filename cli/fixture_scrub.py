"""Puts stand-ins for all that the allow-list does not name.

A stand-in replaces the whole stretch between two markers, so it shows neither words nor length. Stand-ins
are numbered as they come up, so none can be checked against a guess.
"""

import re
from hashlib import blake2b
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from ..agents.identity import ENTRYPOINT, client_of
from ..agents.ids import unique
from ..agents.wire import PATH_ENDINGS
from ..topics.jsontext import as_object, dumps
from . import fixture_words as words

DEEPEST = 32
NOTHING = "x0"  # the stand-in of no text
BARE_LENGTH = 100  # of markers in a row, before a stand-in must part them
MARKER = re.compile("|".join(words.MARKERS), re.MULTILINE)
# A tag that no parser knows yet is a likely cause of a bug report.
TAGGED = re.compile(r"<([A-Za-z][\w:-]*)(?: [^<>\n]*)?>\n")
TIMED = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
ROOTED = re.compile(r"/|[A-Za-z]:\\")


class Scrubber:
    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._epoch = 0
        self._done: dict[bytes, str] = {}
        self.cut_off: list[str] = []  # the answers that broke off

    def _number(self, text: str) -> int:
        return self._numbers.setdefault(digest(text), len(self._numbers) + 1)

    def name(self, text: str) -> str:
        """An id counts as unique if the original did, and a path still starts at a root."""
        if TIMED.fullmatch(text):  # a fork's own turns are told by the order of such ids
            made = int(text[:13].replace("-", ""), 16)
            self._epoch = self._epoch or made - 2**40
            since = f"{(made - self._epoch) % 2**48:012x}"
            return f"{since[:8]}-{since[8:]}-7000-0000-{self._number(text):012}"
        width = 11 if len(text) <= 256 and " " not in text and unique(text) else 1
        return text and f"{'/' * bool(ROOTED.match(text))}x{self._number(text):0{width}}"

    def value(self, value: Any, key: str = "", free: bool = False, depth: int = 0) -> Any:
        """`key` is the one that it stands under. `free` says that a user or a model chose its shape."""
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return value if key in words.COUNTS and abs(value) < 10**13 else self._number(repr(value))
        if isinstance(value, str):
            return self._string(value, key, depth)
        if depth > DEEPEST:
            return self._opaque(value)
        if isinstance(value, list):
            return [self.value(each, key, free, depth + 1) for each in value]
        free = free or key in words.FREE
        known, kept = words.FREE_KEYS if free else words.KEYS, {}
        for name, each in value.items():
            if name in known:
                kept[name] = self.value(each, name, free, depth + 1)
            else:
                kept[self.name(name)] = self._opaque(each)
        return kept

    def _opaque(self, value: Any) -> str:
        return f"x{self._number(value if isinstance(value, str) else dumps(value))}"

    def _string(self, text: str, key: str, depth: int) -> str:
        if (key in words.LABELS and text in words.WORDS) or (
            key in words.FORMS and words.FORMS[key].fullmatch(text)
        ):
            return text
        if key in words.WRAPPED and (wrapped := as_object(text)):
            return dumps(self.value(wrapped, depth=depth + 1))
        if key == "file" and TIMED.fullmatch(last := text.removesuffix(".jsonl")[-36:]):
            return f"{self._opaque(text)}-{self.name(last)}"  # a fork names a rollout by its end
        if key == "url":
            return self._url(text)
        if key in ("user-agent", "user_agent"):
            return self._user_agent(text)
        if key == "content-type":
            return self._string(text.partition(";")[0], "type", depth)
        return self.text(text, depth)

    def _url(self, url: str) -> str:
        try:
            parts = urlsplit(url)
        except ValueError:
            return self.name(url)
        host = parts.netloc if parts.netloc in words.HOSTS else f"{self._opaque(parts.netloc)}.invalid"
        endings = (each for each in PATH_ENDINGS if parts.path.rstrip("/").endswith(each))
        return f"https://{host}{next(endings, None) or '/' + self._opaque(parts.path)}"

    def _user_agent(self, text: str) -> str:
        client, version = client_of(text)
        name = {"claude-code": "claude-cli", "codex": "codex"}.get(client or "") or self._opaque(client)
        if not (version and words.FORMS["version"].fullmatch(version)):
            version = "0.0.0"
        started = ENTRYPOINT.match(text)
        return f"{name}/{version}" + (
            f" (external, {self.value(started[1], 'entrypoint')})" if started else ""
        )

    def text(self, text: str, depth: int = 0) -> str:
        if (done := self._done.get(key := digest(text))) is None:
            done = self._done[key] = self._marked(text, depth)
        return done

    def answer(self, text: str) -> None:
        """A client may replay only the start of an answer that broke off. The two must still meet."""
        whole = text.strip() and next((each for each in self.cut_off if each.startswith(text)), None)
        if whole:
            self._done.setdefault(digest(text), self.text(whole))

    def _marked(self, text: str, depth: int) -> str:
        if found := as_object(text):
            return dumps(self.value(found, free=True, depth=depth + 1))
        if found := as_object("{" + text):  # older clients begin the model's JSON answer for it
            return dumps(self.value(found, free=True, depth=depth + 1))[1:]
        pieces, at, bare = [], 0, 0
        for marker in MARKER.finditer(text):
            gap, kept = self._stretch(text[at : marker.start()]), self._marker(marker)
            bare = len(kept) + (0 if gap.strip() else bare + len(gap))
            if bare > BARE_LENGTH:
                gap, bare = f"{gap[:1]}{NOTHING}{gap[-1:]}", len(kept)
            pieces += gap, kept
            at = marker.end()
        return _parted([*pieces, self._stretch(text[at:])])

    def _marker(self, marker: re.Match[str]) -> str:
        if not (group := marker.lastindex):
            return marker[0]
        text, (start, end) = marker.string, marker.span(group)
        return _parted([text[marker.start() : start], self._stretch(marker[group]), text[end : marker.end()]])

    def _stretch(self, text: str) -> str:
        """Parsers look at the white space next to a marker, so a little of it stays."""
        if not (core := text.strip()):
            return _plain(text if len(text) <= 4 else text[:2] + text[-2:])
        before, _, after = text.partition(core)
        name = self.name(core)
        if (tag := TAGGED.match(core)) and core.endswith(f"</{tag[1]}>"):
            name = f"<{self.name(tag[1])}>\n{name}\n</{self.name(tag[1])}>"
        return _plain(before[:2]) + name + _plain(after[-2:])


def _parted(pieces: list[str]) -> str:
    """A stand-in never runs into a word."""
    pieces = list(filter(None, pieces))
    touching = (before[-1].isalnum() and piece[0].isalnum() for before, piece in pairwise([" ", *pieces]))
    return "".join(" " * touches + piece for touches, piece in zip(touching, pieces, strict=True))


def _plain(space: str) -> str:
    return re.sub(r"[^\n]", " ", space)


def digest(text: str) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
