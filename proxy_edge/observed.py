"""What the relay hands to the recorder."""

from dataclasses import dataclass, field
from typing import Literal

# Above this, a body is relayed and its exchange is recorded without it.
MAX_BODY_BYTES = 64 * 2**20

Headers = list[tuple[str, str]]


@dataclass(slots=True)
class Observed:
    """One HTTP exchange, or one turn of a socket, exactly as it crossed the wire.

    Times are Unix seconds. Bodies keep their content encoding. On a socket, `request` holds at
    most one frame, each piece of `response` is one frame, and the headers are the upgrade's.
    """

    method: str
    url: str  # at the upstream
    request_headers: Headers
    started: float
    request: list[bytes] = field(default_factory=list)
    status: int = 0  # 0 if no response began
    response_headers: Headers = field(default_factory=list)
    response: list[tuple[float, bytes]] = field(default_factory=list)  # with arrival times
    ended: float = 0.0
    ending: Literal["complete", "client_abort", "upstream_abort"] = "complete"
    socket: str | None = None  # shared by the turns of one WebSocket
    omitted: Literal["too_large", "binary"] | None = None  # why a body is missing
