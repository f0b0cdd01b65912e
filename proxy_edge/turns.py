"""Cuts the traffic of one WebSocket into turns.

- A client's `response.create` opens a turn. Server frames join the oldest open turn, because a
  server answers in order, and a terminal frame ends it.
- Any other client frame, and a server frame outside a turn, is an exchange of its own.
- A binary frame is an exchange without content.
- When the socket closes, open turns end as aborted by the side that closed first.
"""

import dataclasses
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from .frames import BINARY, CLOSE, Frames, Message
from .observed import MAX_BODY_BYTES, Observed

Side = Literal["client", "server"]

OPENING = "response.create"
TERMINAL = ("response.completed", "response.done", "response.failed", "response.incomplete", "error")
MAX_OPEN_TURNS = 8
LEADING_TYPE = re.compile(rb'\s*\{\s*"type"\s*:\s*"([\w.]*)"')


class Turns:
    def __init__(self, upgrade: Observed, submit: Callable[[Observed], None]) -> None:
        self._upgrade = dataclasses.replace(upgrade, socket=os.urandom(8).hex(), ending="complete")
        self._submit = submit
        self._frames = {"client": Frames(MAX_BODY_BYTES), "server": Frames(MAX_BODY_BYTES)}
        self._open: deque[Observed] = deque()
        self._response_size = 0  # of the oldest open turn
        self._closer: Side | None = None

    def feed(self, side: Side, data: bytes) -> None:
        """Never raises. Bytes that are not frames end the reading, and leave a mark of the gap."""
        try:
            if self._frames:
                self._read(side, data)
        except Exception:
            self._frames = {}
            self._end(dataclasses.replace(self._begin(), omitted="binary"))

    def close(self, dropped_by: Side) -> None:
        while self._open:
            self._abort(self._closer or dropped_by)

    def _read(self, side: Side, data: bytes) -> None:
        for message in self._frames[side].feed(data):
            if message.opcode == CLOSE:
                self._closer = self._closer or side
            elif message.opcode == BINARY:
                self._end(dataclasses.replace(self._begin(), omitted="binary"))
            elif side == "client":
                self._from_client(message)
            else:
                self._from_server(message)

    def _from_client(self, message: Message) -> None:
        turn = self._begin()
        if message.too_large:
            turn.omitted = "too_large"
        else:
            turn.request.append(message.data)
        if frame_type(message.data) != OPENING:
            self._end(turn)
            return
        self._open.append(turn)
        if len(self._open) > MAX_OPEN_TURNS:
            self._abort("client")

    def _from_server(self, message: Message) -> None:
        stray = not self._open
        if stray:
            self._open.append(self._begin())
        turn = self._open[0]
        self._response_size += MAX_BODY_BYTES + 1 if message.too_large else len(message.data)
        if self._response_size <= MAX_BODY_BYTES:
            turn.response.append((time.time(), message.data))
        else:
            turn.response.clear()
            turn.omitted = "too_large"
        if stray or frame_type(message.data) in TERMINAL:
            self._end_oldest()

    def _begin(self) -> Observed:
        return dataclasses.replace(self._upgrade, started=time.time(), request=[], response=[])

    def _abort(self, side: Side) -> None:
        self._open[0].ending = "client_abort" if side == "client" else "upstream_abort"
        self._end_oldest()

    def _end_oldest(self) -> None:
        self._response_size = 0
        self._end(self._open.popleft())

    def _end(self, turn: Observed) -> None:
        turn.ended = time.time()
        self._submit(turn)


def frame_type(text: bytes) -> object:
    """The top-level `type` of a JSON frame. It nearly always comes first, which saves a parse."""
    if leading := LEADING_TYPE.match(text):
        return leading[1].decode()
    try:
        return json.loads(text).get("type")
    except (ValueError, AttributeError, RecursionError):
        return None
