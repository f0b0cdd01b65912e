"""Raw records: what a writer saw, redacted and otherwise unparsed. All rows derive from them."""

from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal

from pydantic import AwareDatetime, BaseModel, Field

from .delta import Delta

# A subscription shows only in a credential. A record keeps that fact under this header, not the credential.
LOGIN_HEADER = "x-turnlog-login"
FRAME_SEPARATOR = b"\x1e"  # between the frames of a socket's response; JSON text cannot hold it

Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,256}$")]  # fits any index
Moment = Annotated[
    AwareDatetime, Field(gt=datetime(1900, 1, 1, tzinfo=UTC), lt=datetime(9000, 1, 1, tzinfo=UTC))
]
Integer = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Client = Literal["claude-code", "codex"]


class Provenance(BaseModel):
    launch_id: Name
    host: str
    directory: str
    git_root: str | None = None  # of the main worktree
    git_remote: str | None = None
    git_branch: str | None = None
    labels: dict[str, str] = {}


class Record(BaseModel):
    kind: ClassVar[str]


class Forget(Record):
    """Erases the session in its head. It travels with the records, so that a rebuild obeys it too."""

    kind = "forget"
    whole_user: bool = False  # then it erases all the user's sessions, and late ones from before its time
    # Given by a sender that may not know the user's partition, so that a rebuild can meet the order late.
    # Of the sessions that began after its time, it then erases only these, whose clocks were ahead.
    ahead: list[str] | None = None


class Retry(Record):
    """Has the session in its head folded anew."""

    kind = "retry"


class Captured(Record):
    # Each record repeats it, so that a session outlives its launch record in the topic.
    provenance: Provenance
    started_at: Moment


class LaunchRecord(Captured):
    """Written when a launch starts, and again, complete, when it ends."""

    kind = "launch"
    program: str
    turnlog_version: str
    user_agent: str | None = None
    ended_at: Moment | None = None
    exit_status: Integer | None = None
    gaps: Integer = 0  # exchanges that were relayed and not recorded


class Exchange(Captured):
    """One HTTP exchange or one turn of a socket. Its two bodies travel beside it."""

    kind = "exchange"
    method: str
    url: str
    request_headers: dict[str, str]
    status: Integer
    response_headers: dict[str, str]
    first_token_at: Moment | None = None
    ended_at: Moment
    ending: Literal["complete", "client_abort", "upstream_abort"]
    socket: str | None = None
    # Why a body is missing. With `usage_only` both are there, reduced to ids, labels and counts.
    omitted: Literal["too_large", "binary", "undecodable", "usage_only"] | None = None
    request: Delta | None = None


class Transcript(Captured):
    """Consecutive lines of a file that a client wrote. They travel beside it, as JSON Lines."""

    kind = "transcript"
    client: Client
    file: Name  # without its folder, so that it survives a move
    thread: Name | None = None  # the subagent that wrote it
    about: dict[str, str] = {}  # what the client noted of that subagent in another file
    usage_only: bool = False  # the lines are reduced to ids, labels and counts


class Signal(Captured):
    """One thing that a client announced, or that became of its transcript. A JSON object travels with it."""

    kind = "signal"
    source: Literal["hook", "app_server", "transcript"]
    client: Client
    name: Name  # the hook's event, or the notification's method
    terminal: dict[str, str] = {}
    pid: Integer | None = None  # of the process that writes the session, on the host in the provenance


KINDS: dict[str, type[Record]] = {
    record.kind: record for record in (LaunchRecord, Exchange, Transcript, Signal, Forget, Retry)
}
ORDERS = {Forget.kind, Retry.kind}  # carried out on arrival, and not archived
