"""What every wire family parses into, and the interface that each family's module has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from ...topics.jsontext import objects
from ...topics.rows import CallStatus, ItemKind, Step, Tokens
from ..ids import content_key

Json = dict[str, Any]
Drift = Callable[[str], None]  # told of each thing that a parser does not know

# Beyond the kinds of item: a preamble in the history, the client's order for a side request, and
# an item that is replayed by its id alone.
BlockKind = ItemKind | Literal["system", "tools", "aside", "reference"]

ATTACHMENT_SIZE = 6000  # an image costs about as many tokens as this many characters


@dataclass(slots=True)
class Block:
    """The smallest piece of a conversation."""

    kind: BlockKind
    text: str
    key: str = ""  # equal for a block and its replays
    id: str | None = None  # the client's or the server's own id, if it is unique
    item_id: str | None = None  # by which a reference names it
    call_id: str | None = None
    name: str | None = None  # of a tool, of a task's recipient, or of an aside's purpose
    is_error: bool | None = None
    duration_ms: int | None = None  # of a tool, as the client measured it
    skill: str | None = None
    clue: str | None = None  # the part of a task that the call which gave it also holds
    labelled: bool = False  # the client itself said that this is a prompt
    echoed: bool = False  # the client will send this prompt once more
    size: int = 0

    def __post_init__(self) -> None:
        # Clients rewrite a tool's input and output, and the white space around text. They keep call ids.
        self.key = self.key or content_key(self.kind, self.call_id or self.text.strip())
        self.size += len(self.text)


@dataclass(slots=True)
class Response:
    status: CallStatus = "broken"
    id: str | None = None
    model: str | None = None
    blocks: list[Block] = field(default_factory=list)
    stop_reason: str | None = None
    error: str | None = None
    usage: Json | None = None
    tokens: Tokens = field(default_factory=Tokens)
    steps: list[Step] = field(default_factory=list)
    service_tier: str | None = None
    speed: str | None = None
    region: str | None = None
    rate_limits: Json = field(default_factory=dict)

    def fail(self, error: Any) -> None:
        self.status = "failed"
        self.error = str(error.get("message") or error if isinstance(error, dict) else error)[:2000]


class Family(Protocol):
    NAME: str
    HISTORY: str  # the request field that holds the messages
    SYSTEM: str  # the one that holds the system prompt
    FIELDS: frozenset[str]

    def read_message(self, message: Json, drift: Drift) -> list[Block]: ...

    def read_response(self, events: Iterable[Json], drift: Drift) -> Response:
        """A response that was not streamed is one event."""
        ...


def count(value: Any) -> int:
    """A reported number of tokens. Anything that no provider could mean is none."""
    return int(value) if isinstance(value, (int, float)) and 0 < value < 2**40 else 0


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def sealed_size(sealed: str) -> int:
    """The model reads encrypted content too. It is in base64."""
    return len(sealed) * 3 // 4


def parts(content: Any) -> list[Json]:
    """Content is a list of parts, or a string that stands for one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(content)


def flatten(content: Any) -> tuple[str, int]:
    """The text of some content, and the size of what else it holds."""
    texts, other = [], 0
    for part in parts(content):
        if isinstance(text := part.get("text"), str):
            texts.append(text)
        else:
            kind = string(part.get("type"))
            texts.append(" ".join(filter(None, (f"[{kind}]", string(part.get("tool_name"))))))
            other += ATTACHMENT_SIZE * any(word in kind for word in ("image", "document", "file"))
    return "\n".join(texts), other


def attachment(part: Json) -> Block:
    """Its bytes stay in the raw record."""
    kind = string(part.get("type"))
    identity = repr([value for name, value in sorted(part.items()) if name != "cache_control"])
    return Block("attachment", f"[{kind}]", content_key(identity), size=ATTACHMENT_SIZE)
