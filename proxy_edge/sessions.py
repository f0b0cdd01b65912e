"""Where a request names its session. Records are chained, filed and folded by that name."""

import re
from typing import Any

import msgspec
import xxhash

from ..topics.jsontext import dig, loads

# In order of trust. Traffic that has none of these falls to its launch.
SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id", "x-openai-session-id")
SESSION_FIELDS = (
    ("client_metadata", "session_id"),
    ("client_metadata", "x-codex-turn-metadata", "session_id"),
    ("headers", "x-codex-turn-metadata", "session_id"),
    ("metadata", "session_id"),
    ("metadata", "user_id", "session_id"),
    ("metadata", "thread_id"),
)
OLD_CLAUDE_USER_ID = re.compile(r"_session_([\w-]+)$")
THREAD_HEADERS = ("x-claude-code-agent-id", "thread-id")


class _Metadata(msgspec.Struct):
    metadata: Any = None
    client_metadata: Any = None


_METADATA = msgspec.json.Decoder(_Metadata)


def session_of(headers: dict[str, str], body: bytes) -> str | None:
    name = next(filter(None, map(headers.get, SESSION_HEADERS)), None) or _named_in(headers, body)
    return name and storable(name)


def storable(name: str) -> str:
    """A session's name, or a digest of one that is no plain id."""
    if re.fullmatch(r"[\w.:-]{1,128}", name, re.ASCII):
        return name
    return xxhash.xxh3_128_hexdigest(name.encode(errors="replace"))


def thread_hint(headers: dict[str, str]) -> str | None:
    return next(filter(None, map(headers.get, THREAD_HEADERS)), None)


def _named_in(headers: dict[str, str], body: bytes) -> str | None:
    try:
        fields = msgspec.structs.asdict(loads(body, _METADATA))
    except (ValueError, RecursionError):
        fields = {}
    fields["headers"] = headers
    for path in SESSION_FIELDS:
        if (name := dig(fields, *path)) and isinstance(name, str):
            return name
    found = OLD_CLAUDE_USER_ID.search(str(dig(fields, "metadata", "user_id")))
    return found and found[1]
