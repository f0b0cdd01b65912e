"""Stores a request body as its difference from an earlier one.

A body is the base's first `prefix` bytes, a new middle, and the base's last `suffix` bytes. The
new middle is compressed with the old middle as its dictionary, so text that only moved is cheap.
"""

from collections.abc import Callable

import xxhash
import zstandard
from pydantic import BaseModel, Field

from .errors import BadRecord

MAX_UNPACKED_BYTES = 128 * 2**20
SLOTS = 32


class Delta(BaseModel):
    base: int | None  # the sequence number of an earlier record of this stream and session
    slot: int = Field(ge=0, lt=SLOTS)  # this body replaces the last one in that slot as a possible base
    prefix: int = Field(ge=0)
    suffix: int = Field(ge=0)
    checksum: str


def overlap(old: bytes, new: bytes) -> tuple[int, int]:
    """The lengths of the common prefix, and of the common suffix of what remains."""
    view, most = memoryview(old), min(len(old), len(new))
    prefix = _longest(most, lambda a, b: new.startswith(view[a:b], a))
    suffix = _longest(
        most - prefix, lambda a, b: new.endswith(view[len(old) - b : len(old) - a], 0, len(new) - a)
    )
    return prefix, suffix


def _longest(most: int, agree: Callable[[int, int], bool]) -> int:
    """Bisects with memcmp: each step compares only bytes that are not yet known to be equal."""
    known = 0
    while known < most:
        middle = (known + most + 1) // 2
        if agree(known, middle):
            known = middle
        else:
            most = middle - 1
    return known


def encode(body: bytes, base: bytes, base_seq: int | None, slot: int) -> tuple[Delta, bytes]:
    prefix, suffix = overlap(base, body)
    checksum = xxhash.xxh3_64_hexdigest(body)
    delta = Delta(base=base_seq, slot=slot, prefix=prefix, suffix=suffix, checksum=checksum)
    compressor = zstandard.ZstdCompressor(dict_data=_old_middle(base, delta))
    return delta, compressor.compress(memoryview(body)[prefix : len(body) - suffix])


def decode(delta: Delta, patch: bytes, base: bytes) -> bytes:
    view, middle = memoryview(base), unpack(patch, _old_middle(base, delta))
    body = b"".join((view[: delta.prefix], middle, view[len(base) - delta.suffix :]))
    if xxhash.xxh3_64_hexdigest(body) != delta.checksum:
        raise BadRecord("the request body does not match its checksum")
    return body


def unpack(packed: bytes, dictionary: zstandard.ZstdCompressionDict | None = None) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(packed) <= MAX_UNPACKED_BYTES:
            raise BadRecord(f"the record does not declare a size of at most {MAX_UNPACKED_BYTES} bytes")
        return zstandard.ZstdDecompressor(dict_data=dictionary).decompress(packed)
    except zstandard.ZstdError as error:
        raise BadRecord(f"the record does not decompress: {error}") from error


def _old_middle(base: bytes, delta: Delta) -> zstandard.ZstdCompressionDict | None:
    middle = base[delta.prefix : len(base) - delta.suffix]
    return zstandard.ZstdCompressionDict(middle, zstandard.DICT_TYPE_RAWCONTENT) if middle else None
