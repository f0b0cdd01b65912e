"""Undoes content encodings, so that bodies can be redacted and compared."""

import zlib
from collections.abc import Callable

import brotli
import zstandard

from .observed import MAX_BODY_BYTES

_LIMIT = MAX_BODY_BYTES + 1
_GZIP_MAGIC = b"\x1f\x8b"


def _zlib(data: bytes) -> bytes:
    plain = bytearray()
    while True:  # a gzip body may be several members in a row
        member = zlib.decompressobj(zlib.MAX_WBITS | 32)
        plain += member.decompress(data, _LIMIT - len(plain))
        if len(plain) >= _LIMIT or not (data := member.unused_data).startswith(_GZIP_MAGIC):
            return bytes(plain)


def _brotli(data: bytes) -> bytes:
    return brotli.Decompressor().process(data, output_buffer_limit=_LIMIT)


def _zstd(data: bytes) -> bytes:
    plain = bytearray()
    with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
        while len(plain) < _LIMIT and (piece := reader.read(2**20)):
            plain += piece
    return bytes(plain)


# Each returns what it has of a stream that was cut short, and stops just past the limit.
DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": _zlib,
    "x-gzip": _zlib,
    "deflate": _zlib,
    "br": _brotli,
    "zstd": _zstd,
}


def decoded(data: bytes, content_encoding: str) -> bytes | None:
    """None if the encoding is unknown or the data is not in it."""
    try:
        for name in reversed(content_encoding.lower().replace(",", " ").split()):
            if len(data) <= MAX_BODY_BYTES:
                data = DECODERS[name](data)
    except (KeyError, zlib.error, brotli.error, zstandard.ZstdError):
        return None
    return data
