"""Decides how much of each exchange of a launch is recorded."""

import re
from collections.abc import Iterable

from ..topics.settings import Settings
from . import lineage
from .exclusion import Exclusion, named_directories
from .plain import Plain
from .privacy import Level, Privacy

NAMES_ITS_DIRECTORY = re.compile(r"claude-cli|codex", re.IGNORECASE)  # by user agent
MAX_PLACED = 10_000


class Gate:
    """Making one cannot fail, so a launch that records nothing still notes its private sessions."""

    def __init__(self, settings: Settings, program: str, directories: Iterable[str]) -> None:
        self._privacy, self._exclusion = Privacy(settings), Exclusion(settings.exclude)
        self.fault = self._exclusion.fault  # an unusable entry may have meant any directory
        self._excluded = bool(self.fault) or any(map(self._exclusion.covers, directories))
        # Claude Code works where it was started. Any other client can be anywhere.
        self._may_roam = program != "claude"
        self._placed: set[str] = set()  # sessions that have named a directory
        self._saw_private = False
        self.notice: str | None = None

    def is_open(self) -> bool:
        """Whether the launch itself may be recorded now."""
        return not self._excluded and not self._privacy.is_paused()

    def judge(self, plain: Plain) -> Level:
        named = named_directories(plain) if self._exclusion else set()
        if self._excluded or any(map(self._exclusion.covers, named)):
            level, self.notice = "nothing", "exchanges in an excluded directory were not recorded"
        elif self._privacy.was_paused(plain.seen.started, plain.seen.ended):
            level, self.notice = "nothing", "exchanges during `turnlog pause` were not recorded"
        else:
            level = self._privacy.level(plain.session, lineage.carried(plain))
        if level != "full":
            self._saw_private = True
            self._privacy.restrict([plain.session])  # first, so that it holds whatever the content does
            self._privacy.restrict(lineage.left(plain))
            self.notice = self._privacy.doubt() or self.notice
            return level
        if named:
            if len(self._placed) >= MAX_PLACED:
                self._placed.clear()
            self._placed.add(plain.session)
        return "usage_only" if self._is_unclear(plain) else "full"

    def _is_unclear(self, plain: Plain) -> bool:
        """Whether this exchange alone might be private, though nothing shows it."""
        if (self._exclusion or self._privacy.has_marks()) and not plain.fields:
            return bool(plain.request or plain.omitted)
        # Codex asks for a title in a session apart, which does not say whose prompt it quotes.
        if self._saw_private and plain.turn.get("thread_source") == "thread_title":
            return True
        # A request for a title quotes the first prompt, and can come before the directory is named.
        return bool(
            self._exclusion
            and self._may_roam
            and plain.session not in self._placed
            and NAMES_ITS_DIRECTORY.match(plain.asked.get("user-agent", ""))
            and lineage.has_prompt(plain)
        )
