"""Derived records: the rows of the tables, as they travel on the items, usage and calls topics."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

VERSION = 2

ItemKind = Literal[
    "prompt",  # typed by a human
    "task",  # what a subagent was asked to do
    "assistant",
    "partial",  # an answer that was cut off
    "reasoning",
    "tool_call",
    "tool_result",
    "server_tool",  # run by the provider
    "attachment",
    "context",  # injected or invented by the client
    "summary",  # stands for the history before a compaction
    "side_prompt",
    "side_answer",
]
ThreadKind = Literal["main", "subagent", "side"]
CallStatus = Literal["completed", "incomplete", "interrupted", "broken", "failed"]
Source = Literal["wire", "transcript", "hook", "app_server"]
State = Literal["running", "waiting", "compacting", "idle", "inactive", "ended"]


class Row(BaseModel):
    user_id: str
    id: str


class Workplace(BaseModel):
    host: str | None = None
    directory: str | None = None
    repository: str | None = None
    branch: str | None = None
    client: str | None = None
    client_version: str | None = None
    labels: dict[str, str] = {}


class Launch(Workplace, Row):
    table: Literal["launches"] = "launches"
    program: str
    turnlog_version: str
    started_at: datetime
    ended_at: datetime | None = None
    exit_status: int | None = None
    gaps: int = 0


class Session(Workplace, Row):
    table: Literal["sessions"] = "sessions"
    launch_id: str
    title: str | None = None
    title_id: str | None = None  # the row in `titles` that replaces `title`, if it exists
    forked_from: str | None = None
    started_at: datetime
    last_at: datetime
    parser_version: int
    sources: list[Source] = []
    originator: str | None = None  # the client's own word for what started it
    surface: str | None = None
    terminal: dict[str, str] | None = None
    state: State | None = None  # as last reported. A reader also applies the limit on silence
    state_at: datetime | None = None
    state_launch_id: str | None = None  # the state lasts no longer than this launch
    pid: int | None = None
    approval: dict[str, str] | None = None  # what the session is waiting for
    live_subagents: int = 0
    archived: bool = False
    refused: dict[str, int] = {}  # writes, by facet


class Title(Row):
    """A title that a client generated outside the session that it names."""

    table: Literal["titles"] = "titles"
    session_id: str  # the one that generated it
    text: str | None


class Thread(Row):
    table: Literal["threads"] = "threads"
    session_id: str
    kind: ThreadKind
    agent_type: str | None = None
    parent_thread_id: str | None = None
    parent_item_id: str | None = None  # the call that started a subagent, or where a fork left its origin
    started_at: datetime


class Item(Row):
    table: Literal["items"] = "items"
    session_id: str
    thread_id: str
    parent_id: str | None
    position: int
    kind: ItemKind
    text: str
    call_id: str | None = None
    name: str | None = None
    tool: str | None = None  # the name shared across clients
    skill: str | None = None
    is_error: bool | None = None
    duration_ms: int | None = None
    recovered: bool = False  # known only from replayed history, so never billed
    size: int  # its weight in the context window, in characters
    model_call_id: str | None = None  # the row in `calls` that wrote it
    record_id: str  # the raw record that is its evidence
    at: datetime
    source: Source = "wire"


class Event(Row):
    """Something that a client announced."""

    table: Literal["events"] = "events"
    session_id: str
    thread_id: str | None = None  # of a subagent
    source: Source
    type: str
    payload: dict[str, Any] = {}
    at: datetime


class Preamble(Row):
    """One version of a system prompt or of a tool set."""

    table: Literal["preambles"] = "preambles"
    kind: Literal["system", "tools"]
    text: str


class Drift(Row):
    """Something on the wire that this release does not know."""

    table: Literal["drift"] = "drift"
    session_id: str
    what: str
    count: int


class Fault(Row):
    """Why an archived record was used in part, or not at all."""

    table: Literal["faults"] = "faults"
    session_id: str
    record_id: str
    cause: str


class Tokens(BaseModel):
    input_tokens: int = 0  # neither read from the cache nor written to it
    output_tokens: int = 0  # reasoning included
    cache_read_tokens: int = 0
    cache_write_5m_tokens: int = 0
    cache_write_1h_tokens: int = 0
    reasoning_tokens: int = 0
    web_searches: int = 0


class Step(Tokens):
    """Work inside a call that is billed on top of the call's own counts, such as an advisor's."""

    model: str | None = None


class Call(Tokens, Workplace, Row):
    """One request to a model. It is unpriced on the usage topic and priced on the calls topic."""

    table: Literal["calls"] = "calls"
    session_id: str
    thread_id: str | None = None
    record_id: str
    response_id: str | None = None
    purpose: str = "turn"
    family: str
    upstream: str
    model: str | None = None
    status: CallStatus
    http_status: int
    stop_reason: str | None = None
    error: str | None = None
    started_at: datetime
    duration_ms: int
    first_token_ms: int | None = None
    usage: dict[str, Any] | None = None  # the provider's own; null if it reported none
    steps: list[Step] = []
    service_tier: str | None = None
    speed: str | None = None
    region: str | None = None
    subscription: bool = False  # the cost is notional
    rate_limits: dict[str, Any] = {}
    system_id: str | None = None
    tools_id: str | None = None
    last_input_id: str | None = None  # the last item that the model read
    system_tokens: int | None = None
    tools_tokens: int | None = None
    message_tokens: int | None = None
    provider: str | None = None
    cost_usd: Decimal | None = None
    price_version: str | None = None
    price_note: str | None = None  # why there is no cost
    source: Source = "wire"  # transcripts omit side requests, so a sum over theirs is a lower bound


class Tombstone(Row):
    """Removes a row of the table `of`."""

    table: Literal["tombstones"] = "tombstones"
    of: Literal["items", "calls"]


AnyRow = Launch | Session | Title | Thread | Item | Event | Preamble | Drift | Fault | Call | Tombstone


def table_of(row: AnyRow) -> str:
    """The table that it changes."""
    return row.of if row.table == "tombstones" else row.table


class Anchor(NamedTuple):
    """Where an id or a history was first seen, so that a fork finds its origin. It is on no topic."""

    key: str
    item_id: str
    thread_id: str
    session_id: str
    position: int = 0  # of the record, once the anchor is stored


class Generations(BaseModel):
    """Which generations the database holds. Of several such notices, the highest serial counts."""

    serial: int
    live: int
    kept: list[int]
    newest: int  # one up to this that is not kept is gone for good. A later one is yet to be announced


class Piece(BaseModel):
    """A slice of the JSON of a row that is too large for one message."""

    row: str  # a digest that the slices of one row share
    index: int
    count: int
    text: str


class Changes(BaseModel):
    """Rows that one or more consecutive raw records caused. A sink keeps each row's highest revision."""

    version: int = VERSION
    generation: int
    user_id: str
    session_id: str
    stamp: int = 0  # names the fold of the session that made the rows. It voids those of a lower stamp
    revision: int = 0  # the last record's position among its user's
    rows: list[Annotated[AnyRow, Field(discriminator="table")]] = []
    reset: bool = False  # all earlier rows of the session in this generation are void
    stored: bool = False  # turnlog's own tables have it already
    cut: bool = False  # the row's text is shortened, and its pieces follow
    piece: Piece | None = None
    generations: Generations | None = None  # in a message of no user and no session
