"""A session's own row: its title, where it works, and when."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ..topics.records import Exchange, Provenance
from ..topics.rows import AnyRow, Call, Session, Title, Workplace
from .identity import Identity, client_of
from .ids import row_id
from .repositories import repository_name, workplace_of
from .wire.model import Block

PARSER_VERSION = 1  # raise it with any change to the rows that old records give

TITLE_LENGTH = 80
EARLY_CALLS = 16
# Clients inject text under new tags all the time. Unless it is labelled as typed, it makes no title.
OPENING_TAG = re.compile(r"<recommended_plugins>|<[A-Za-z][\w:-]*(?: [^<>\n]*)?>[ \t\r]*(?:\n|\Z)")
QUOTED_PROMPT = "User prompt:\n"  # in the request of Codex's title thread, which is a session apart


class Overview:
    def __init__(self, user: str, session: str, emit: Callable[[AnyRow], None]) -> None:
        self._user, self._id, self._emit = user, session, emit
        self._row: Session | None = None
        self._facts: dict[str, Any] = {}  # a title can come before the row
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
            place = self._place(provenance)
            if call.thread_id and any(getattr(call, name) != value for name, value in place.items()):
                vars(call).update(place)
                self._emit(call)

    def locate(self, call: Call, exchange: Exchange) -> None:
        call.host, call.labels = exchange.provenance.host, exchange.provenance.labels
        call.client, call.client_version = client_of(exchange.request_headers.get("user-agent"))
        for name, value in self._place(exchange.provenance).items():
            setattr(call, name, value)
        if not self._directory and not (self._early and self._early[-1][0] is call):
            self._early.append((call, exchange.provenance))

    def _place(self, provenance: Provenance) -> dict[str, str | None]:
        """The client's word beats the launch's, whose git facts hold only in its own work tree."""
        launch, directory = workplace_of(provenance), self._directory or provenance.directory
        if _in_work_tree(directory, provenance) and self._repository in (None, launch.repository):
            return {"directory": directory, "repository": launch.repository, "branch": launch.branch}
        return {"directory": directory, "repository": self._repository, "branch": None}

    def name(self, title: str, exchange: Exchange, asked: str) -> None:
        """A title that the client generated, in answer to `asked`. It is empty if that failed."""
        if title := _shortened(title):
            self._facts["title"] = title
        if QUOTED_PROMPT in asked:
            title_id = self._title_id(exchange, asked.partition(QUOTED_PROMPT)[2])
            self._emit(Title(user_id=self._user, id=title_id, session_id=self._id, text=title or None))
        if self._row:
            self._row = self._row.model_copy(update=self._facts)
            self._emit(self._row)

    def forked_from(self, session: str) -> None:
        self._facts["forked_from"] = session

    def prompted(self, prompts: Iterable[Block], exchange: Exchange) -> None:
        if first := next(
            (each for each in prompts if each.labelled or not OPENING_TAG.match(each.text)), None
        ):
            self._facts.setdefault("title", _shortened(first.text))
            self._facts.setdefault("title_id", self._title_id(exchange, first.text))

    def update(self, call: Call, exchange: Exchange) -> None:
        earlier = self._row
        self._row = Session(
            user_id=self._user,
            id=self._id,
            launch_id=earlier.launch_id if earlier else exchange.provenance.launch_id,
            started_at=min(call.started_at, earlier.started_at) if earlier else call.started_at,
            last_at=max(exchange.ended_at, earlier.last_at) if earlier else exchange.ended_at,
            parser_version=PARSER_VERSION,
            **self._facts,
            **{name: getattr(call, name) for name in Workplace.model_fields},
        )
        self._emit(self._row)

    def _title_id(self, exchange: Exchange, prompt: str) -> str:
        return row_id(self._user, exchange.provenance.launch_id, _shortened(prompt))


def _shortened(text: str) -> str:
    return " ".join(text.split(maxsplit=TITLE_LENGTH)[:TITLE_LENGTH])[:TITLE_LENGTH]


def _in_work_tree(directory: str, launch: Provenance) -> bool:
    root = launch.git_root or launch.directory
    if _inside(directory, root) or _inside(directory, launch.directory):
        return True
    # A launch knows only the main worktree's root, and may have begun deep in a linked one.
    return _inside(launch.directory, directory) and not _inside(root, directory)


def _inside(path: str, folder: str) -> bool:
    inner, outer = (each.replace("\\", "/").rstrip("/") + "/" for each in (path, folder))
    return inner.startswith(outer)
