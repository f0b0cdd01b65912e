"""A session's own row: what its sources have observed, merged by facet."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from datetime import datetime

from ..topics.records import Exchange, Provenance
from ..topics.rows import AnyRow, Call, Session, Source, Title, Workplace
from .facets import Facets, Witness
from .identity import Identity, client_of
from .ids import row_id
from .repositories import place_in, repository_name
from .surfaces import UNKNOWN, surface_of
from .wire.model import Block, Drift

PARSER_VERSION = 2  # raise it with any change to the rows that old records give

TITLE_LENGTH = 80
EARLY_CALLS = 16
# Clients inject text under new tags all the time. Unless it is labelled as typed, it makes no title.
OPENING_TAG = re.compile(r"<recommended_plugins>|<[A-Za-z][\w:-]*(?: [^<>\n]*)?>[ \t\r]*(?:\n|\Z)")
QUOTED_PROMPT = "User prompt:\n"  # in the request of Codex's title thread, which is a session apart
WORKPLACE = tuple(Workplace.model_fields)
PLAIN_FIELDS = (*WORKPLACE, "title_id", "forked_from", "originator", "terminal", "pid")


class Overview:
    def __init__(self, user: str, session: str, emit: Callable[[AnyRow], None], drift: Drift) -> None:
        self._user, self._id, self._emit, self._drift = user, session, emit, drift
        self.facets = Facets()
        self._row: Session | None = None
        self._first: tuple[datetime, str] | None = None  # with its launch
        self._last: datetime | None = None
        self._sources: set[Source] = set()
        self._prompted: set[Source] = set()
        self._named_directory: str | None = None
        self._directory: str | None = None
        self._repository: str | None = None
        # Warm-ups and titles come before the first request that says where the client works.
        self._early: deque[tuple[Call, Provenance]] = deque(maxlen=EARLY_CALLS)

    def learn(self, who: Identity) -> None:
        """Where the client says that it works. A subagent may have a folder of its own."""
        if who.is_subagent and self._directory:
            return
        path, remote = who.workspace
        self._named_directory = who.directory or self._named_directory
        self._directory = self._named_directory or who.preambles.directory or self._directory or path
        self._repository = repository_name(remote) if remote else self._repository
        while self._directory and self._early:
            call, provenance = self._early.popleft()
            place = place_in(provenance, self._directory, self._repository)
            if call.thread_id and any(getattr(call, name) != value for name, value in place.items()):
                vars(call).update(place)
                self._emit(call)

    def locate(self, call: Call, exchange: Exchange) -> None:
        origin, (client, version) = exchange.provenance, client_of(exchange.request_headers.get("user-agent"))
        place = place_in(origin, self._directory, self._repository)
        vars(call).update(
            place, host=origin.host, labels=origin.labels, client=client, client_version=version
        )
        if not self._directory and not (self._early and self._early[-1][0] is call):
            self._early.append((call, exchange.provenance))

    def name(self, witness: Witness, title: str, exchange: Exchange, asked: str) -> None:
        """A title that the client generated, in answer to `asked`. It is empty if that failed."""
        if title := shortened(title):
            self.facets.observe(witness, "title", title)
        if QUOTED_PROMPT in asked:
            title_id = self._title_id(exchange.provenance.launch_id, asked.partition(QUOTED_PROMPT)[2])
            self._emit(Title(user_id=self._user, id=title_id, session_id=self._id, text=title or None))

    def prompted(self, witness: Witness, prompts: Iterable[Block]) -> None:
        if witness.source in self._prompted:
            return
        if first := next((it for it in prompts if it.labelled or not OPENING_TAG.match(it.text)), None):
            self._prompted.add(witness.source)
            self.facets.observe(witness, "opening", shortened(first.text))
            if witness.launch_id:
                self.facets.observe(witness, "title_id", self._title_id(witness.launch_id, first.text))

    def works_at(self, witness: Witness, place: Workplace) -> None:
        for name in WORKPLACE:
            if name != "client_version" or place.client_version:  # an app-server names it only once
                self.facets.observe(witness, name, getattr(place, name))

    def heard(self, source: Source, launch_id: str, start: datetime, end: datetime) -> None:
        """A sign of life. The session has no row before the first."""
        self._sources.add(source)
        self._first = min(self._first or (start, launch_id), (start, launch_id))
        self._last = max(self._last or end, end)

    def publish(self) -> None:
        if not self._first or not self._last:
            return
        facts = {name: self.facets.get(name) for name in PLAIN_FIELDS}
        surface = facts["originator"] and surface_of(facts["originator"])
        if surface == UNKNOWN and not (self._row and self._row.originator == facts["originator"]):
            self._drift(f"originator {facts['originator']}")
        row = Session(
            user_id=self._user,
            id=self._id,
            started_at=self._first[0],
            launch_id=self._first[1],
            last_at=self._last,
            parser_version=PARSER_VERSION,
            sources=sorted(self._sources),
            surface=surface,
            title=self.facets.get("title") or self.facets.get("opening"),
            refused=dict(sorted(self.facets.refused.items())),
            **facts | {"labels": facts["labels"] or {}},
            **self.facets.lifecycle(),
        )
        if row != self._row:
            self._row = row
            self._emit(row)

    def _title_id(self, launch_id: str, prompt: str) -> str:
        return row_id(self._user, launch_id, shortened(prompt))


def shortened(text: str) -> str:
    return " ".join(text.split(maxsplit=TITLE_LENGTH)[:TITLE_LENGTH])[:TITLE_LENGTH]
