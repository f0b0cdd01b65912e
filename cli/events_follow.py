"""Follows the tables as they fill, and knows when a session's writer has gone."""

import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

import psutil

from ..proxy_edge import courier, gaps
from ..proxy_edge.spool import waiting
from ..sinks import feed
from ..sinks.database import Database
from ..sinks.queries import Row
from ..topics.liveness import SILENCE, as_of
from ..topics.settings import Settings
from .access import process_spool

if TYPE_CHECKING:
    from ..agents.pipeline import Pipeline

POLL_S = 0.25
# After a writer's end, its last rows are still on their way: the quiet that shows them all in.
QUIET_S = {"embedded": 1, "team": 3}
OVERDUE_S = 60  # the longest wait for rows that are known to be missing


@dataclass
class Watch:
    feed: feed.Feed
    session: Row | None = None
    pulse: object = None  # at the last look
    looked: float = 0
    stirred: float = field(default_factory=time.monotonic)


class Follower:
    def __init__(self, settings: Settings, db: Database, show: Callable[[Iterable[Row]], object]) -> None:
        self._settings, self._db, self._show = settings, db, show
        self._mode = "team" if settings.database_url else "embedded"
        self._shipped = float("-inf")  # when this home's spool last held something

    def all(self, user: str | None, since: datetime) -> None:
        arrivals, watches = feed.Arrivals(self._db, user), dict[tuple[str, str], Watch]()
        stirred = arrivals.since(self._db, since - SILENCE)  # a record is dated by its start
        for pulse in self._pulses():
            for key in (*stirred, *arrivals.new(self._db)):
                watch = watches.setdefault(key, Watch(feed.Feed(*key, since)))
                watch.stirred, watch.pulse = time.monotonic(), None
            stirred = []
            for watch in watches.values():
                self._look(watch, pulse)

    def one(self, session: Row, since: datetime | None) -> None:
        key, over_at = (session["user_id"], session["id"]), None
        arrivals, watch = feed.Arrivals(self._db, key[0]), Watch(feed.Feed(*key, since))
        for pulse in self._pulses():
            if pulse != watch.pulse and key in arrivals.new(self._db):
                watch.stirred = time.monotonic()
            self._look(watch, pulse, at_once=over_at is not None)
            reason = why_over(self._settings, watch.session) if watch.session else "erased"
            over_at = (over_at or time.monotonic()) if reason else None
            if over_at and self._has_all(watch, over_at):
                ending = ("turnlog", "follow.ended", {"reason": reason})
                self._show([feed.envelope(session, None, datetime.now(UTC), *ending)])
                return

    def _has_all(self, watch: Watch, over_at: float) -> bool:
        waited = time.monotonic() - max(over_at, watch.stirred)
        if self._mode == "team" and watch.session and waited < OVERDUE_S:
            here = self._settings.kafka and watch.session["user_id"] == self._settings.user
            if here and waiting(self._settings, "team"):  # a killed launch shipped nothing more
                if waited > QUIET_S["team"] / 2:
                    courier.leave_behind(self._settings)
                self._shipped = time.monotonic()
            if watch.feed.lacks_calls or time.monotonic() - self._shipped < QUIET_S["team"]:
                return False
        return waited >= QUIET_S[self._mode]

    def _look(self, watch: Watch, pulse: object, at_once: bool = False) -> None:
        """While only other sessions write, a quiet one is looked at ever more rarely."""
        now = time.monotonic()
        if pulse == watch.pulse or (not at_once and now - watch.looked < (now - watch.stirred) / 4):
            return
        watch.pulse, watch.looked, before = pulse, now, watch.session
        watch.session = watch.feed.session(self._db)
        if watch.session != before:
            watch.stirred = now
        if watch.session:
            self._show(_stirring(watch, watch.feed.news(self._db, watch.session)))

    def _pulses(self) -> Iterator[object]:
        while True:
            yield feed.pulse(self._db)
            time.sleep(POLL_S)
            if self._mode == "embedded" and waiting(self._settings, "embedded"):
                process_spool(self._settings, self._pipeline)

    @cached_property
    def _pipeline(self) -> "Pipeline":
        """Kept, so that a session is not folded from its start for each new record."""
        from ..agents.pipeline import Pipeline
        from ..agents.price_table import load_prices

        return Pipeline(load_prices(self._settings))


def _stirring(watch: Watch, envelopes: Iterable[Row]) -> Iterator[Row]:
    for envelope in envelopes:
        yield envelope
        watch.stirred = time.monotonic()


def why_over(settings: Settings, session: Row) -> str | None:
    if (state := as_of(datetime.now(UTC), session)["state"]) in ("ended", "inactive"):
        return state
    # The launch that last spoke counts before a pid, which may be an earlier writer's.
    launch = session["state_launch_id"]
    pid = gaps.pid_of(settings, launch) if launch else session["pid"]
    return "died" if pid and session["host"] == socket.gethostname() and not _is_alive(pid) else None


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
