"""The way from a source to the spool, past the same privacy rules and redaction as relayed traffic."""

import contextlib
import secrets
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from ..proxy_edge import courier, follower
from ..proxy_edge.detached import detach
from ..proxy_edge.exclusion import Exclusion
from ..proxy_edge.privacy import Level, Privacy
from ..proxy_edge.provenance import look_around
from ..proxy_edge.redact import Redactor
from ..proxy_edge.sessions import storable
from ..proxy_edge.spool import Spool
from ..proxy_edge.writer import EMBEDDED_BACKLOG_BYTES, LOOK_AGAIN_S
from ..topics import codec
from ..topics.errors import UserError
from ..topics.jsontext import dumps
from ..topics.records import Captured, Provenance, Signal
from ..topics.settings import Settings

Json = dict[str, Any]


class Outlet:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.redactor = Redactor(settings.redact)
        self.privacy, self.exclusion = Privacy(settings), Exclusion(settings.exclude)
        if self.exclusion.fault:  # an unusable entry may have meant any directory
            raise UserError(self.exclusion.fault)
        self.stream, self._seq = secrets.token_hex(12), 0
        self.private_from: dict[str, float] = {}  # by session: when one of its subagents became private
        self._places: dict[str, tuple[float, Provenance]] = {}

    def clean(self, text: str) -> str:
        return self.redactor.text(text.encode(errors="replace").decode())

    def provenance(self, directory: str) -> Provenance:
        looked, found = self._places.get(directory, (0, None))
        if not found or time.monotonic() - looked > LOOK_AGAIN_S:
            found = look_around(self._settings, self.stream, directory, self.clean)
            self._places[directory] = time.monotonic(), found
        return found

    def level(self, session: str, directory: str, at: float, marks: Iterable[str] = ()) -> Level:
        """How much may be recorded of something that happened in a session at that Unix time."""
        if self.exclusion.covers(directory) or self.privacy.was_paused(at, at):
            self.privacy.restrict([session])
            return "nothing"
        return self.privacy.level(session, marks)

    def signal(
        self, session: str, directory: str, at: float, payload: Json, bare: Json, **signal: Any
    ) -> bool:
        """Spools a `Signal` of a root session, unless that is private. Says whether it did.

        `bare` stands in for the payload of a usage-only session, and must hold only ids and labels.
        """
        session = storable(session)
        if (level := self.level(session, directory, at)) == "nothing":
            return False
        signal["terminal"] = {name: self.clean(text) for name, text in signal.get("terminal", {}).items()}
        record = Signal(
            provenance=self.provenance(directory), started_at=datetime.fromtimestamp(at, UTC), **signal
        )
        body = self.redactor.body(dumps(payload if level == "full" else bare).encode()).clean
        with Spool(self._settings) as spool:
            spool.append(self._settings.user, self.messages(session, record, body, *self.next_id()))
        return True

    def next_id(self) -> tuple[str, int]:
        self._seq += 1
        return self.stream, self._seq

    def messages(self, session: str, record: Captured, body: bytes, stream: str, seq: int) -> list[bytes]:
        user, at = self._settings.user, record.started_at
        head = codec.Head(user=user, stream=stream, seq=seq, session=session, kind=record.kind, at=at)
        return list(codec.encode(head, record, body))

    def call_reader(self) -> None:
        """Sees that the spool gets read, by another process. It never waits."""
        settings = self._settings
        if settings.kafka:
            courier.leave_behind(settings)
        elif settings.cxdb_url:
            follower.Caller(settings).call()
        else:
            with contextlib.suppress(OSError), Spool(settings) as spool:  # a query does the same work
                if spool.size() > EMBEDDED_BACKLOG_BYTES:
                    detach(settings, "turnlog.cli.main", "flush")
