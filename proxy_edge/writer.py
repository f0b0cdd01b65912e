"""Writes one launch to the spool, and sees that the spool gets read."""

import contextlib
import subprocess
import time
from datetime import UTC, datetime

from ..topics import VERSION
from ..topics.errors import UserError
from ..topics.records import LaunchRecord
from ..topics.settings import Settings
from . import courier, follower, gaps
from .capture import Capture
from .detached import detach
from .gate import Gate
from .plain import Plain
from .provenance import look_around
from .redact import Redactor
from .spool import Spool, waiting

LOOK_AGAIN_S = 30  # agents switch branches
BUDGET_CHECK_S = 120
EMBEDDED_BACKLOG_BYTES = 4 * 2**20  # about what a query can catch up on in a second or two


class Writer:
    """Making one touches no file, so that a broken spool cannot keep the gate from seeing a pause."""

    def __init__(
        self, settings: Settings, note: gaps.GapNote, gate: Gate, program: str, directory: str, started: float
    ) -> None:
        if gate.fault:
            raise UserError(gate.fault)
        self._settings, self._note, self._directory = settings, note, directory
        self._id = note.launch_id
        self._capture = Capture(settings.user, self._id, Redactor(settings.redact))
        self._provenance = look_around(settings, self._id, directory, self._capture.clean)
        self._looked = started
        self._gate = gate
        self._launch = LaunchRecord(
            provenance=self._provenance,
            started_at=datetime.fromtimestamp(started, UTC),
            program=self._capture.clean(program),
            turnlog_version=VERSION,
        )
        self._spool: Spool | None = None  # open once the launch's first record is in it
        self._flushing: subprocess.Popen[bytes] | None = None
        self._flushed = time.monotonic()
        self._shipper = None
        self._courier_called = False
        self._follower = follower.Caller(settings) if settings.cxdb_url and not settings.kafka else None
        if not settings.cxdb_url:
            follower.dismiss(settings)
        if settings.kafka:
            from .shipper import Shipper  # embedded launches do not pay for aiokafka

            self._shipper = Shipper(settings)

    @property
    def trouble(self) -> str | None:
        if self._shipper and self._shipper.trouble:
            return f"{self._shipper.trouble}; records wait in the spool"
        return None

    @property
    def notice(self) -> str | None:
        """What was left out on purpose."""
        return self._gate.notice

    def begin(self) -> None:
        gaps.report(self._settings)
        if self._gate.is_open():
            self._announced()

    def exchange(self, plain: Plain) -> None:
        seen = plain.seen
        if (level := self._gate.judge(plain)) == "nothing":
            return
        if seen.started - self._looked > LOOK_AGAIN_S:
            self._provenance = look_around(self._settings, self._id, self._directory, self._capture.clean)
            self._looked = seen.started
        if self._launch.user_agent is None:
            self._launch.user_agent = self._capture.clean(plain.asked.get("user-agent", ""))
        spool = self._announced()
        try:
            spool.append(self._settings.user, self._capture.plain(plain, self._provenance, level != "full"))
        except Exception:
            self._capture.chains.restart()
            raise
        finally:
            self._call_reader(spool)

    def end(self, exit_status: int | None, lost: int) -> bool:
        """Whether the launch, and with it the count of its gaps, is in the spool."""
        if not self._spool and not self._gate.is_open():
            return False
        ending = {"ended_at": datetime.now(UTC), "exit_status": exit_status, "gaps": lost}
        with self._announced() as spool:
            messages = self._capture.launch(self._launch.model_copy(update=ending))
            spool.append(self._settings.user, messages, reserve=True)
        if self._follower:
            self._follower.call()
        return True

    def hand_over(self) -> str | None:
        """Waits briefly for the broker. If records remain, it leaves a courier and says so."""
        if self._spool and self._settings.budget_webhook and not self._shipper:
            self._flushing = None  # one that is under way may have missed the last records
            self._flush_in_background()
        wait = self._settings.exit_wait_s
        if self._shipper is None or self._shipper.drain(wait) or not waiting(self._settings, "team"):
            return None
        cause = self._shipper.trouble or f"Kafka at {self._settings.kafka} did not answer within {wait} s"
        then = "and ship in the background" if courier.leave_behind(self._settings) else "for `turnlog flush`"
        return f"{cause}; records wait in the spool {then}"

    def _announced(self) -> Spool:
        if self._spool is None:
            self._note.describe(self._settings.user, self._launch.model_dump_json())
            spool = Spool(self._settings)
            spool.append(self._settings.user, self._capture.launch(self._launch), reserve=True)
            self._spool = spool
            self._call_reader(spool)
        return self._spool

    def _call_reader(self, spool: Spool) -> None:
        if self._follower:
            self._follower.call()
        if self._shipper:
            self._shipper.wake()
            if not self._shipper.trouble:
                self._courier_called = False
            elif not self._courier_called:  # now, in case this launch is killed
                self._courier_called = courier.leave_behind(self._settings)
        elif spool.size() > min(EMBEDDED_BACKLOG_BYTES, self._settings.spool_cap_mb * 2**19) or (
            self._settings.budget_webhook and time.monotonic() - self._flushed > BUDGET_CHECK_S
        ):
            self._flush_in_background()

    def _flush_in_background(self) -> None:
        """In another process: parsing here would hold the interpreter lock against the relay."""
        if self._flushing is None or self._flushing.poll() is not None:
            self._flushed = time.monotonic()
            with contextlib.suppress(OSError):  # the next query does the same work
                self._flushing = detach(self._settings, "turnlog.cli.main", "flush")
