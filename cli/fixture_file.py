"""The lines of a fixture, from raw records and back to them.

After a header, each line is a record. A request names what it repeats: `same` gives, for a field, the line
that holds its value, and an entry `[line, start, count]` of `history` stands for messages of that line.
"""

import contextlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ..agents.wire import family_of
from ..agents.wire.events import events
from ..agents.wire.model import Json, parts, string
from ..sinks.archive import Filed
from ..topics import VERSION, codec, delta
from ..topics.bases import Bases
from ..topics.errors import BadRecord
from ..topics.jsontext import as_object, dumps, loads, mend
from ..topics.records import FRAME_SEPARATOR, KINDS, ORDERS, Exchange
from .fixture_scrub import NOTHING, Scrubber, digest
from .fixture_streams import joined

FORMAT = 1
REPEATED_BYTES = 80  # a field with more is written once
NOT_JSON = (ValueError, RecursionError)

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])


class Writer:
    def __init__(self) -> None:
        self.scrub = Scrubber()
        self._line = 1
        self._bases: dict[str, Bases] = defaultdict(Bases)
        self._fields: dict[tuple[str, bytes], int] = {}  # the line that holds each
        self._messages: dict[bytes, int] = {}  # a number for each
        self._latest: dict[int, tuple[int, int]] = {}  # the line and the index where each stood last
        self._histories: dict[int, array[int]] = {}  # by line

    def lines(self, session: str, records: Iterable[Filed]) -> Iterator[str]:
        yield dumps({"turnlog_fixture": FORMAT, "release": VERSION, "session": self.scrub.text(session)})
        for self._line, filed in enumerate(records, 2):
            yield dumps(self._record(filed))

    def _record(self, filed: Filed) -> Json:
        head, scrub = filed.head, self.scrub
        line: Json = {name: scrub.text(getattr(head, name)) for name in ("user", "stream", "session")}
        line |= {"kind": head.kind if head.kind in KINDS else scrub.name(head.kind)}
        line |= {"seq": head.seq, "at": head.at.isoformat()}
        try:
            record, body, patch = codec.decode(head, filed.payload)
        except BadRecord:
            return line
        fields = record.model_dump(mode="json", exclude_defaults=True, exclude={"request"})
        line["record"] = scrub.value(fields)
        if not isinstance(record, Exchange):
            return line | {"lines": [self._document(each) for each in body.split(b"\n") if each.strip()]}
        if record.request:
            line["request"] = {"base": record.request.base, "slot": record.request.slot}
            try:
                request = self._bases[head.session].restore(head, record.request, patch)[0].body
                line["request"] |= self._request(request, record.url)
            except BadRecord:
                line["request"]["lost"] = True
        return line | self._response(body, record)

    def _document(self, text: bytes) -> Any:
        """A string stands for bytes that are no JSON object."""
        try:
            return self.scrub.value(value) if isinstance(value := loads(text), dict) else NOTHING
        except NOT_JSON:
            return NOTHING

    def _request(self, body: bytes, url: str) -> Json:
        family, kept = family_of(url), defaultdict(dict)
        try:
            fields = _FIELDS.decode(mend(body).decode(errors="replace"))
            listed = family and bytes(fields.get(family.HISTORY, b""))[:1] == b"["
            history = {family.HISTORY: fields.pop(family.HISTORY)} if family and listed else {}
            for name, raw in fields.items():
                field = name, digest(bytes(raw).decode())
                if field in self._fields:
                    kept["same"][next(iter(self.scrub.value({name: None})))] = self._fields[field]
                    continue
                kept["fields"] |= (scrubbed := self.scrub.value({name: loads(raw)}))
                if len(dumps(scrubbed)) > REPEATED_BYTES:
                    self._fields[field] = self._line
            for name, raw in history.items():  # last, since later lines refer to it once it is done
                kept["history"][name] = self._history(_ELEMENTS.decode(raw))
        except NOT_JSON:
            self._fields = {field: line for field, line in self._fields.items() if line != self._line}
            return {"unreadable": True}
        return kept

    def _history(self, messages: list[msgspec.Raw]) -> list[Any]:
        entries: list[Any] = []
        numbers, run = array("L"), None
        for raw in messages:
            number = self._messages.setdefault(digest(bytes(raw).decode()), len(self._messages))
            numbers.append(number)
            if run and number in self._histories[run[0]][run[1] + run[2] : run[1] + run[2] + 1]:
                run[2] += 1
            elif number in self._latest:
                entries.append(run := [*self._latest[number], 1])
            else:
                message, run = as_object(loads(raw)), None
                for part in parts(message.get("content")) if message.get("role") == "assistant" else []:
                    self.scrub.answer(string(part.get("text")))
                entries.append(self.scrub.value(message))
        self._histories[self._line] = numbers
        # A message that stands in a history twice is best copied from its first place.
        self._latest |= {number: (self._line, at) for at, number in reversed(list(enumerate(numbers)))}
        return entries

    def _response(self, body: bytes, exchange: Exchange) -> Json:
        broken: list[str] = []
        try:
            found = joined(list(events(body, broken.append)))
        except RecursionError:
            found = []
        if (family := family_of(exchange.url)) and found:
            with contextlib.suppress(Exception):  # the parser's failure may be the bug to report
                blocks = family.read_response(found, lambda _: None).blocks
                self.scrub.cut_off += [block.text for block in blocks if block.kind == "partial"]
        kept = [NOTHING] * len(broken)
        for event in map(self.scrub.value, found):
            if "choices" not in event or [event] != kept[-1:]:  # chat chunks are alike without their text
                kept.append(event)
        framing = "frames" if body.lstrip()[:1] == b"{" or not found else "events"
        return {framing: kept or [NOTHING] * bool(body)}


def messages(lines: Iterable[str]) -> Iterator[bytes]:
    """The raw messages of a fixture. For any other file it raises one of MALFORMED."""
    numbered = ((number, json.loads(line)) for number, line in enumerate(lines, 1) if line.strip())
    if as_object(next(numbered, (0, None))[1]).get("turnlog_fixture") != FORMAT:
        raise ValueError(f"its first line is not the header of format {FORMAT}")
    requests: dict[int, Json] = {}
    held: dict[tuple[str, str], dict[int, tuple[int, bytes]]] = defaultdict(dict)  # by writer, then slot
    for number, line in numbered:
        head = codec.Head(**{name: line[name] for name in ("user", "stream", "session", "kind", "seq", "at")})
        if head.kind in ORDERS:
            raise ValueError(f"line {number} is an order")
        if "record" not in line:
            yield head.model_dump_json().encode() + b"\n"
            continue
        record, patch = KINDS[head.kind].model_validate(line["record"]), b""
        if isinstance(record, Exchange) and (request := line.get("request")):
            requests[number] = _whole(request, requests)
            body = b"" if request.get("unreadable") else dumps(requests[number]).encode()
            slots = held[head.session, head.stream]
            base = dict(slots.values()).get(request["base"], b"")
            record.request, patch = delta.encode(body, base, request["base"], request["slot"])
            if request.get("lost"):
                patch = b""
            else:
                slots[request["slot"]] = head.seq, body
        yield from codec.encode(head, record, _body(line), patch)


MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def _whole(request: Json, earlier: dict[int, Json]) -> Json:
    whole: Json = {}
    for name, entries in request.get("history", {}).items():
        whole[name] = []
        for entry in entries:
            repeats = isinstance(entry, list)
            whole[name] += earlier[entry[0]][name][entry[1] : entry[1] + entry[2]] if repeats else [entry]
    same = {name: earlier[line][name] for name, line in request.get("same", {}).items()}
    return whole | dict(sorted((request.get("fields", {}) | same).items()))


def _body(line: Json) -> bytes:
    def each(name: str) -> list[bytes]:
        return [(it if isinstance(it, str) else dumps(it)).encode() for it in line.get(name, [])]

    streamed = b"".join(b"data: %b\n\n" % event for event in each("events"))
    return streamed + FRAME_SEPARATOR.join(each("frames")) + b"".join(it + b"\n" for it in each("lines"))
