"""Who sent a request, and why. Each fact comes from the first source in its table that has it."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

from ..topics.jsontext import as_object, dig
from ..topics.records import Exchange
from .conversation import Attempt
from .preambles import Preambles
from .tools import time_results
from .wire.model import Block
from .wire.request import Request

Source = tuple[str, str]

# `turn` is Codex's turn metadata, `client` is the body's client_metadata, `body` is its metadata.
THREAD: tuple[Source, ...] = (
    ("header", "x-claude-code-agent-id"),
    ("turn", "thread_id"),
    ("client", "thread_id"),
    ("header", "thread-id"),
    ("header", "thread_id"),
    ("body", "thread_id"),
)
PARENT: tuple[Source, ...] = (
    ("header", "x-claude-code-parent-agent-id"),
    ("turn", "parent_thread_id"),
    ("header", "x-codex-parent-thread-id"),
)
AGENT_TYPE: tuple[Source, ...] = (
    ("header", "x-claude-code-agent-type"),
    *((place, name) for place in ("turn", "body") for name in ("agent_type", "agentType", "agent_role")),
    ("turn", "subagent_kind"),
    ("header", "x-openai-subagent"),
)
SUBAGENT_SIGNS: tuple[Source, ...] = (
    ("header", "x-claude-code-agent-id"),
    ("turn", "subagent_kind"),
    ("header", "x-openai-subagent"),
    *((place, name) for place in ("turn", "body") for name in ("is_subagent", "isSubagent")),
    *PARENT,
)
SUBAGENT_TYPES = {"explorer", "worker"}
SYNONYMS = {"collab_spawn": "thread_spawn"}  # of agent types: the header's name, and the turn metadata's
TURN: tuple[Source, ...] = (("header", "x-claude-code-prompt-id"), ("turn", "turn_id"))
DIRECTORY: tuple[Source, ...] = (("body", "cwd"), ("turn", "cwd"))
DIRECTORY_IN_TEXT = re.compile(
    r"\A<environment_context>(?s:.*?)<cwd>([^<\n]+)</cwd>|\n - Primary working directory: (.+)"
)
WORKSPACES: tuple[Source, ...] = (("turn", "workspaces"), ("body", "workspaces"))

# What clients say of a request's purpose.
LABELS: dict[tuple[str, str, str], str] = {
    ("turn", "request_kind", "prewarm"): "warmup",
    ("turn", "request_kind", "compaction"): "compaction",
    ("turn", "thread_source", "thread_title"): "title",
    ("header", "x-openai-subagent", "compact"): "compaction",
    ("header", "x-openai-subagent", "memory_consolidation"): "other",
    ("header", "x-claude-code-request-class", "compaction"): "compaction",
    ("header", "x-claude-code-request-class", "main"): "turn",
    ("header", "x-claude-code-request-class", "subagent"): "turn",
}
CLIENTS = {"claude-cli": "claude-code", "codex": "codex"}  # by the start of the user agent
ENTRYPOINT = re.compile(r"claude-cli/\S+ \(\w+, ([\w-]+)")
USER_AGENT = re.compile(r"([^/]+?)/(?:(\w+) )?v?(\d[\w.+-]*)")


class Identity:
    def __init__(self, exchange: Exchange, request: Request, preambles: Preambles) -> None:
        self.exchange, self.request, self.preambles = exchange, request, preambles
        headers, client = exchange.request_headers, as_object(request.get("client_metadata"))
        # On a socket the header is the upgrade's, and stale.
        turn = client.get("x-codex-turn-metadata") or (
            not exchange.socket and headers.get("x-codex-turn-metadata")
        )
        self._places = {
            "header": headers,
            "client": client,
            "turn": as_object(turn),
            "body": as_object(request.get("metadata")),
        }
        self.client, self.client_version = client_of(headers.get("user-agent"))
        self.thread, self.parent, agent_type = map(self._text, (THREAD, PARENT, AGENT_TYPE))
        self.agent_type = agent_type and SYNONYMS.get(agent_type, agent_type)
        self.agent_name = self._text([("turn", "agent_name")])
        self.is_subagent = (
            bool(self._first(SUBAGENT_SIGNS))
            or self.agent_type in SUBAGENT_TYPES
            or self.says("header", "x-claude-code-request-class", "subagent")
            or (
                preambles.system.for_subagent
                and not self.says("header", "x-claude-code-request-class", "main")
            )
        )
        if hint := headers.get("x-claude-code-prev-tool-durations"):
            time_results(request.history, hint)

    def _first(self, sources: Iterable[Source], kind: type = object) -> Any:
        for place, name in sources:
            if (value := self._places[place].get(name)) and value != "false" and isinstance(value, kind):
                return value
        return None

    def _text(self, sources: Iterable[Source]) -> str | None:
        return self._first(sources, str)

    def says(self, place: str, name: str, value: str) -> bool:
        return self._places[place].get(name) == value

    @cached_property
    def last_words(self) -> list[Block]:
        """The blocks of the last message, passing over system messages."""
        return next((each.blocks for each in reversed(self.request.history) if each.role != "system"), [])

    @cached_property
    def purpose(self) -> str:
        """`turn`, `compaction`, or the name of a side request."""
        if self.preambles.system.for_hook:  # labelled as a subagent, but no one reads its conversation
            return "hook"
        labelled = (purpose for label, purpose in LABELS.items() if self.says(*label))
        ordered = (block.name for block in reversed(self.last_words) if block.kind == "aside")
        shaped = (purpose for purpose, fits in SHAPES if fits(self))
        return next(labelled, None) or next(ordered, None) or next(shaped, "turn")

    @property
    def attempt(self) -> Attempt:
        is_retry = self.exchange.request_headers.get("x-stainless-retry-count", "0") != "0"
        compacts, spawned = self.purpose == "compaction", self.agent_type == "thread_spawn"
        return Attempt(self._text(TURN), is_retry, self.agent_name, compacts, spawned)

    @property
    def originator(self) -> str | None:
        """The client's word for what started it."""
        found = ENTRYPOINT.match(self.exchange.request_headers.get("user-agent", ""))
        return found[1] if found else self._text([("header", "originator")])

    @property
    def directory(self) -> str | None:
        """The one that this request names in a field, or in a new note."""
        if named := self._text(DIRECTORY):
            return named
        fresh = self.request.history[self.request.reused :]
        notes = (block.text for message in fresh for block in message.blocks if block.kind == "context")
        found = next(filter(None, map(DIRECTORY_IN_TEXT.search, reversed(list(notes)))), None)
        return found[found.lastindex or 0].strip() if found else None

    @property
    def workspace(self) -> tuple[str | None, str | None]:
        """The path and the git remote of the client's first workspace."""
        listed = self._first(WORKSPACES)
        pairs = (
            listed.items()
            if isinstance(listed, dict)
            else enumerate(listed if isinstance(listed, list) else [])
        )
        key, value = next(iter(pairs), (None, None))
        remotes = as_object(dig(value, "associated_remote_urls"))
        paths = (dig(value, "cwd"), dig(value, "path"), dig(value, "root"), value, key)
        path = next((each for each in paths if isinstance(each, str) and re.search(r"[/\\]", each)), None)
        remote = remotes.get("origin") or next(iter(remotes.values()), None)
        return path, remote if isinstance(remote, str) else None

    def uncached_in_claude_code(self) -> bool:
        """Claude Code caches a turn up to its last message, and a side request less far or never."""
        filled = (message for message in reversed(self.request.history) if message.blocks)
        last, before = next(filled, None), next(filled, None)
        if (
            self.client != "claude-code"
            or last is None
            or last.cache_point
            or "cache_control" in self.request.fields
        ):
            return False
        if before and before.cache_point:
            return True
        # With caching turned off, a turn still has tools, or has been told where it works.
        notes = (
            block.text for each in self.request.history for block in each.blocks if block.kind == "context"
        )
        has_tools = self.preambles.tool_names - {"web_search"}
        return not (has_tools or self.preambles.directory or any(map(DIRECTORY_IN_TEXT.search, notes)))

    def is_warmup_prompt(self) -> bool:
        history = self.request.history
        said = [block.text for block in self.last_words if block.kind == "prompt"]
        return (
            self.client == "claude-code" and len(history) == 1 and said == ["Warmup"] and not self.can_spawn
        )

    @property
    def can_spawn(self) -> bool:
        return not self.preambles.tool_names.isdisjoint(("Agent", "Task"))


# What a request's shape says of its purpose, where the client gave no label.
SHAPES: tuple[tuple[str, Callable[[Identity], bool]], ...] = (
    ("warmup", lambda it: it.request.get("generate") is False or it.is_warmup_prompt()),
    ("compaction", lambda it: it.exchange.url.partition("?")[0].endswith("/compact")),
    ("probe", lambda it: it.client == "claude-code" and it.request.get("max_tokens") == 1),
    ("other", lambda it: it.says("header", "x-claude-code-request-class", "auxiliary")),
    ("other", Identity.uncached_in_claude_code),
)


@lru_cache(256)
def client_of(user_agent: str | None) -> tuple[str | None, str | None]:
    """The client's name and version."""
    if not (found := USER_AGENT.match(user_agent or "")):
        return (user_agent or "")[:60] or None, None
    name = "-".join(filter(None, found.groups()[:2])).lower()
    return next((client for start, client in CLIENTS.items() if name.startswith(start)), name), found[3]
