"""Reads the messages in one direction of a WebSocket (RFC 6455, RFC 7692): bytes in, messages out.

aiohttp's reader gives up at the first message over its limit. This one skips it in bounded memory.
"""

import functools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

TEXT, BINARY, CLOSE = 1, 2, 8
FINAL, COMPRESSED, OPCODE, MASKED, LENGTH = 0x80, 0x40, 0x0F, 0x80, 0x7F
LENGTH_BYTES = {126: 2, 127: 8}
DEFLATE_TAIL = b"\x00\x00\xff\xff"
HEAD_BYTES = 256
INFLATE_STEP = 2**20


class Message(NamedTuple):
    opcode: int
    data: bytes  # only the first bytes, if it is too large
    too_large: bool = False


class Frames:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._unread = b""  # the start of a frame's header
        # The current frame: its first byte (None between frames), mask and missing payload.
        self._flags: int | None = None
        self._mask, self._missing = b"", 0
        # The current message: its first frame's first byte, what is kept of it, and its size.
        self._kind, self._kept, self._size = 0, bytearray(), 0

    def feed(self, data: bytes) -> Iterator[Message]:
        """Yields each text, binary and close message that `data` completes."""
        view, self._unread = memoryview(self._unread + data), b""
        while view:
            if self._flags is None:
                if not (header_size := self._read_header(view)):
                    self._unread = bytes(view)
                    return
                view = view[header_size:]
            assert self._flags is not None
            flags, payload, view = self._flags, view[: self._missing], view[self._missing :]
            self._missing -= len(payload)
            is_control = flags & OPCODE >= CLOSE
            if not is_control:
                self._add(self._unmask(payload))
            if self._missing:
                return
            self._flags = None
            if flags & OPCODE == CLOSE:
                yield Message(CLOSE, b"")
            elif flags & FINAL and not is_control:
                yield self._finish()

    def _read_header(self, view: memoryview) -> int:
        """Starts a frame and returns the size of its header, or 0 if that is incomplete."""
        if len(view) < 2:
            return 0
        length = view[1] & LENGTH
        mask_at = 2 + LENGTH_BYTES.get(length, 0)
        size = mask_at + (4 if view[1] & MASKED else 0)
        if len(view) < size:
            return 0
        self._flags, self._mask = view[0], bytes(view[mask_at:size])
        self._missing = int.from_bytes(view[2:mask_at]) if length in LENGTH_BYTES else length
        if view[0] & OPCODE in (TEXT, BINARY):
            self._kind = view[0]
        return size

    def _unmask(self, payload: memoryview) -> bytearray:
        plain = bytearray(payload)
        for offset, key in enumerate(self._mask):
            plain[offset::4] = plain[offset::4].translate(_xor_table(key))
        turn = len(plain) % 4  # the frame's next piece starts in the middle of the mask
        self._mask = self._mask[turn:] + self._mask[:turn]
        return plain

    def _add(self, data: bytes | bytearray) -> None:
        if not self._kind & COMPRESSED:
            self._keep(data)
            return
        # A skipped message is inflated too: later ones may refer back to it.
        while not self._inflater.eof and (plain := self._inflater.decompress(data, INFLATE_STEP)):
            self._keep(plain)
            data = self._inflater.unconsumed_tail

    def _keep(self, data: bytes | bytearray) -> None:
        self._size += len(data)
        self._kept += data
        if self._size > self._limit:
            del self._kept[HEAD_BYTES:]

    def _finish(self) -> Message:
        if self._kind & COMPRESSED:
            self._add(DEFLATE_TAIL)
            if self._inflater.eof:
                self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        message = Message(self._kind & OPCODE, bytes(self._kept), self._size > self._limit)
        self._kept, self._size = bytearray(), 0
        return message


@functools.cache
def _xor_table(key: int) -> bytes:
    return bytes(byte ^ key for byte in range(256))
