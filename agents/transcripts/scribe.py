"""Writes down one thread as its transcript tells it. Unlike the wire, a transcript says each thing once."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from ...topics.jsontext import bounded, pruned
from ...topics.records import Moment, Transcript
from ...topics.rows import Anchor, Call, Event, Item, Tombstone, Workplace
from .. import conversation
from ..calls import FREE_DEPTH, call_id, milliseconds
from ..conversation import Conversation, Find
from ..desk import Desk
from ..facets import Witness
from ..ids import row_id, unique
from ..ledger import Evidence
from ..links import Agent
from ..overview import shortened
from ..preambles import Preambles
from ..repositories import place_in
from ..threads import Strand
from ..tree import LANDMARKS, OUTPUT
from ..wire.model import Block, Response

_MOMENT = TypeAdapter(Moment)
WRITTEN = OUTPUT | {"reasoning", "server_tool"}
FAMILIES = {"claude-code": "anthropic", "codex": "responses"}


class Page(NamedTuple):
    """The record that is being read."""

    id: str
    record: Transcript
    find: Find


@dataclass
class Setting:
    """What the transcript last said of the thread's circumstances."""

    version: str | None = None
    originator: str | None = None
    branch: str | None = None
    repository: str | None = None
    preambles: Preambles = Preambles()  # noqa: RUF009
    subscription: bool = False


class Asked(NamedTuple):
    """Where the thread stood when a response began."""

    at: datetime
    item_id: str | None
    preambles: Preambles


class Scribe:
    def __init__(self, desk: Desk, page: Page, agent_id: str | None) -> None:
        about = page.record.about
        self.desk, self.page, self.setting = desk, page, Setting()
        self.agent = (
            Agent(agent_id, *map(about.get, ("parent", "type", "name", "call"))) if agent_id else None
        )
        self.purpose = about.get(
            "purpose", "turn"
        )  # any other is that of a side thread, which has only calls
        self.conversation = Conversation(desk.threads.id_of(agent_id))
        self.now = self.before = page.record.started_at  # the times of this line and of the one before
        self.working: bool | None = None
        self.turn: str | None = None
        self.strand: Strand | None = None
        # Clients write notes for threads that never make a request. So rows wait for the first sign of one.
        self._held: list[tuple[conversation.Event, Evidence]] = []
        self._anchors: dict[str, str] = {}  # a record can store one place for a key, and that is the last
        self._task: Block | None = None
        self._unanswered: set[str | None] = set()
        self._first_at: datetime | None = None
        self._lines = 0
        self._has_inherited = False

    def tick(self, timestamp: Any) -> None:
        """Moves on to the next line."""
        self._lines += 1
        try:
            self.before, self.now = self.now, _MOMENT.validate_python(timestamp)
        except ValidationError:
            self.before = self.now

    @property
    def asked(self) -> Asked:
        return Asked(self.before, self.conversation.tip.last.item_id, self.setting.preambles)

    @property
    def has_begun(self) -> bool:
        return self.strand is not None or any(event.block.kind in LANDMARKS for event, _ in self._held)

    def inherit(self, block: Block | None, origin: Anchor | None) -> None:
        """Passes over something that was copied from another thread."""
        self._held.clear()
        self._has_inherited = True
        self.conversation.pass_over(block, origin)

    def add(self, block: Block, response_id: str | None = None, *anchors: str) -> Item | None:
        """Returns its row, unless that is still held back."""
        if self.purpose != "turn":
            return None
        self._first_at = self._first_at or self.now
        if block.kind == "tool_call":
            self._unanswered.add(block.call_id)
        elif block.kind == "tool_result" and block.call_id not in self._unanswered:
            block = replace(block, kind="context")  # the result that counts is where the call is
        elif block.kind == "tool_result":
            self._unanswered.remove(block.call_id)
        elif block.kind in ("prompt", "task") or (block.kind, block.name) == ("context", "skill"):
            self._task = self._task or block
        elif block.kind == "summary" and self.strand:
            self.desk.threads.keep_answer(self.strand, "transcript")
        event = self.conversation.append(block)
        event = event._replace(anchors=event.anchors + anchors) if anchors else event
        named = unique(response_id)
        written_by = named and call_id(self.desk.user, named)
        self._held.append(
            (event, Evidence("transcript", self.page.id, self.now, self.turn, written_by, named))
        )
        # A prompt waits for the next landmark, which tells where the wire would have it.
        waits = block.kind == "prompt" or (
            block.kind in ("context", "attachment") and self._is_holding_prompt()
        )
        if waits and not self.agent:
            return None
        if self.strand or block.kind in WRITTEN or (block.kind in LANDMARKS and not self.agent):
            return self.open(named)
        return None

    def open(self, response_id: str | None = None) -> Item | None:
        """The thread has made a request."""
        threads, item = self.desk.threads, None
        self._first_at = began = self._first_at or self.now
        if self.strand is None and self.purpose != "turn":
            self.strand = threads.side(self.purpose, began)
        elif self.strand is None and self.agent:
            self.strand = threads.filed(self.agent, self._task, response_id, began)
        elif self.strand is None:
            self.strand = threads.main(began)
            if (origin := self.conversation.origin) and not self.strand.row.parent_item_id:
                threads.revise(self.strand, parent_thread_id=origin.thread_id, parent_item_id=origin.item_id)
                self.observe("forked_from", origin.session_id)
        if self._has_inherited:
            self.strand.ledger.begins_as_copy()
            self._has_inherited = False
        last = self._held[-1][0].block.kind if self._held else None
        for event, evidence in self._held:
            item = threads.enter(self.strand, event, evidence._replace(overtaken=last not in WRITTEN))
            if item.kind == "prompt":
                self.desk.overview.prompted(self._witness, [event.block])
        self._held.clear()
        return item

    def stop(self) -> None:
        """A turn has ended. If it began at all it made a request, though perhaps to no avail."""
        self.working = False
        if self.has_begun:
            self.open()

    def charge(self, response: Response, asked: Asked, name: str, **facts: Any) -> Call:
        """Emits a call, or an update of it. `name` stands in for a response id that is missing or repeats."""
        self.open(unique(response.id))
        assert self.strand
        call = Call(
            user_id=self.desk.user,
            id=call_id(self.desk.user, unique(response.id) or row_id(self.strand.row.id, name)),
            session_id=self.desk.session,
            thread_id=self.strand.row.id,
            record_id=self.page.id,
            response_id=response.id,
            purpose=self.purpose,
            family=FAMILIES[self.page.record.client],
            upstream="",  # unknown, so it is priced at its maker's rates
            model=response.model,
            status=response.status,
            http_status=200,
            stop_reason=response.stop_reason,
            started_at=asked.at,
            usage=pruned(response.usage, FREE_DEPTH),
            steps=response.steps,
            service_tier=response.service_tier,
            speed=response.speed,
            region=response.region,
            subscription=self.setting.subscription,
            system_id=asked.preambles.system.id,
            tools_id=asked.preambles.tools.id,
            last_input_id=self.strand.ledger.shared_id("transcript", asked.item_id),
            source="transcript",
            **{"duration_ms": milliseconds(asked.at, self.now)} | facts,
            **vars(response.tokens),
            **self._workplace(),
        )
        self.desk.bill.from_transcript(call)
        return call

    def attribute(self, items: list[Item], call: Call) -> None:
        """For items that were written down before their call was known."""
        for item in items:
            if self.strand and self.strand.ledger.writes("transcript", item.id):
                self.desk.emit(item.model_copy(update={"model_call_id": self.desk.bill.row_of(call)}))

    def withdraw(self, items: list[Item]) -> None:
        for item in items:
            if self.strand and self.strand.ledger.withdraw(item.id):
                self.desk.emit(Tombstone(user_id=item.user_id, id=item.id, of="items"))

    def anchor(self, key: str) -> None:
        """Lets a fork find the place where the thread stands."""
        if self.strand:
            item_id = self.strand.ledger.shared_id("transcript", self.conversation.tip.last.item_id)
            self._anchors[key] = item_id or ""

    def announce(self, kind: str, payload: dict[str, Any]) -> None:
        user, thread = self.desk.user, self.agent and self.conversation.root.id
        event = Event(
            user_id=user,
            id=row_id(user, self.conversation.root.id, kind, self.now.timestamp(), payload),
            session_id=self.desk.session,
            thread_id=thread or None,
            source="transcript",
            type=kind,
            payload=bounded(payload),
            at=self.now,
        )
        self.desk.emit(event)

    def observe(self, field: str, value: Any) -> None:
        self.desk.overview.facets.observe(
            self._witness, field, shortened(value) if field == "title" else value
        )

    def finish(self) -> None:
        """At the end of a record: what its lines have shown of the session."""
        if not self.agent and self._is_holding_prompt():
            self.open()
        while self.strand and self._anchors:
            self.desk.threads.anchor(self.strand, *self._anchors.popitem())
        if not self.strand or not self._first_at or self.purpose != "turn":
            return
        overview, witness = self.desk.overview, self._witness
        if self.agent and self.agent.id == self.desk.session:  # its root is unknown, and it is no session
            return
        overview.heard("transcript", self.page.record.provenance.launch_id, self._first_at, self.now)
        if self.agent and self.working is not None:
            overview.facets.observe(witness, "subagent", self.working, self.agent.id)
        elif not self.agent:
            overview.works_at(witness, Workplace(**self._workplace()))
            self.observe("originator", self.setting.originator)
            self.observe("state", "running" if self.working else "idle")

    def _is_holding_prompt(self) -> bool:
        return any(event.block.kind == "prompt" for event, _ in self._held)

    @property
    def _witness(self) -> Witness:
        return Witness(self.now, self._lines, "transcript")

    def _workplace(self) -> dict[str, Any]:
        record, setting = self.page.record, self.setting
        return place_in(record.provenance, None, setting.repository) | {
            "host": record.provenance.host,
            "labels": record.provenance.labels,
            "branch": setting.branch,  # the one at that time, which the work tree no longer tells
            "client": record.client,
            "client_version": setting.version,
        }
