"""Raw records: what a writer saw, redacted and otherwise unparsed. All rows derive from them."""

from datetime import datetime
from typing import ClassVar, Literal

from pydantic import BaseModel

from .delta import Delta

FRAME_SEPARATOR = b"\x1e"  # between the frames of a socket's response; JSON text cannot hold it


class Provenance(BaseModel):
    launch_id: str
    host: str
    directory: str
    git_root: str | None = None  # of the main worktree
    git_remote: str | None = None
    git_branch: str | None = None
    labels: dict[str, str] = {}


class Record(BaseModel):
    kind: ClassVar[str]
    # Each record repeats it, so that a session outlives its launch record in the topic.
    provenance: Provenance
    started_at: datetime


class LaunchRecord(Record):
    """Written when a launch starts, and again, complete, when it ends."""

    kind = "launch"
    program: str
    turnlog_version: str
    user_agent: str | None = None
    ended_at: datetime | None = None
    exit_status: int | None = None
    gaps: int = 0  # exchanges that were relayed and not recorded


class Exchange(Record):
    """One HTTP exchange or one turn of a socket. Its two bodies travel beside it."""

    kind = "exchange"
    method: str
    url: str
    request_headers: dict[str, str]
    status: int
    response_headers: dict[str, str]
    first_token_at: datetime | None = None
    ended_at: datetime
    ending: Literal["complete", "client_abort", "upstream_abort"]
    socket: str | None = None
    omitted: Literal["too_large", "binary", "undecodable"] | None = None
    request: Delta | None = None


KINDS: dict[str, type[Record]] = {record.kind: record for record in (LaunchRecord, Exchange)}
