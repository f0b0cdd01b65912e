"""Writes one launch to the spool, and sees that the spool gets read."""

import secrets
import subprocess
import sys
from datetime import UTC, datetime

from ..topics import VERSION
from ..topics.records import LaunchRecord
from ..topics.settings import Settings
from .capture import Capture
from .headers import by_name
from .observed import Observed
from .provenance import look_around
from .redact import Redactor
from .spool import Spool

LOOK_AGAIN_S = 30  # agents switch branches
EMBEDDED_BACKLOG_BYTES = 4 * 2**20  # about what a query can catch up on in a second or two


class Writer:
    def __init__(self, settings: Settings, program: str, directory: str, started: float) -> None:
        self._settings, self._directory = settings, directory
        self._id = secrets.token_hex(12)
        self._spool = Spool(settings)
        self._capture = Capture(settings.user, self._id, Redactor(settings.redact))
        self._provenance = look_around(settings, self._id, directory, self._capture.clean)
        self._looked = started
        self._launch = LaunchRecord(
            provenance=self._provenance,
            started_at=datetime.fromtimestamp(started, UTC),
            program=self._capture.clean(program),
            turnlog_version=VERSION,
        )
        self._spool.append(settings.user, self._capture.launch(self._launch))
        self._flushing: subprocess.Popen[bytes] | None = None
        self._shipper = None
        if settings.kafka:
            from .shipper import Shipper  # embedded launches do not pay for aiokafka

            self._shipper = Shipper(settings)

    @property
    def trouble(self) -> str | None:
        if self._shipper and self._shipper.trouble:
            return f"{self._shipper.trouble}; records wait in the spool"
        return None

    def exchange(self, seen: Observed) -> None:
        if seen.started - self._looked > LOOK_AGAIN_S:
            self._provenance = look_around(self._settings, self._id, self._directory, self._capture.clean)
            self._looked = seen.started
        if self._launch.user_agent is None:
            self._launch.user_agent = self._capture.clean(by_name(seen.request_headers).get("user-agent", ""))
        try:
            self._spool.append(self._settings.user, self._capture.exchange(seen, self._provenance))
        except Exception:
            self._capture.chains.restart()
            raise
        if self._shipper:
            self._shipper.wake()
        elif self._spool.size() > EMBEDDED_BACKLOG_BYTES:
            self._flush_in_background()

    def end(self, exit_status: int | None, gaps: int) -> None:
        ending = {"ended_at": datetime.now(UTC), "exit_status": exit_status, "gaps": gaps}
        self._spool.append(self._settings.user, self._capture.launch(self._launch.model_copy(update=ending)))
        self._spool.close()

    def hand_over(self, timeout: float) -> str | None:
        """Waits briefly for the broker, and says so if records remain."""
        if self._shipper is None or self._shipper.drain(timeout):
            return None
        return self.trouble or f"Kafka did not take all records within {timeout} s; they wait in the spool"

    def _flush_in_background(self) -> None:
        """In another process: parsing here would hold the interpreter lock against the relay."""
        if self._flushing is None or self._flushing.poll() is not None:
            self._flushing = subprocess.Popen(
                [sys.executable, "-P", "-m", "turnlog.cli.main", "flush"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
