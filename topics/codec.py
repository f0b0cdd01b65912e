"""The bytes of a raw record, the same in the spool, on the raw topic and in the archive.

message = head as JSON, a line feed, a slice of the payload
payload = length of the next field (4 bytes, big-endian),
          zstd(record as JSON, a line feed, response body),
          request patch
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import zstandard
from pydantic import BaseModel, Field, ValidationError

from .delta import unpack
from .errors import BadRecord, TooNew
from .jsontext import mend
from .records import KINDS, Moment, Name, Record

VERSION = 1
PART_BYTES = 900_000  # a broker with default limits takes a message of 1,000,000 bytes
MAX_PARTS = 300

M = TypeVar("M", bound=BaseModel)


class Versioned(BaseModel):
    version: int


class Head(Versioned):
    """All that filing a message needs. `stream` and `seq` tell a reshipped record from a new one."""

    version: int = VERSION
    user: Name
    stream: Name
    seq: int = Field(ge=0, lt=2**63)
    part: int = Field(default=0, ge=0, lt=MAX_PARTS)
    parts: int = Field(default=1, ge=1, le=MAX_PARTS)
    session: Name
    kind: Name
    at: Moment

    @property
    def record_id(self) -> str:
        return f"{self.stream}:{self.seq}"


class Decoded(NamedTuple):
    record: Record
    response: bytes
    patch: bytes


def encode(head: Head, record: Record, response: bytes = b"", patch: bytes = b"") -> Iterator[bytes]:
    packed = zstandard.compress(record.model_dump_json(exclude_defaults=True).encode() + b"\n" + response)
    payload = b"".join((len(packed).to_bytes(4), packed, patch))
    starts = range(0, len(payload), PART_BYTES)
    for part, start in enumerate(starts):
        line = head.model_copy(update={"part": part, "parts": len(starts)}).model_dump_json()
        yield line.encode() + b"\n" + payload[start : start + PART_BYTES]


def split(message: bytes) -> tuple[Head, bytes]:
    """A message's head, and its slice of the payload. Later formats keep the head, to be filed by it."""
    line, _, piece = message.partition(b"\n")
    try:
        return _validate(Head, line), piece
    except BadRecord:
        return read(Head, line, VERSION), piece


def decode(head: Head, payload: bytes) -> Decoded:
    _check_version(head.version, VERSION)
    if head.kind not in KINDS:
        raise BadRecord(f"unknown kind of record: {head.kind}")
    end = 4 + int.from_bytes(payload[:4])
    line, _, response = unpack(payload[4:end]).partition(b"\n")
    return Decoded(_validate(KINDS[head.kind], mend(line)), response, payload[end:])


def read(model: type[M], data: bytes, newest: int) -> M:
    """A later format is no bad record, whatever its fields."""
    try:
        found = _validate(model, data)
    except BadRecord:
        _check_version(_validate(Versioned, data).version, newest)
        raise
    _check_version(vars(found)["version"], newest)
    return found


def _check_version(version: int, newest: int) -> None:
    if version > newest:
        raise TooNew(f"a record has format {version} and this release reads up to {newest}: upgrade turnlog")


def _validate(model: type[M], data: bytes) -> M:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "JSON"
        raise BadRecord(f"not a turnlog record: {where}: {first['msg']}") from error
