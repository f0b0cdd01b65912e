"""System prompts and tool sets: what comes before the conversation, stored once per version."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

import xxhash

from ..topics.jsontext import dig, dumps, loads, objects
from ..topics.rows import Preamble
from .ids import row_id
from .wire.model import Json, parts, string
from .wire.request import Message, Request

# Claude Code's billing block changes with each thread, and in some builds with each request.
NONCE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
DIRECTORY_LINE = re.compile(
    r"^(?: - Primary working directory|Working directory|CWD): *(\S.*?)\s*$", re.MULTILINE
)
SUBAGENT_OPENING = re.compile(
    r"You are (an agent for Claude Code|a (file search|command execution) specialist"
    r"|a software architect and planning specialist)"
)
HOOK_OPENING = "You are verifying a stop condition in Claude Code"
RECENT = 64


class Version(NamedTuple):
    id: str | None = None
    size: int = 0
    directory: str | None = None
    for_subagent: bool = False
    for_hook: bool = False
    names: frozenset[str] = frozenset()


class Preambles(NamedTuple):
    system: Version = Version()
    tools: Version = Version()

    def over(self, older: "Preambles") -> "Preambles":
        return Preambles(*(new if new.id else old for new, old in zip(self, older, strict=True)))

    @property
    def directory(self) -> str | None:
        return self.system.directory

    @property
    def tool_names(self) -> frozenset[str]:
        return self.tools.names


class Shelf:
    """One session's versions. It emits a row for each new one."""

    def __init__(self, user: str, emit: Callable[[Preamble], None]) -> None:
        self._user, self._emit = user, emit
        self._recent: dict[int, Version] = {}
        self._stored: set[str] = set()

    def take(self, request: Request, earlier: Preambles) -> tuple[Preambles, list[Message]]:
        """The request's preambles, or else those that it continues, and its history without them."""
        system, tools, history = *earlier, request.history
        if given := request.fields.get(request.family.SYSTEM):
            system = self._version("system", bytes(given)) or system
        if given := request.fields.get("tools"):
            tools = self._version("tools", bytes(given)) or tools
        start = 0
        for message in history[:2]:
            kinds = [block.kind for block in message.blocks]
            if kinds == ["tools"]:
                tools = self._version("tools", message.blocks[0].text.encode()) or tools
            elif kinds == ["system"] and system.id is None:
                system = self._version("system", dumps(message.blocks[0].text).encode()) or system
            else:
                break
            start += 1
        return Preambles(system, tools), history[start:] if start else history

    def update(self, session: Json) -> Preambles:
        """What a socket's `session.update` sets."""
        system = self._version("system", dumps(session.get("instructions")).encode())
        tools = self._version("tools", dumps(session.get("tools")).encode())
        return Preambles(system or Version(), tools or Version())

    def _version(self, kind: Literal["system", "tools"], raw: bytes) -> Version | None:
        digest = xxhash.xxh3_128_intdigest(raw, kind == "tools")
        if digest not in self._recent:
            if len(self._recent) == RECENT:
                self._recent.clear()
            self._recent[digest] = self._read(kind, loads(raw))
        return version if (version := self._recent[digest]).id else None

    def _read(self, kind: Literal["system", "tools"], value: object) -> Version:
        if kind == "system":
            text = "\n\n".join(
                filter(None, (NONCE.sub("", string(part.get("text"))) for part in parts(value)))
            )
            found = DIRECTORY_LINE.search(text)
            roles = bool(SUBAGENT_OPENING.search(text, 0, 300)), HOOK_OPENING in text[:300]
            version = Version(None, len(text), found and found[1], *roles)
        else:
            tools = [{k: v for k, v in tool.items() if k != "cache_control"} for tool in objects(value)]
            text = dumps(tools) if tools else ""
            names = (
                string(tool.get("name") or dig(tool, "function", "name") or tool.get("type"))
                for tool in tools
            )
            version = Version(None, len(text), names=frozenset(names))
        if not text:
            return version
        version_id = row_id(self._user, kind, text)
        if version_id not in self._stored:
            self._stored.add(version_id)
            self._emit(Preamble(user_id=self._user, id=version_id, kind=kind, text=text))
        return version._replace(id=version_id)
