"""Made-up threads of Claude Code and Codex, with a provider's cache and bill."""

import copy
import json
from abc import ABC, abstractmethod
from typing import Any, Self

from .demo_machine import Json, Machine

Tool = tuple[str, Json]

CACHE_S = 300
PREAMBLE_TOKENS = 17_000
TOOLS = ("Agent", "Bash", "Edit", "Grep", "Read", "Skill")


class Thread(ABC):
    """One history. `tokens` is made up too: the texts are far shorter than real ones."""

    program = client = ""

    def __init__(self, machine: Machine, session: str, model: str, system: str, version: str) -> None:
        self.machine, self.session, self.model = machine, session, model
        self.system, self.version = system, version
        self.tools: tuple[str, ...] = TOOLS
        self.history: list[Json] = []
        self.tokens = PREAMBLE_TOKENS
        self.agent: str | None = None
        self.used = 0.0  # of the provider's limit
        self._cached: tuple[object, int, float] = None, 0, 0

    def subagent(self) -> Self:
        child = copy.copy(self)
        child.history, child.tokens, child.tools = [], PREAMBLE_TOKENS // 2, TOOLS[1:]
        child.agent = self.machine.new_id()
        return child

    def prompt(self, text: str) -> None:
        self.history.append({"role": "user", "content": [{"type": "text", "text": text}]})

    @abstractmethod
    def answer(self, text: str, *tools: Tool) -> list[str]:
        """One call to the model. Returns the ids of its tool calls."""

    @abstractmethod
    def result(self, call: str, text: str, failed: bool = False) -> None: ...

    def _bill(self) -> tuple[int, int, int]:
        """The input tokens that are cached, those that are not, and the output."""
        rng, now, key = self.machine.rng, self.machine.now, (self.model, self.system, self.tools)
        self.tokens += rng.randint(400, 6000)
        held, size, at = self._cached
        cached = size if held == key and now - at < CACHE_S and size < self.tokens else 0
        self._cached, self.used = (key, self.tokens, now), min(1, self.used + 0.002)
        return cached, self.tokens - cached, rng.randint(90, 1800)

    def _id(self, prefix: str) -> str:
        return f"{prefix}_{self.machine.new_id().replace('-', '')}"


class Claude(Thread):
    program, client = "claude", "claude-code"

    def answer(self, text: str, *tools: Tool) -> list[str]:
        calls = [
            {"type": "tool_use", "id": self._id("toolu"), "name": name, "input": given}
            for name, given in tools
        ]
        blocks = [{"type": "text", "text": text}, *calls]
        cached, new, output = self._bill()
        usage = {
            "input_tokens": 3,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": new,
            "output_tokens": output,
        }
        self._send({"id": self._id("msg"), "model": self.model, "usage": usage}, blocks)
        self.history.append({"role": "assistant", "content": blocks})
        return [call["id"] for call in calls]

    def result(self, call: str, text: str, failed: bool = False) -> None:
        part = {"type": "tool_result", "tool_use_id": call, "content": text, "is_error": failed}
        self.history.append({"role": "user", "content": [part]})

    def compact(self, summary: str) -> None:
        self.prompt("CRITICAL: Respond with TEXT ONLY. Summarize the conversation so far.")
        self.answer(summary)
        self.history, self.tokens = [], PREAMBLE_TOKENS
        self.prompt(f"This session is being continued from a previous conversation. {summary}")

    def be_throttled(self) -> None:
        error = {"type": "rate_limit_error", "message": "This request would exceed your rate limit."}
        self._exchange([{"type": "error", "error": error}], 429)

    def _send(self, message: Json, blocks: list[Json]) -> None:
        events: list[Json] = [{"type": "message_start", "message": message}]
        for index, block in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events.append({"type": "content_block_stop", "index": index})
        ending = {"stop_reason": "tool_use" if blocks[1:] else "end_turn"}
        self._exchange([*events, {"type": "message_delta", "delta": ending}, {"type": "message_stop"}])

    def _exchange(self, events: list[Json], status: int = 200) -> None:
        asked = {
            "user-agent": f"claude-cli/{self.version} (external, cli)",
            "x-claude-code-session-id": self.session,
        } | ({"x-claude-code-agent-id": self.agent} if self.agent else {})
        request = {
            "model": self.model,
            "system": self.system,
            "tools": [{"name": name, "description": f"The {name} tool."} for name in self.tools],
            "cache_control": {"type": "ephemeral"},
            "messages": self.history,
        }
        limits: dict[str, Any] = {}
        for window, share, seconds in (("5h", 1, 5 * 3600), ("7d", 0.6, 7 * 86_400)):
            limits[f"anthropic-ratelimit-unified-{window}-utilization"] = round(self.used * share, 2)
            limits[f"anthropic-ratelimit-unified-{window}-reset"] = int(self.machine.now + seconds * 0.7)
        self.machine.exchange("https://api.anthropic.com/v1/messages", asked, request, limits, events, status)


class ImportedClaude(Claude):
    """It was not launched through turnlog, so its transcript is all there is."""

    _last: str | None = None
    _written = 0

    def _send(self, message: Json, blocks: list[Json]) -> None:
        machine, lines = self.machine, []
        for each in [*self.history[self._written :], message | {"role": "assistant", "content": blocks}]:
            machine.now += machine.rng.uniform(1, 8)
            parent, self._last = self._last, machine.new_id()
            lines.append(
                {
                    "type": each["role"],
                    "uuid": self._last,
                    "parentUuid": parent,
                    "sessionId": self.session,
                    "timestamp": machine.moment.isoformat(),
                    "cwd": machine.place.directory,
                    "gitBranch": machine.place.git_branch,
                    "version": self.version,
                    "message": each,
                }
            )
        self._written = len(self.history) + 1
        machine.transcript(self.session, lines)


class Codex(Thread):
    program = client = "codex"

    def prompt(self, text: str) -> None:
        self.history.append(self._message("user", "input_text", text))

    def answer(self, text: str, *tools: Tool) -> list[str]:
        calls = [
            {
                "type": "function_call",
                "call_id": self._id("call"),
                "name": name,
                "arguments": json.dumps(given),
            }
            for name, given in tools
        ]
        written = [self._message("assistant", "output_text", text), *calls]
        cached, new, output = self._bill()
        usage = {
            "input_tokens": cached + new,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": output,
        }
        done = {"id": self._id("resp"), "model": self.model, "usage": usage}
        events: list[Json] = [{"type": "response.output_item.done", "item": item} for item in written]
        events.append({"type": "response.completed", "response": done})
        asked = {"user-agent": f"codex_cli_rs/{self.version}", "session-id": self.session}
        request = {
            "model": self.model,
            "instructions": self.system,
            "tools": [{"type": "function", "name": name} for name in self.tools],
            "input": self.history,
        }
        limits = {
            "x-codex-primary-used-percent": round(self.used * 100),
            "x-codex-primary-window-minutes": 300,
            "x-codex-primary-reset-at": int(self.machine.now + 3 * 3600),
        }
        self.machine.exchange("https://api.openai.com/v1/responses", asked, request, limits, events)
        self.history += written
        return [call["call_id"] for call in calls]

    def result(self, call: str, text: str, failed: bool = False) -> None:
        self.history.append({"type": "function_call_output", "call_id": call, "output": text})

    def _message(self, role: str, kind: str, text: str) -> Json:
        return {
            "type": "message",
            "id": self._id("msg"),
            "role": role,
            "content": [{"type": kind, "text": text}],
        }
