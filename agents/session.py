"""Folds one session's raw records, in order, into rows. No I/O and no clock: a refold gives the same rows."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..topics import codec
from ..topics.bases import Bases
from ..topics.errors import BadRecord
from ..topics.jsontext import as_object, dig, dumps
from ..topics.records import Exchange, LaunchRecord
from ..topics.rows import Anchor, AnyRow, Call, Drift, Launch, Session, Title, Workplace
from . import calls
from .conversation import Attempt, Event, Find
from .identity import Identity, client_of
from .ids import row_id
from .preambles import Preambles, Shelf
from .repositories import repository_name, workplace_of
from .threads import Strand, Threads
from .tree import Place
from .wire import family_of
from .wire.model import Block, Response, string
from .wire.request import Message, Request, read_request

PARSER_VERSION = 1  # raise it with any change to the rows that old records give

TITLE_LENGTH = 80
OPENING_TAG = re.compile(r"<[A-Za-z][\w:-]*(?: [^<>\n]*)?>[ \t\r]*(?:\n|\Z)")
QUOTED_PROMPT = "User prompt:\n"  # in the request of Codex's title thread
MAX_DRIFT_KINDS = 200


@dataclass
class Outcome:
    rows: dict[tuple[str, str], AnyRow] = field(default_factory=dict)  # the last state of each
    anchors: list[Anchor] = field(default_factory=list)
    fault: str | None = None  # why the record was used in part, or not at all


class Chain(NamedTuple):
    """What a later request takes over by naming a response."""

    preambles: Preambles = Preambles()
    strand: Strand | None = None
    place: Place | None = None


class SessionFold:
    def __init__(self, user: str, session: str) -> None:
        self._user, self._id = user, session
        self._outcome = Outcome()
        self._bases = Bases()
        self._shelf = Shelf(user, self._emit)
        self._threads = Threads(user, session, self._emit)
        self._chains: dict[str | None, Chain] = {}  # by response id
        self._sockets: dict[str | None, Preambles] = {}
        self._drift: Counter[str] = Counter()
        self._call_ids: set[str] = set()
        self._last_call: Call | None = None
        self._row: Session | None = None
        self._facts: dict[str, str] = {}  # of the session's row, some of which come before it

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds: each body and its parsed form, and the trees."""
        return 3 * self._bases.size + 1500 * (self._threads.item_count + len(self._chains)) + 10_000

    def fold(self, head: codec.Head, payload: bytes, find: Find) -> Outcome:
        """Raises only what `find` raises. Any other failure is the same at each refold, and is reported."""
        outcome = self._outcome = Outcome()
        try:
            record, response, patch = codec.decode(head, payload)
            if isinstance(record, LaunchRecord):
                self._emit(_launch(head, record))
            elif isinstance(record, Exchange):
                self._exchange(head, record, response, patch, find)
        except BadRecord as error:
            outcome.fault = str(error)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            outcome.fault = f"the parser failed with {type(error).__name__}: {str(error)[:200]}"
        return outcome

    def _emit(self, row: AnyRow | Anchor) -> None:
        if isinstance(row, Anchor):
            self._outcome.anchors.append(row)
        else:
            self._outcome.rows[row.table, row.id] = row

    def _note_drift(self, what: str) -> None:
        what = what[:100] if what[:100] in self._drift or len(self._drift) < MAX_DRIFT_KINDS else "other"
        self._drift[what] += 1
        drift_id = row_id(self._user, self._id, "drift", what)
        self._emit(
            Drift(user_id=self._user, id=drift_id, session_id=self._id, what=what, count=self._drift[what])
        )

    def _exchange(self, head: codec.Head, exchange: Exchange, body: bytes, patch: bytes, find: Find) -> None:
        if (family := family_of(exchange.url)) is None:
            return self._note_drift(f"path {exchange.url}")
        if exchange.omitted:
            self._note_drift(f"body omitted: {exchange.omitted}")
        request = None
        try:
            if exchange.request:
                held, base = self._bases.restore(head, exchange.request, patch)
                request = read_request(
                    family, held.body, base.parsed, exchange.request.prefix, self._note_drift
                )
                held.parsed = request
        except (BadRecord, ValueError, RecursionError) as error:
            self._outcome.fault = f"the request cannot be read: {error}"
        response = calls.read_response(family, exchange, body, self._note_drift)
        if exchange.socket and not response.id and not _opens_turn(request):
            return self._between_turns(exchange, request, response)
        call = calls.describe(head, exchange, family, response)
        if call.id in self._call_ids:  # two edges saw it
            return None
        self._call_ids.add(call.id)
        self._emit(call)  # first, so that its cost survives whatever follows
        self._last_call = call
        self._locate(call, exchange)
        if request:
            call.model = call.model or string(request.get("model")) or None
            self._converse(call, exchange, request, response, find)
        return None

    def _between_turns(self, exchange: Exchange, request: Request | None, response: Response) -> None:
        if request and request.get("type") == "session.update":
            preambles = self._sockets.get(exchange.socket, Preambles())
            for kind, name in (("system", "instructions"), ("tools", "tools")):
                if version := self._shelf.version(kind, dumps(dig(request.get("session"), name)).encode()):
                    preambles = preambles._replace(**{kind: version})
            self._sockets[exchange.socket] = preambles
        if response.rate_limits and self._last_call:
            limits = self._last_call.rate_limits | response.rate_limits
            self._last_call = self._last_call.model_copy(update={"rate_limits": limits})
            self._emit(self._last_call)

    def _converse(
        self, call: Call, exchange: Exchange, request: Request, response: Response, find: Find
    ) -> None:
        previous = string(request.get("previous_response_id")) or None
        chain = self._chains.get(previous, Chain())
        updated = self._sockets.get(exchange.socket, Preambles())
        earlier = Preambles(
            *(new if new.id else old for new, old in zip(updated, chain.preambles, strict=True))
        )
        preambles, history = self._shelf.take(request, earlier)
        who = Identity(exchange, request, preambles)
        call.purpose = who.purpose
        self._learn(who)
        self._locate(call, exchange)
        if who.purpose not in ("turn", "compaction"):
            read = self._aside(call, who, history, response)
            chain = chain._replace(preambles=preambles)
        else:
            strand = self._threads.of(who)
            conversation, call.thread_id = strand.conversation, strand.row.id
            # Unless the response that it names was seen, a chained request continues the thread.
            start = chain.place if chain.strand is strand else None
            start = conversation.tip if previous and previous not in self._chains else start
            read = end = conversation.read(history, start, who.attempt, find)
            asked = self._threads.store(strand, call, exchange.started_at, written=False)
            if who.purpose == "turn":
                end = conversation.write(read, response.blocks, who.attempt, response.status)
                self._threads.store(strand, call, exchange.ended_at, written=True)
            elif strand.kept:
                self._threads.anchor(strand, *strand.kept)
            chain = Chain(preambles, strand, end)
            self._update_session(call, exchange, strand, asked)
        calls.split_context(call, preambles, read)
        if response.id and "previous_response_id" in request.family.FIELDS:
            self._chains[response.id] = chain

    def _aside(self, call: Call, who: Identity, history: list[Message], response: Response) -> Place:
        """A side request quotes a history and adds nothing to it. Only its answer is kept."""
        answer = "".join(block.text for block in response.blocks if block.kind == "assistant")
        asked = [block.text for block in who.last_words if block.kind == "prompt"]
        # Older clients begin the model's JSON answer for it.
        if title := string((as_object(answer) or as_object("{" + answer)).get("title")).strip()[
            :TITLE_LENGTH
        ]:
            call.purpose = "title" if call.purpose == "other" else call.purpose
        if title and call.purpose == "title":
            self._name(title, who, asked)
        strand = self._threads.side(call.purpose, call.started_at)
        conversation, call.thread_id = strand.conversation, strand.row.id
        blocks = [Block("side_prompt", text) for text in asked[-1:] if call.purpose == "question"]
        blocks += [Block("side_answer", answer)] if answer else []
        conversation.write(conversation.tip, blocks, Attempt(), response.status)
        self._threads.store(strand, call, who.exchange.ended_at, written=True)
        size = sum(block.size for message in history for block in message.blocks)
        return Place(conversation.root, conversation.root.ref, size=size)

    def _name(self, title: str, who: Identity, asked: list[str]) -> None:
        self._facts["title"] = title
        if asked and QUOTED_PROMPT in asked[-1]:
            title_id = self._title_id(who.exchange, asked[-1].partition(QUOTED_PROMPT)[2])
            self._emit(Title(user_id=self._user, id=title_id, session_id=self._id, text=title))
        if self._row:
            self._row = self._row.model_copy(update=self._facts)
            self._emit(self._row)

    def _title_id(self, exchange: Exchange, prompt: str) -> str:
        return row_id(self._user, exchange.provenance.launch_id, " ".join(prompt.split())[:TITLE_LENGTH])

    def _learn(self, who: Identity) -> None:
        """Where the client says that it works. A subagent may have a folder of its own."""
        path, remote = who.workspace
        if not who.is_subagent or "directory" not in self._facts:
            if directory := who.directory or self._facts.get("directory") or path:
                self._facts["directory"] = directory
            if remote:
                self._facts["repository"] = repository_name(remote)

    def _locate(self, call: Call, exchange: Exchange) -> None:
        """The client's word beats the launch's. The launch's git facts hold only near its own folder."""
        launch = workplace_of(exchange.provenance)
        call.host, call.labels = launch.host, launch.labels
        call.directory = self._facts.get("directory", launch.directory)
        folders = filter(None, (exchange.provenance.git_root, launch.directory))
        if any(_related(call.directory or "", folder) for folder in folders):
            call.repository, call.branch = launch.repository, launch.branch
        else:
            call.repository = call.branch = None
        if self._facts.get("repository", call.repository) != call.repository:
            call.repository, call.branch = self._facts["repository"], None
        call.client, call.client_version = client_of(exchange.request_headers.get("user-agent"))

    def _update_session(self, call: Call, exchange: Exchange, strand: Strand, asked: list[Event]) -> None:
        if strand.row.kind == "main":
            if (origin := strand.conversation.origin) and not strand.row.parent_item_id:
                self._threads.revise(strand, parent_thread_id=origin.thread_id, parent_item_id=origin.item_id)
                self._facts["forked_from"] = origin.session_id
            typed = (event.block for event in asked if event.block.kind == "prompt")
            if first := next((b for b in typed if b.labelled or not OPENING_TAG.match(b.text)), None):
                self._facts.setdefault("title", " ".join(first.text[:1000].split())[:TITLE_LENGTH])
                self._facts.setdefault("title_id", self._title_id(exchange, first.text))
        workplace = {name: getattr(call, name) for name in Workplace.model_fields}
        self._row = Session(
            user_id=self._user,
            id=self._id,
            launch_id=self._row.launch_id if self._row else exchange.provenance.launch_id,
            started_at=min(call.started_at, self._row.started_at) if self._row else call.started_at,
            last_at=max(exchange.ended_at, self._row.last_at) if self._row else exchange.ended_at,
            parser_version=PARSER_VERSION,
            **(self._facts | workplace),
        )
        self._emit(self._row)


def _opens_turn(request: Request | None) -> bool:
    return request is not None and request.get("type") == "response.create"


def _related(path: str, folder: str) -> bool:
    """Whether one is the other, or inside it."""
    one, other = (each.replace("\\", "/").rstrip("/") + "/" for each in (path, folder))
    return one.startswith(other) or other.startswith(one)


def _launch(head: codec.Head, record: LaunchRecord) -> Launch:
    client, version = client_of(record.user_agent)
    return Launch(
        user_id=head.user,
        id=record.provenance.launch_id,
        **vars(workplace_of(record.provenance)) | {"client": client, "client_version": version},
        **record.model_dump(exclude={"provenance", "user_agent"}),
    )
