"""Folds one session's exchanges."""

import contextlib
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..topics import codec
from ..topics.bases import Bases
from ..topics.errors import UserError
from ..topics.jsontext import as_object, dig, pruned
from ..topics.records import Exchange
from ..topics.rows import Anchor, Call
from . import calls
from .conversation import Attempt, Find
from .desk import Desk
from .facets import Witness
from .identity import Identity
from .preambles import Preambles
from .threads import Strand
from .tree import Place, Ref
from .wire import family_of
from .wire.model import Block, Family, Response, string
from .wire.request import Message, Request, read_request

# Not the record's fault: `find` could not reach the database, or the machine is out of memory.
OUTSIDE = (UserError, sqlite3.Error, MemoryError)


class Chain(NamedTuple):
    """What a later request takes over by naming a response."""

    preambles: Preambles = Preambles()
    strand: Strand | None = None
    place: Place | None = None


class Traffic:
    def __init__(self, desk: Desk, fault: Callable[[codec.Head, str, Exception], None]) -> None:
        self._threads, self._bill, self._overview = desk.threads, desk.bill, desk.overview
        self._shelf, self._emit, self._drift, self._fault = desk.shelf, desk.emit, desk.drift, fault
        self._bases = Bases()
        self._chains: dict[str | None, Chain] = {}  # by response id
        self._sockets: dict[str | None, Preambles] = {}
        self._call_ids: set[str] = set()
        self._last_call: Call | None = None

    @property
    def size(self) -> int:
        return self._bases.size + 2000 * len(self._chains)

    def pack(self) -> None:
        self._bases.pack()

    def read(self, head: codec.Head, exchange: Exchange, body: bytes, patch: bytes, find: Find) -> None:
        if (family := family_of(exchange.url)) is None:
            return self._drift(f"path {exchange.url}")
        if exchange.omitted not in (None, "usage_only"):
            self._drift(f"body omitted: {exchange.omitted}")
        request = self._request(head, exchange, patch, family)
        response = calls.read_response(family, exchange, body, self._drift)
        if exchange.socket and not response.id and not _opens_turn(request):
            return self._between_turns(exchange, request, response)
        call = calls.describe(head, exchange, family, response)
        if call.id in self._call_ids:  # two edges saw it
            return None
        if response.status in ("completed", "incomplete"):
            self._call_ids.add(call.id)
        self._bill.from_wire(call)  # first, so that its cost survives whatever follows
        self._last_call = call
        self._overview.locate(call, exchange)
        if request:
            call.model = call.model or string(request.get("model")) or None
            self._converse(call, exchange, request, response, find)
        return None

    def _request(self, head: codec.Head, exchange: Exchange, patch: bytes, family: Family) -> Request | None:
        if not exchange.request:
            return None
        try:
            held, base = self._bases.restore(head, exchange.request, patch)
            if base.body and not base.parsed:  # it was packed, and no row may depend on that
                with contextlib.suppress(Exception):
                    base.parsed = read_request(family, base.body, None, (0, 0), lambda _: None)
            shared = exchange.request.prefix, exchange.request.suffix
            held.parsed = read_request(family, held.body, base.parsed, shared, self._drift)
        except OUTSIDE:
            raise
        except Exception as error:  # the response still tells the cost
            self._fault(head, "the request", error)
            return None
        return held.parsed

    def _between_turns(self, exchange: Exchange, request: Request | None, response: Response) -> None:
        if request and request.get("type") == "session.update":
            preambles = self._sockets.get(exchange.socket, Preambles())
            self._sockets[exchange.socket] = self._shelf.update(as_object(request.get("session"))).over(
                preambles
            )
        if response.rate_limits and self._last_call:
            self._last_call.rate_limits = self._last_call.rate_limits | pruned(
                response.rate_limits, calls.FREE_DEPTH
            )
            self._emit(self._last_call)

    def _converse(
        self, call: Call, exchange: Exchange, request: Request, response: Response, find: Find
    ) -> None:
        kept = request.get("conversation")  # a history that the provider holds
        held = string(kept) or string(dig(kept, "id")) or None
        previous = string(request.get("previous_response_id")) or held
        chain = self._chains.get(previous, Chain())
        earlier = self._sockets.get(exchange.socket, Preambles()).over(chain.preambles)
        preambles, history = self._shelf.take(request, earlier)
        who = Identity(exchange, request, preambles)
        call.purpose = who.purpose
        self._overview.learn(who)
        self._overview.locate(call, exchange)
        if who.purpose not in ("turn", "compaction"):
            read = self._aside(call, who, history, response)
            chain = chain._replace(preambles=preambles)
        elif exchange.omitted == "usage_only":
            strand = self._threads.of(who, response)
            call.thread_id = strand.row.id
            return self._observe(call, who, strand, response)
        else:
            strand = self._threads.of(who, response)
            start = chain.place if chain.strand is strand else None
            if not held and previous and previous not in self._chains:  # it is from before capture began
                start = strand.conversation.tip
            late = exchange.started_at < strand.row.started_at  # another machine's spool came first
            attempt = who.attempt._replace(repeats=True) if late else who.attempt
            read = strand.conversation.read(history, start, attempt, partial(_elsewhere, find, strand))
            self._turn(call, who, strand, response)
            read = read._replace(last=Ref(0, strand.ledger.shared_id("wire", read.last.item_id)))
            chain = Chain(preambles, strand, strand.conversation.tip)
        calls.split_context(call, preambles, read)
        if "previous_response_id" in request.family.FIELDS:
            # A provider adds nothing to the history that it holds unless the request succeeds.
            names = (response.id, held if response.status in ("completed", "incomplete") else None)
            self._chains |= dict.fromkeys(filter(None, names), chain)
        return None

    def _turn(self, call: Call, who: Identity, strand: Strand, response: Response) -> None:
        """Stores what the thread has just read, and the response."""
        conversation, exchange, call.thread_id = strand.conversation, who.exchange, strand.row.id
        asked = self._threads.store(strand, call, exchange.started_at, False, who.attempt.turn_id)
        witness = _witness(exchange)
        if who.purpose == "turn":
            conversation.write(response.blocks, who.attempt, response.status)
            self._threads.store(strand, call, exchange.ended_at, True, who.attempt.turn_id)
        else:  # a compaction's answer is stored when it comes back as a summary
            self._threads.compacting(strand)
        if strand.row.kind == "main":
            self._overview.prompted(witness, (each.block for each in asked if each.block.kind == "prompt"))
            if (origin := conversation.origin) and not strand.row.parent_item_id:
                self._threads.revise(strand, parent_thread_id=origin.thread_id, parent_item_id=origin.item_id)
                self._overview.facets.observe(witness, "forked_from", origin.session_id)
        self._observe(call, who, strand, response)

    def _observe(self, call: Call, who: Identity, strand: Strand, response: Response) -> None:
        """What a turn shows of its session."""
        witness, observe = _witness(who.exchange), self._overview.facets.observe
        self._overview.works_at(witness, call)
        self._overview.heard(
            "wire", who.exchange.provenance.launch_id, call.started_at, who.exchange.ended_at
        )
        observe(witness, "originator", who.originator)
        calls_tool = response.stop_reason == "tool_use" or any(b.kind == "tool_call" for b in response.blocks)
        goes_on = calls_tool or response.status == "broken"
        # A thread makes no request while it waits for an approval.
        if who.purpose == "turn" and strand.row.kind == "main":
            observe(witness, "state", "running" if goes_on else "idle")
            observe(witness, "settled", True)
        elif who.purpose == "turn" and who.thread:
            observe(witness, "subagent", goes_on, who.thread)
            observe(witness, "settled", True, who.thread)

    def _aside(self, call: Call, who: Identity, history: list[Message], response: Response) -> Place:
        """A side request quotes a history and adds nothing to it. Only its answer is kept."""
        answer = "".join(block.text for block in response.blocks if block.kind == "assistant")
        asked = [block.text for block in who.last_words if block.kind == "prompt"]
        # Older clients begin the model's JSON answer for it.
        title = string((as_object(answer) or as_object("{" + answer)).get("title")).strip()
        if call.purpose == "title" or (title and call.purpose == "other"):
            call.purpose = "title"
            self._overview.name(_witness(who.exchange), title, who.exchange, "".join(asked[-1:]))
        strand = self._threads.side(call.purpose, call.started_at)
        conversation, call.thread_id = strand.conversation, strand.row.id
        blocks = [Block("side_prompt", text) for text in asked[-1:] if call.purpose == "question"]
        blocks += [Block("side_answer", answer)] if answer else []
        conversation.write(blocks, Attempt(), response.status)
        self._threads.store(strand, call, who.exchange.ended_at, written=True)
        size = sum(block.size for message in history for block in message.blocks)
        return Place(conversation.root, conversation.root.ref, size=size)


def _witness(exchange: Exchange) -> Witness:
    """By the request's start: a hook may report on its outcome before the edge has seen it end."""
    return Witness(exchange.started_at, 0, "wire", exchange.provenance.launch_id)


def _elsewhere(find: Find, strand: Strand, keys: list[str]) -> dict[str, Anchor]:
    """A thread's own transcript is no origin. If it has this history, only a fork has another."""
    found = find(keys)
    others = {key: anchor for key, anchor in found.items() if anchor.thread_id != strand.row.id}
    return others if len(others) == len(found) or strand.row.parent_thread_id else {}


def _opens_turn(request: Request | None) -> bool:
    return request is not None and request.get("type") == "response.create"
