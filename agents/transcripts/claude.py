"""Claude Code's transcripts: a row for each block of a message, and each names the row before it."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ...topics.jsontext import as_object, dig
from ..calls import milliseconds
from ..desk import Desk
from ..ids import unique
from ..preambles import Preambles
from ..tree import Place
from ..wire import anthropic, injected
from ..wire.model import Block, Json, string
from .scribe import Asked, Page, Scribe

INVENTED_MODEL = "<synthetic>"
INTERRUPTED = "[Request interrupted by user"
SIDE_AGENT = re.compile(r"a(compact|prompt_suggestion|side_question)-")
SIDE_PURPOSES = {"compact": "compaction", "prompt_suggestion": "suggestion", "side_question": "question"}
OPEN_ANSWERS = 8  # the rows of a response can be mixed with those of the next


@dataclass
class Answer:
    """A response. Its rows can disagree on the usage, and the highest counts are the last."""

    name: str
    asked: Asked
    message: Json = field(default_factory=dict)
    usage: Json = field(default_factory=dict)
    duration_ms: int = 0
    aborted: bool = False
    changed: bool = True


@dataclass
class Thread:
    scribe: Scribe
    places: dict[str, Place] = field(default_factory=dict)  # after each row
    asked: int = 0  # the position of the last prompt
    answers: dict[str, Answer] = field(default_factory=dict)
    has_input: bool = False
    note: Block | None = None  # the last row's, if that was one


class ClaudeCode:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self.seen: set[object] = set()
        self._threads: dict[str | None, Thread] = {}
        self._inline: dict[str, str] = {}  # the first releases kept subagents in the main file
        self._shapes: dict[str, Preambles] = {}
        self._requests: dict[str, str] = {}
        self._queue: deque[str] = deque()
        self._queue_at = ""
        self._absorbed: list[str] = []
        self._has_attachments = self._has_own_title = False

    def read(self, page: Page, rows: list[Json]) -> None:
        touched: dict[str | None, Thread] = {}
        copies: dict[str, Any] = {}
        for row in rows:
            uuid, agent = string(row.get("uuid")), page.record.thread or self._inline_agent(row)
            if uuid and (agent, uuid) in self.seen:
                continue
            if (thread := touched.get(agent)) is None:
                thread = touched[agent] = self._thread(page, agent)
                copies |= {} if thread.scribe.has_begun else _copies(page, thread, rows)
            scribe = thread.scribe
            if uuid:
                self.seen.add((agent, uuid))
                scribe.tick(row.get("timestamp"))
                self._enter(thread, row)
            # A subagent that is a fork begins with its parent's call.
            if uuid in copies or (agent and row.get("type") == "assistant" and not thread.has_input):
                for block in self._blocks(thread, row):
                    scribe.inherit(block, copies.get(uuid))
            elif handler := HANDLERS.get(string(row.get("type"))):
                handler(self, thread, row)
            else:
                self._desk.drift(f"transcript row {row.get('type')}")
            if uuid:
                thread.places[uuid] = scribe.conversation.tip
        for thread in touched.values():
            for answer in thread.answers.values():
                self._charge(thread.scribe, answer)
            thread.scribe.finish()

    def _inline_agent(self, row: Json) -> str | None:
        if row.get("isSidechain") is not True or not (uuid := string(row.get("uuid"))):
            return None
        agent = string(row.get("agentId")) or self._inline.get(string(row.get("parentUuid")), uuid)
        return self._inline.setdefault(uuid, agent)

    def _thread(self, page: Page, agent: str | None) -> Thread:
        if agent not in self._threads:
            self._threads[agent] = Thread(scribe := Scribe(self._desk, page, agent))
            if side := SIDE_AGENT.match(agent or ""):
                scribe.purpose = SIDE_PURPOSES[side[1]]
        self._threads[agent].scribe.page = page
        return self._threads[agent]

    def _enter(self, thread: Thread, row: Json) -> None:
        """Follows a rewind. Parallel tools also fork the rows, but never back past a prompt."""
        conversation, setting = thread.scribe.conversation, thread.scribe.setting
        setting.version = string(row.get("version")) or setting.version
        setting.originator = string(row.get("entrypoint")) or setting.originator
        setting.branch = string(row.get("gitBranch", setting.branch)).removesuffix("HEAD") or None
        parent = thread.places.get(string(row.get("parentUuid")))
        if not row.get("parentUuid") and row.get("type") == "user":
            parent = conversation.start
        if parent and parent.last.position < thread.asked and not _is_tool_traffic(row):
            conversation.tip, thread.asked = parent, 0

    def _blocks(self, thread: Thread, row: Json) -> list[Block]:
        message = as_object(row.get("message"))
        if row.get("type") == "attachment":
            queued = as_object(row.get("attachment"))
            if queued.get("type") != "queued_command":
                return []
            row = queued | {"isMeta": queued.get("isMeta") or queued.get("commandMode", "prompt") != "prompt"}
            message = {"role": "user", "content": queued.get("prompt")}
        blocks = anthropic.read_message(message, self._desk.drift)
        if message.get("model") == INVENTED_MODEL:
            return [injected.context(block.text) for block in blocks]
        if row.get("isAbortedMidStream"):
            return [Block("partial", it.text) if it.kind == "assistant" else it for it in blocks]
        if row.get("isCompactSummary"):
            return [Block("summary", block.text) for block in blocks[:1]]
        typed = not row.get("isMeta") and dig(row, "origin", "kind") in (None, "human")
        return [
            injected.context(block.text)
            if block.kind == "prompt" and not _is_typed(thread, block, typed)
            else block
            for block in blocks
        ]

    def _user(self, thread: Thread, row: Json) -> None:
        scribe, blocks = thread.scribe, self._blocks(thread, row)
        if scribe.agent and not thread.has_input and [block.text for block in blocks] == ["Warmup"]:
            scribe.purpose = "warmup"
        thread.has_input, thread.note = True, None
        for block in blocks:
            is_asked = block.kind in ("prompt", "task", "summary")
            scribe.add(block, None, *filter(None, [string(row.get("uuid"))] * is_asked))
            if is_asked:
                thread.asked = scribe.conversation.tip.last.position
            if is_asked or block.kind == "tool_result":
                scribe.working = block.kind != "summary" or scribe.working
            elif block.text.startswith(INTERRUPTED):
                scribe.stop()
            thread.note = block if block.kind == "context" else None
        if blocks:  # an id that is not unique names another response from here on
            for name in [name for name in thread.answers if not unique(name)]:
                self._charge(scribe, thread.answers.pop(name))

    def _assistant(self, thread: Thread, row: Json) -> None:
        scribe, message = thread.scribe, as_object(row.get("message"))
        blocks, thread.note = self._blocks(thread, row), None
        if message.get("model") == INVENTED_MODEL:
            for block in blocks:
                scribe.add(block)
            scribe.stop()
            return
        if not scribe.agent:
            self._absorb(scribe)
        if (answer := thread.answers.get(name := string(message.get("id")))) is None:
            shape = self._requests.pop(string(row.get("requestRef")), "")
            scribe.setting.preambles = self._shapes.get(shape, Preambles())
            answer = thread.answers[name] = Answer(string(row.get("uuid")), scribe.asked)
            if len(thread.answers) > OPEN_ANSWERS:
                self._charge(scribe, thread.answers.pop(next(iter(thread.answers))))
        answer.message |= {key: value for key, value in message.items() if value and key != "content"}
        answer.usage = _highest(answer.usage, as_object(message.get("usage")))
        answer.duration_ms, answer.changed = milliseconds(answer.asked.at, scribe.now), True
        answer.aborted |= bool(row.get("isAbortedMidStream"))
        for block in blocks:
            scribe.add(block, name)
        scribe.working = message.get("stop_reason") == "tool_use" or any(it.call_id for it in blocks)
        scribe.open(unique(name))
        scribe.anchor(unique(name) or string(row.get("uuid")))

    def _charge(self, scribe: Scribe, answer: Answer) -> None:
        if answer.changed:
            whole = answer.message | {"type": "message", "usage": answer.usage}
            response = anthropic.read_response([whole], self._desk.drift)
            response = replace(response, status="interrupted") if answer.aborted else response
            scribe.charge(response, answer.asked, answer.name, duration_ms=answer.duration_ms)
            answer.changed = False

    def _attachment(self, thread: Thread, row: Json) -> None:
        """Only a queued prompt is an item. The client renders the others differently on each model."""
        self._has_attachments = True
        if dig(row, "attachment", "type") == "queued_command":
            self._user(thread, row)

    def _system(self, thread: Thread, row: Json) -> None:
        if row.get("subtype") == "turn_duration":
            thread.scribe.working = False

    def _queued(self, _: Thread, row: Json) -> None:
        operation, at, text = (string(row.get(name)) for name in ("operation", "timestamp", "content"))
        if at < self._queue_at or (at, text) in self.seen:
            return
        self._queue_at = at
        if operation == "enqueue":
            self.seen.add((at, text))
            self._queue.append(text)
        elif operation == "popAll":
            self._queue.clear()
        elif self._queue:
            taken = self._queue.popleft()
            self._absorbed += [taken] * (operation == "remove" and not self._has_attachments)

    def _absorb(self, scribe: Scribe) -> None:
        """Old releases note a prompt that was typed during a tool only in their queue."""
        for text in () if self._has_attachments else self._absorbed:
            for block in anthropic.read_message({"role": "user", "content": text}, self._desk.drift):
                scribe.add(block)
        self._absorbed.clear()

    def _title(self, thread: Thread, row: Json) -> None:
        own = string(row.get("customTitle"))
        self._has_own_title |= bool(own)
        if title := own or (not self._has_own_title and string(row.get("aiTitle"))):
            thread.scribe.observe("title", title)

    def _shape(self, _: Thread, row: Json) -> None:
        given = {"instructions": dig(row, "shape", "system"), "tools": dig(row, "shape", "tools")}
        self._shapes[string(row.get("shapeHash"))] = self._desk.shelf.update(given)

    def _request(self, _: Thread, row: Json) -> None:
        self._requests[string(row.get("id"))] = string(row.get("shapeHash"))

    def _route(self, thread: Thread, row: Json) -> None:
        thread.scribe.setting.subscription = row.get("credential") in ("subscription", "oauth")

    def _nothing(self, _thread: Thread, _row: Json) -> None:
        """It only links the rows around it."""


HANDLERS: dict[str, Callable[[ClaudeCode, Thread, Json], None]] = {
    "user": ClaudeCode._user,
    "assistant": ClaudeCode._assistant,
    "attachment": ClaudeCode._attachment,
    "system": ClaudeCode._system,
    "queue-operation": ClaudeCode._queued,
    "ai-title": ClaudeCode._title,
    "custom-title": ClaudeCode._title,
    "api-request-shape": ClaudeCode._shape,
    "api-request": ClaudeCode._request,
    "api-request-route": ClaudeCode._route,
    "progress": ClaudeCode._nothing,
}


def _copies(page: Page, thread: Thread, rows: list[Json]) -> dict[str, Any]:
    """The rows that a fork copied, each with its origin if that is known. They do not name it."""
    linked = [row for row in rows if string(row.get("uuid"))]
    keys = [unique(dig(row, "message", "id")) or row["uuid"] for row in linked]
    found = page.find([key for key, row in zip(keys, linked, strict=True) if _is_said(row)])
    # A side thread copies its own session. For any other, that can only be itself, as the wire saw it.
    if thread.scribe.purpose == "turn":
        found = {key: it for key, it in found.items() if it.session_id != thread.scribe.desk.session}
    last = max((index for index, key in enumerate(keys) if key in found), default=-1)
    return {row["uuid"]: found.get(key) for key, row in zip(keys[: last + 1], linked, strict=False)}


def _is_said(row: Json) -> bool:
    return "message" in row or dig(row, "attachment", "type") == "queued_command"


def _is_typed(thread: Thread, block: Block, typed: bool) -> bool:
    return typed and not (
        thread.note and injected.is_expansion(block.text, thread.note, adjacent=block.text[:1] == "/")
    )


def _is_tool_traffic(row: Json) -> bool:
    content = dig(row, "message", "content")
    first = content[0] if isinstance(content, list) and content else None
    return row.get("type") == "assistant" or dig(first, "type") == "tool_result"


def _highest(old: Json, new: Json) -> Json:
    merged = dict(old)
    for name, value in new.items():
        held = merged.get(name)
        if isinstance(held, dict) and isinstance(value, dict):
            merged[name] = _highest(held, value)
        elif isinstance(held, int) and isinstance(value, int):
            merged[name] = max(held, value)
        elif value or held is None:
            merged[name] = value
    return merged
