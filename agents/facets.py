"""Which source may say what about a session, and whose word counts.

Sources only make observations. For each field, the latest observation of each source is kept, and
the value is chosen among those. So the result does not depend on the order of delivery.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from ..topics.liveness import OVER, SILENCE
from ..topics.rows import Source, State


class Facet(NamedTuple):
    writers: tuple[str, ...]  # the best first
    fields: str = ""
    by_time: bool = False  # the latest word counts, whoever said it
    silence: timedelta = SILENCE  # but a transcript's only once the others have been silent for this long


FACETS = {
    "identity": Facet(
        ("app_server", "wire", "hook", "transcript"),
        "client client_version originator title opening title_id forked_from",
    ),
    "workspace": Facet(
        ("wire", "app_server", "hook", "transcript"), "host labels directory repository branch"
    ),
    "terminal": Facet(("hook", "app_server"), "terminal pid", by_time=True),
    "lifecycle": Facet(("hook", "app_server", "wire", "transcript"), "state subagent vanished", True),
    "archive": Facet(("app_server", "transcript"), "archived", True, timedelta(0)),
    "approval": Facet(("hook", "app_server"), "approval"),
    "settlement": Facet(("hook", "app_server", "wire"), "settled"),
    # The rows of these two are merged by `ledger` and `bill`. A replay is history that a request repeats.
    "conversation": Facet(("wire", "transcript", "replay")),
    "usage": Facet(("wire", "transcript")),
}
FACET_OF = {field: name for name, facet in FACETS.items() for field in facet.fields.split()}


class Observation(NamedTuple):
    """Some fields are kept for each thread: `subagent` (whether it works), `approval` and `settled`."""

    field: str
    value: Any
    thread: str | None = None  # the client's id of a subagent


class Witness(NamedTuple):
    """Who observed something, and when. They compare by time."""

    at: datetime
    number: int  # orders one writer's observations of one moment
    source: Source
    launch_id: str | None = None  # if what it saw ends with a launch


class Claim(NamedTuple):
    witness: Witness
    value: Any

    @property
    def order(self) -> tuple[object, ...]:
        return *self.witness[:3], str(self.value), self.witness.launch_id or ""


def outranks(facet: str, source: str, other: str) -> bool:
    writers = FACETS[facet].writers
    return writers.index(source) < writers.index(other)


class Facets:
    def __init__(self) -> None:
        self._claims: dict[str, dict[str | None, dict[Source, Claim]]] = {field: {} for field in FACET_OF}
        self._chosen: dict[str, dict[str | None, Claim | None]] = {field: {} for field in FACET_OF}
        self.refused: Counter[str] = Counter()

    def observe(self, witness: Witness, field: str, value: Any, thread: str | None = None) -> None:
        name, claim = FACET_OF[field], Claim(witness, value)
        if witness.source not in FACETS[name].writers:
            self.refused[name] += 1
            return
        claims = self._claims[field].setdefault(thread, {})
        held = claims.get(witness.source)
        if held is None or (witness[:2] > held.witness[:2] or claim.order > held.order):
            claims[witness.source] = claim
            self._chosen[field][thread] = _choose(FACETS[name], list(claims.values()))
        # Whether an approval still stands is decided by `approval`.
        if value is not None and name != "approval" and self.get(field, thread) != value:
            self.refused[name] += 1

    def get(self, field: str, thread: str | None = None) -> Any:
        claim = self._chosen[field].get(thread)
        return claim and claim.value

    def lifecycle(self) -> dict[str, Any]:
        """The columns of a session's row that say what it is doing."""
        claim, gone = self._chosen["state"].get(None), self._chosen["vanished"].get(None)
        state: State | None = claim and claim.value
        at = claim and claim.witness.at
        approval = max(self._approvals(claim), key=lambda each: each.order, default=None)
        if approval:
            state, at = "waiting", approval.witness.at
        if gone and state != "ended" and (not at or gone.witness.at >= at):
            state, at, approval = "inactive", gone.witness.at, None
        return {
            "state": state,
            "state_at": at,
            "state_launch_id": claim and claim.witness.launch_id,
            "approval": approval and approval.value,
            "live_subagents": 0 if state in OVER else self._working(),
            "archived": bool(self.get("archived")),
        }

    def _working(self) -> int:
        ended = self._chosen["subagent"].get(None)  # said of no one thread, it is said of all before it
        claims = (claim for thread, claim in self._chosen["subagent"].items() if thread and claim)
        return sum(each.value for each in claims if not ended or each.order > ended.order)

    def _approvals(self, state: Claim | None) -> Iterator[Claim]:
        """The one that each thread waits for. Any source settles it, and so does the end of its work."""
        for thread, asked in self._claims["approval"].items():
            own = self._chosen["subagent"].get(thread) if thread else state
            ends = [*self._claims["settled"].get(thread, {}).values(), self._chosen["subagent"].get(None)]
            ends += [each for each in (own,) if each and each.value in (False, "idle", "ended")]
            over = max((each.witness[:2] for each in ends if each), default=None)
            pending = [claim for claim in asked.values() if not over or claim.witness[:2] > over]
            yield from filter(None, [_choose(FACETS["approval"], pending)])


def _choose(facet: Facet, claims: list[Claim]) -> Claim | None:
    claims = [claim for claim in claims if claim.value is not None]
    if len(claims) < 2:
        return claims[0] if claims else None
    if not facet.by_time:
        return min(claims, key=lambda claim: facet.writers.index(claim.witness.source))
    latest = max(claims, key=lambda claim: claim.order)
    live = max((each for each in claims if each.witness.source != "transcript"), key=lambda each: each.order)
    return latest if latest.witness.at - live.witness.at > facet.silence else live
