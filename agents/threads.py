"""Sorts a session's requests and transcripts into threads, and turns their events into rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ..topics.rows import Anchor, AnyRow, Call, Item, ItemKind, Source, Thread, ThreadKind
from . import tools
from .calls import milliseconds
from .conversation import Conversation, Event, kept_anchor
from .identity import Identity
from .ids import row_id, unique
from .ledger import Evidence, Ledger
from .links import Agent, Links, Start
from .tree import MAX_TWINS
from .wire.model import Block, Response
from .wire.request import Message

MAIN = "main"
# Codex sends later developer messages and tool lists in the same form as the first.
STORED_AS: dict[str, ItemKind] = {"system": "context", "tools": "context", "aside": "context"}


class OpenCall(NamedTuple):
    name: str | None
    tool: str | None
    at: datetime


@dataclass
class Strand:
    """A thread, and what its later rows need to know."""

    row: Thread
    conversation: Conversation  # as the wire shows it
    ledger: Ledger = field(default_factory=Ledger)
    open_calls: dict[tuple[Source, str | None], OpenCall] = field(default_factory=dict)
    responses: int = 0  # that a source has named
    kept: dict[Source, tuple[str, str]] = field(default_factory=dict)  # its last answer: anchor and item id


class Threads:
    def __init__(
        self, user: str, session: str, emit: Callable[[AnyRow | Anchor], None], refuse: Callable[[], None]
    ) -> None:
        self._user, self._session, self._emit, self._refuse = user, session, emit, refuse
        self._strands: dict[str, Strand] = {}
        self._links = Links()
        self._owners: dict[str, Strand] = {}  # of tool calls and summaries
        self._compacting: list[Strand] = []
        self._unnamed: dict[str, list[Strand]] = {}  # subagents that have no id, by their task
        self._filed: dict[str, list[Strand]] = {}  # those that only a transcript has named, by their task
        self._answered: dict[str | None, Strand] = {}  # subagents, by the ids of their responses
        self.item_count = 0

    def main(self, at: datetime) -> Strand:
        return self._strand(MAIN, "main", at)

    def id_of(self, agent: str | None) -> str:
        """The row of the thread that the client calls that."""
        return self._id(MAIN if agent in (None, self._session) else f"agent {agent}")

    def side(self, purpose: str, at: datetime) -> Strand:
        return self._strand(f"side {purpose}", "side", at, agent_type=purpose)

    def of(self, who: Identity, response: Response) -> Strand:
        """The main thread or the subagent that sent a request."""
        at = who.exchange.started_at
        if who.is_subagent and who.thread:
            key = f"agent {who.thread}"
        elif who.is_subagent or (who.client == "claude-code" and not who.can_spawn):
            if isinstance(key := self._recognize(who, response), Strand):
                return key
        else:
            key = MAIN
        if key == MAIN:
            return self.main(at)
        if (strand := self._strands.get(self._id(key))) is None:
            parent = self.id_of(who.parent)
            strand = self._strand(key, "subagent", at, agent_type=who.agent_type, parent_thread_id=parent)
            is_guardian = who.agent_type == "guardian"
            names = [name for name in (who.thread, None if is_guardian else who.agent_name) if name]
            self._link(self._links.subagent(strand.row.id, names, _task(who), parent, is_guardian))
            if not who.thread and (first := _opening(who.request.history)):
                self._unnamed[first.key].append(strand)
        return strand

    def filed(self, agent: Agent, task: Block | None, response_id: str | None, at: datetime) -> Strand:
        """The subagent that wrote a transcript, which the wire may know under no name."""
        key, parent = f"agent {agent.id}", self.id_of(agent.parent)
        if strand := self._strands.get(self._id(key)) or self._answered.get(response_id):
            return strand
        twins = self._unnamed.get(task.key, []) if task else []
        free = (it for it in twins if not it.ledger.has("transcript") and not (it.responses and response_id))
        if strand := next(free, None):
            return strand
        strand = self._strand(key, "subagent", at, agent_type=agent.type, parent_thread_id=parent)
        names = [name for name in (agent.id, agent.name) if name]
        self._link(self._links.filed(strand.row.id, names, task, parent, agent, at))
        if task:
            self._filed.setdefault(task.key, []).append(strand)
        return strand

    def _recognize(self, who: Identity, response: Response) -> Strand | str:
        """Not every subagent is named: a history's tool calls, its summary or its task must tell."""
        history, first = who.request.history, _opening(who.request.history)
        if (known := self._answered.get(response.id)) and not known.ledger.has("wire"):
            return self._adopt(known, first)
        marks = (block.id or block.key for message in reversed(history) for block in message.blocks)
        if owner := next(filter(None, map(self._owners.get, marks)), None):
            return owner
        if self._compacting and any(b.kind == "summary" for message in history for b in message.blocks):
            return self._compacting[-1]
        main = self._id(MAIN)
        if not first or not (who.is_subagent or self._links.was_asked(main, first)):
            return MAIN
        twins = self._unnamed.setdefault(first.key, [])
        continues = any(message.role == "assistant" for message in history)
        for twin in reversed(twins[-MAX_TWINS:]):
            root = twin.conversation.root
            retries = not (root.find(first) or root).answered and not self._links.is_unclaimed(main, first)
            if continues or retries:
                return twin
        if response.status != "completed":  # no transcript has its id
            for twin in self._filed.get(first.key, []):
                if not twin.ledger.has("wire"):
                    return self._adopt(twin, first)
        return f"task {first.key} {len(twins)}"

    def _adopt(self, strand: Strand, first: Block | None) -> Strand:
        if first:
            self._unnamed.setdefault(first.key, []).append(strand)
        return strand

    def compacting(self, strand: Strand) -> None:
        """Prepares for the summary, which may come with no sign of its thread, or in a fork."""
        if strand.row.kind == "subagent":
            self._compacting.append(strand)
        self.keep_answer(strand, "wire")

    def keep_answer(self, strand: Strand, source: Source) -> None:
        if kept := strand.kept.get(source):
            self.anchor(strand, *kept)

    def _id(self, key: str) -> str:
        return row_id(self._user, self._session, key)

    def _strand(self, key: str, kind: ThreadKind, at: datetime, **facts: str | None) -> Strand:
        if (thread_id := self._id(key)) not in self._strands:
            row = Thread(user_id=self._user, id=thread_id, session_id=self._session, kind=kind, started_at=at)
            self._strands[thread_id] = Strand(row, Conversation(thread_id))
            self.revise(self._strands[thread_id], **facts)
        return self._strands[thread_id]

    def revise(self, strand: Strand, **facts: str | None) -> None:
        strand.row = strand.row.model_copy(update=facts)
        self._emit(strand.row)

    def _link(self, links: Iterable[tuple[str, Start]]) -> None:
        for thread_id, start in links:
            strand = self._strands[thread_id]
            # Codex's own label says only that the thread was spawned.
            agent_type = start.agent_type or strand.row.agent_type
            self.revise(
                strand, parent_thread_id=start.thread_id, parent_item_id=start.item_id, agent_type=agent_type
            )

    def store(
        self, strand: Strand, call: Call, at: datetime, written: bool, turn: str | None = None
    ) -> list[Event]:
        """Emits the thread's new events on the wire, which are from the call's response if `written`."""
        events, strand.conversation.events = strand.conversation.events, []
        evidence = Evidence("wire", call.record_id, at, turn)
        if written:
            named, broken = unique(call.response_id), call.status != "completed"
            evidence = evidence._replace(call_id=call.id, response_id=named, broken=broken)
        items = [self.enter(strand, event, evidence) for event in events]
        if items and evidence.response_id:
            self.anchor(strand, evidence.response_id, items[-1].id)
        return events

    def enter(self, strand: Strand, event: Event, evidence: Evidence) -> Item:
        """Emits the event's row, unless a better source has written it."""
        block, thread_id, at = event.block, strand.row.id, evidence.at
        placed = strand.ledger.enter(event, evidence)
        kind = "task" if (block.kind, strand.row.kind) == ("prompt", "subagent") else block.kind
        item = Item(
            user_id=self._user,
            id=placed.id,
            session_id=self._session,
            thread_id=thread_id,
            parent_id=placed.parent_id,
            position=placed.position,
            kind=STORED_AS.get(kind, kind),  # pyright: ignore[reportArgumentType]
            text=block.text,
            call_id=block.call_id,
            skill=tools.skill_of(block),
            is_error=block.is_error,
            recovered=event.recovered,
            size=block.size,
            model_call_id=evidence.call_id,
            record_id=evidence.record_id,
            at=at,
            source=evidence.source,
        )
        self.item_count += 1
        if evidence.response_id and strand.row.kind == "subagent":
            self._answered[evidence.response_id] = strand
            strand.responses += 1
        if kind in ("tool_call", "server_tool"):
            item.name, item.tool = block.name, tools.common_name(block)
        if kind == "tool_call":
            strand.open_calls[evidence.source, block.call_id] = OpenCall(item.name, item.tool, at)
            self._owners[block.id or event.id] = strand
            if placed.is_new:
                self._link(self._links.call(thread_id, item.id, block, at))
        elif kind == "tool_result" and (
            opened := strand.open_calls.pop((evidence.source, block.call_id), None)
        ):
            item.name, item.tool = opened.name, opened.tool
            waited = milliseconds(opened.at, at) if opened.at != at else None
            item.duration_ms = waited if block.duration_ms is None else block.duration_ms
            self._link(self._links.result(thread_id, block, at))
        elif kind == "summary":
            self._owners[block.key] = strand
            self._compacting = [each for each in self._compacting if each is not strand]
        elif kind == "assistant":
            strand.kept[evidence.source] = kept_anchor(block), item.id
        self._emit(item) if placed.wins else self._refuse()
        for anchor in event.anchors:
            self.anchor(strand, anchor, item.id)
        return item

    def anchor(self, strand: Strand, key: str, item_id: str) -> None:
        self._emit(Anchor(key, item_id, strand.row.id, self._session))


def _opening(history: list[Message]) -> Block | None:
    """The first thing asked. A skill that runs apart has only its own text."""
    blocks = (block for message in history for block in message.blocks)
    return next((b for b in blocks if b.kind == "prompt" or (b.kind, b.name) == ("context", "skill")), None)


def _task(who: Identity) -> Block | None:
    """A subagent's own task, in a history that may begin with its parent's."""
    asked = [b for message in who.request.history for b in message.blocks if b.kind in ("prompt", "task")]
    own = (block for block in asked if (block.kind, block.name) == ("task", who.agent_name))
    return next(own, None) or next((block for block in reversed(asked) if block.kind == "prompt"), None)
