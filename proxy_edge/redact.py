"""Replaces secrets with placeholders in texts, request bodies and response streams.

One rule keeps them all in step: a secret is judged in the text as the user sees it. A JSON string is
decoded first, again if it holds JSON itself, and stream deltas are joined first. So a text gets the
same placeholders when it is streamed as when it is resent, and no other byte changes.

JSON is never parsed whole. It is cut at its unescaped quotes into pieces, each judged alone or with
the key before it, so a scan can start at any such quote and gives what a full scan gives.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from ..topics.delta import overlap
from ..topics.errors import UserError
from . import secrets, streams
from .secret_rules import PLACEHOLDER, Span, field
from .streams import STARTS_AS_JSON

DEEPEST = 6  # JSON inside strings; anything deeper is scanned as plain text
PASSES = 4

_SYNTAX = rb"(?:[\s,:\[\]{}]++|-?\d[\d.eE+-]*+|true|false|null)"
# The last string may be open: tool arguments can be cut off.
_ALL_JSON = re.compile(rb'(?:%s|"(?:[^"\\\n]++|\\.)*+(?:"|\\?\Z))*+' % _SYNTAX)
_BETWEEN_STRINGS = re.compile(rb"(?:\xef\xbb\xbf)?\s*+[,:\[\]{}]%s*+(?:[tfn][a-z]{0,3}|-)?" % _SYNTAX)
_SURE_QUOTE = re.compile(rb'"(?<!\\")')
# `"key": "`, or `"name": "KEY", "value": "`.
_KEY_BACKWARDS = re.compile(
    rb'"\s{0,32}:[ ]{0,8}"(?:eulav"\s{0,64},"([A-Z\d_]{1,64})"[ ]{0,8}:"eman|([\w.-]{1,64}))"'
)
_KEY_REACH = 256
_ESCAPE = re.compile(
    rb'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)
_SHORT_ESCAPES = {
    b"\\" + bytes([a]): bytes([b]) for a, b in zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)
}
_decode_json = msgspec.json.Decoder().decode


@dataclass(frozen=True, slots=True, repr=False)
class Redacted:
    original: bytes
    clean: bytes  # `original` itself if it has no secret
    spans: Sequence[Span]  # in `original`, in order


class Redactor:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [_compile(pattern) for pattern in patterns]
        # Streams repeat a few lines such as `event: ping`.
        self._secret_in_line = lru_cache(256)(self._secret_in)

    def text(self, value: str) -> str:
        """For a header's value, a URL or a command line."""
        data = _encode(value)
        spans = self._in_text(data)
        return _decode(_replace(data, spans)) if spans else value

    def body(self, data: bytes, base: Redacted | None = None) -> Redacted:
        """`base`, an earlier result of this redactor, only saves time."""
        if not STARTS_AS_JSON.match(data):
            spans = self._in_text(data)
        elif base and STARTS_AS_JSON.match(base.original):
            spans = self._in_changes(data, base)
        else:
            spans = self._in_json(data, 0, len(data))
        return Redacted(data, _replace(data, spans), spans)

    def stream(self, data: bytes) -> bytes:
        """For a whole response: JSON, server-sent events, or WebSocket frames joined by 0x1E."""
        parts = streams.split(data)
        if len(parts) == 1:
            return self.body(data).clean
        payloads = streams.payloads(parts)
        events = {n: event for n, payload in enumerate(payloads) if (event := streams.delta_event(payload))}
        changed = self._redact_deltas(events)
        if not changed and not self._any_secret(payloads, parts[::2]):
            return data
        for n, payload in enumerate(payloads):
            clean = self.body(payload).clean
            if n in changed or (n in events and clean is not payload):
                clean = self._rewrite(events[n], n in changed) or payload
            if clean is not payload:
                parts[2 * n + 1] = clean
        parts[::2] = (self.body(framing).clean for framing in parts[::2])
        return b"".join(parts)

    def _any_secret(self, payloads: list[bytes], framing: list[bytes]) -> bool:
        """One scan of all the events costs far less than a scan of each."""
        documents, others = [], set(framing)
        for payload in payloads:
            if payload[:2] == b'{"' and payload[-1:] == b"}":
                documents.append(payload)
            else:
                others.add(payload)
        joined = b"\n".join(documents)
        return bool(self._in_json(joined, 0, len(joined))) or any(
            self._secret_in_line(each) if len(each) < 256 else self._secret_in(each) for each in others
        )

    def _secret_in(self, data: bytes) -> bool:
        return bool(self.body(data).spans)

    def _redact_deltas(self, events: dict[int, dict[str, Any]]) -> set[int]:
        """Edits the events in place, and says which. A placeholder goes where its secret began."""
        texts: dict[str, list[tuple[int, dict[str, Any], str]]] = {}
        for n, event in events.items():
            for place, holder, key in streams.fragments(event):
                texts.setdefault(place, []).append((n, holder, key))
        changed = set()
        for slots in texts.values():
            fragments = [_encode(holder[key]) for _, holder, key in slots]
            if spans := self._in_text(b"".join(fragments)):
                for (n, holder, key), old, new in zip(
                    slots, fragments, _spread(fragments, spans), strict=True
                ):
                    if new != old:
                        holder[key] = _decode(new)
                        changed.add(n)
        return changed

    def _rewrite(self, event: dict[str, Any], changed: bool) -> bytes | None:
        """Redacts all but the fragments, which were judged in their whole text. None if nothing differs."""
        fragments = []
        for _, holder, key in streams.fragments(event):
            fragments.append(holder[key])
            holder[key] = ""
        rest = self.body(_dump(event))
        if not changed and not rest.spans:
            return None
        event = json.loads(rest.clean)
        for (_, holder, key), fragment in zip(streams.fragments(event), fragments, strict=False):
            holder[key] = fragment
        return _dump(event)

    def _in_changes(self, data: bytes, base: Redacted) -> list[Span]:
        prefix, suffix = overlap(base.original, data)
        # A quote with no backslash before it is unescaped, whatever came earlier.
        start = data.rfind(b'"', 0, prefix)
        while start > 0 and data[start - 1] == ord("\\"):
            start = data.rfind(b'"', 0, start)
        start += 1
        # Eight quotes on, even the value of a changed key or `name` is behind.
        end = len(data) - suffix
        for _ in range(8):
            end = quote.start() if (quote := _SURE_QUOTE.search(data, end + 1)) else len(data)
        shift = len(data) - len(base.original)
        before = base.spans[: bisect_left(base.spans, (start,))]
        after = base.spans[bisect_left(base.spans, (end - shift,)) :]
        return [
            *before,
            *self._in_json(data, start, end),
            *(Span(a + shift, b + shift, k) for a, b, k in after),
        ]

    def _in_json(self, data: bytes, start: int, end: int, depth: int = 0) -> list[Span]:
        """The secrets between two unescaped quotes, or the ends, of a JSON text."""
        reach = max(0, start - _KEY_REACH)
        suspects = [at - (start - reach) for at in secrets.suspects(data[reach:end]) if at >= start - reach]
        if not suspects and not self._patterns:
            return []
        quotes = data[start:end].replace(b"\\\\", b"__").replace(b'\\"', b"__") + b'"'
        if self._patterns:
            suspects = sorted((*suspects, *self._own_suspects(data[start:end], quotes)))
        spans, last = [], -1
        for at in suspects:
            if at > last:
                first, last = quotes.rfind(b'"', 0, at) + 1, quotes.find(b'"', at)
                spans += self._in_piece(data, start + first, start + last, depth)
        return spans

    def _own_suspects(self, data: bytes, quotes: bytes) -> Iterator[int]:
        """The user's patterns have no clues, so each distinct piece is tried."""
        verdicts: dict[bytes, bool] = {}
        at = 0
        for masked in quotes.split(b'"')[:-1]:
            piece = data[at : at + len(masked)]
            if (suspect := verdicts.get(piece)) is None:
                text = _unescape(piece)
                suspect = verdicts[piece] = bool(STARTS_AS_JSON.match(text) or self._own(text))
            if suspect:
                yield at
            at += len(piece) + 1

    def _in_piece(self, data: bytes, start: int, end: int, depth: int) -> list[Span]:
        raw = data[start:end]
        if _BETWEEN_STRINGS.fullmatch(raw):
            return []
        text = _unescape(raw)
        spans = self._in_text(text, depth + 1)
        if key := _KEY_BACKWARDS.match(data[max(0, start - _KEY_REACH) : start][::-1]):
            spans = _merge([*spans, *field((key[1] or key[2])[::-1], text)])
        if not spans:
            return spans
        locate = _locator(raw)
        return [Span(start + locate(first), start + locate(last), kind) for first, last, kind in spans]

    def _in_text(self, text: bytes, depth: int = 0) -> list[Span]:
        if depth < DEEPEST and STARTS_AS_JSON.match(text) and _ALL_JSON.fullmatch(text):
            return self._in_json(text, 0, len(text), depth)
        spans: list[Span] = []
        # A placeholder ends a word, which can expose a secret that was glued to the one it replaced.
        for _ in range(PASSES):
            clean = _replace(text, spans)
            found = _outside_placeholders(clean, _merge([*secrets.scan(clean), *self._own(clean)]))
            if not (more := list(_in_original(found, spans))):
                break
            spans = sorted(spans + more)
        return spans

    def _own(self, data: bytes) -> list[Span]:
        if not self._patterns:
            return []
        try:
            text = data.decode(errors=(errors := "surrogatepass"))
        except UnicodeDecodeError:
            text = data.decode(errors=(errors := "surrogateescape"))
        spans = []
        for pattern in self._patterns:
            read = at = 0
            for found in pattern.finditer(text):
                start = at + len(text[read : found.start()].encode(errors=errors))
                read, at = found.end(), start + len(found[0].encode(errors=errors))
                spans.append(Span(start, at, "custom"))
        return spans


def _compile(pattern: str) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise UserError(f"redact: each pattern must be a quoted string, not {pattern!r}")
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"redact: {pattern!r} is not a regular expression: {error}") from error
    if compiled.search(""):
        raise UserError(f"redact: {pattern!r} matches the empty text")
    return compiled


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _dump(event: dict[str, Any]) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode()


def _placeholder(kind: str) -> bytes:
    return b"[REDACTED:%s]" % kind.encode()


def _merge(spans: list[Span]) -> list[Span]:
    """In order and without overlap. Of spans that start together, the first given names the kind."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        elif span.start < span.end:
            merged.append(span)
    return merged


def _outside_placeholders(text: bytes, spans: list[Span]) -> Iterator[Span]:
    for start, end, kind in spans:
        for done in PLACEHOLDER.finditer(text, max(0, start - 48), end + 48):
            if start < min(done.start(), end):
                yield Span(start, min(done.start(), end), kind)
            start = max(start, done.end())
        if start < end:
            yield Span(start, end, kind)


def _in_original(found: Iterable[Span], replaced: list[Span]) -> Iterator[Span]:
    """Moves spans of a text with placeholders to where they are in the text without."""
    shift = n = 0
    for start, end, kind in found:
        while n < len(replaced) and (done := replaced[n]).start < start + shift:
            shift += done.end - done.start - len(_placeholder(done.kind))
            n += 1
        yield Span(start + shift, end + shift, kind)


def _replace(data: bytes, spans: Iterable[Span]) -> bytes:
    parts, at, view = [], 0, memoryview(data)
    for start, end, kind in spans:
        parts += (view[at:start], _placeholder(kind))
        at = end
    return b"".join((*parts, view[at:])) if parts else data


def _spread(fragments: list[bytes], spans: list[Span]) -> Iterator[bytes]:
    """The fragments of a text, without the spans of that text."""
    at = n = 0
    for fragment in fragments:
        parts, kept, end = [], 0, at + len(fragment)
        while n < len(spans) and (span := spans[n]).start < end:
            if span.start >= at:
                parts += (fragment[kept : span.start - at], _placeholder(span.kind))
            kept = span.end - at
            if span.end > end:
                break
            n += 1
        yield b"".join((*parts, fragment[kept:]))
        at = end


def _unescape(raw: bytes) -> bytes:
    if b"\\" not in raw:
        return raw
    try:
        return _decode_json(b'"%s"' % raw).encode()
    except ValueError:  # a lone surrogate, or no JSON at all
        return _ESCAPE.sub(lambda escape: _character(escape[0]), raw)


def _character(escape: bytes) -> bytes:
    return _SHORT_ESCAPES.get(escape) or _encode(json.loads(b'"%s"' % escape))


def _locator(raw: bytes) -> Callable[[int], int]:
    """Turns rising positions in `_unescape(raw)` into positions in `raw`."""
    escapes = _ESCAPE.finditer(raw)
    escape, shift = next(escapes, None), 0

    def locate(at: int) -> int:
        nonlocal escape, shift
        while escape and escape.start() < at + shift:
            shift += len(escape[0]) - len(_character(escape[0]))
            escape = next(escapes, None)
        return at + shift

    return locate
