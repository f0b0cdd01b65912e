"""Edits JSON text in place. Every other byte stays, and `remove` exactly undoes `append`."""

import json
import re
from typing import Any, NamedTuple

Route = tuple[str | int, ...]  # keys and indexes, from the root

_GAP = re.compile(r"[\ufeff \t\r\n,:]*")
_INDENT = re.compile(r"\n([ \t]*)\Z")
_DECODER = json.JSONDecoder()


class _Span(NamedTuple):
    start: int  # of the key, if there is one
    value: int
    end: int
    key: str | int = 0


class Document:
    """The text must be valid JSON, apart from a byte order mark."""

    def __init__(self, text: str) -> None:
        self.text = text

    @property
    def value(self) -> Any:
        return _DECODER.raw_decode(self.text, self._skip(0))[0]

    def append(self, route: Route, value: Any, key: str | None = None) -> None:
        parent = self._find(route)
        if members := self._members(parent):
            at, lead = members[-1].end, "," + self._line_break(members[-1].start)
        else:
            at, lead = parent.value + 1, ""
        name = "" if key is None else f"{json.dumps(key)}: "
        self._splice(at, at, lead + name + self._written(value, lead[1:]))

    def replace(self, route: Route, value: Any) -> None:
        span = self._find(route)
        self._splice(span.value, span.end, self._written(value, self._line_break(span.start)))

    def remove(self, route: Route) -> None:
        span, members = self._find(route), self._members(self._find(route[:-1]))
        if index := members.index(span):
            self._splice(members[index - 1].end, span.end, "")
        else:
            self._splice(span.start, members[1].start if members[1:] else span.end, "")

    def _written(self, value: Any, line_break: str) -> str:
        if not line_break:
            return json.dumps(value)
        step = re.search(r"\n([ \t]+)", self.text)
        return json.dumps(value, indent=step[1] if step else 2).replace("\n", line_break)

    def _line_break(self, at: int) -> str:
        """What comes before a member that begins its line."""
        found = _INDENT.match(self.text, max(0, self.text.rfind("\n", 0, at)), at)
        return ("\r\n" if "\r\n" in self.text else "\n") + found[1] if found else ""

    def _find(self, route: Route) -> _Span:
        span = _Span(0, self._skip(0), len(self.text))
        for key in route:
            span = {each.key: each for each in self._members(span)}[key]  # the last of a repeated key counts
        return span

    def _members(self, parent: _Span) -> list[_Span]:
        members: list[_Span] = []
        at = self._skip(parent.value + 1)
        while self.text[at] not in "]}":
            start, key = at, len(members)
            if self.text[parent.value] == "{":
                key, at = _DECODER.raw_decode(self.text, at)
                at = self._skip(at)
            members.append(_Span(start, at, _DECODER.raw_decode(self.text, at)[1], key))
            at = self._skip(members[-1].end)
        return members

    def _skip(self, at: int) -> int:
        gap = _GAP.match(self.text, at)
        return gap.end() if gap else at

    def _splice(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]
