"""Codex's rollouts: the items of its history as the model reads them, among events that frame them."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from ...topics.jsontext import as_object, dig, dumps, objects
from ...topics.rows import Call, Item
from ..desk import Desk
from ..ids import content_key
from ..repositories import repository_name
from ..tree import LANDMARKS, Place
from ..wire import injected, responses
from ..wire.model import Block, Json, Response, count, string
from ..wire.openai_usage import read_usage
from .scribe import WRITTEN, Asked, Page, Scribe

COUNTS = (
    *("input_tokens", "cached_input_tokens", "cache_write_input_tokens"),
    *("output_tokens", "reasoning_output_tokens"),
)
TIMED_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7")  # such ids sort by the time at which they were made
COPYING = timedelta(seconds=1)  # a fork's copy of its origin is written at once
LINES_AFTER_TURN = 16  # of settings and the like, between the end of a turn and the start of a fork
ANNOUNCED = {
    "entered_review_mode": "review.started",
    "EnteredReviewMode": "review.started",
    "exited_review_mode": "review.completed",
    "ExitedReviewMode": "review.completed",
    "thread_goal_updated": "goal.updated",
}


@dataclass
class Output:
    """What the model has written in one response. Its usage follows it."""

    asked: Asked
    place: Place
    items: list[Item] = field(default_factory=list)
    call: Call | None = None


@dataclass
class Thread:
    scribe: Scribe
    id: str
    instructions: str | None = None  # their key. Some models get them again as a message
    model: str | None = None
    tier: str | None = None
    output: Output | None = None
    billed: Output | None = None  # the last, while nothing has followed it
    last: Block | None = None
    searches: int = 0  # in the response that is not billed yet
    turns: list[Place] = field(default_factory=list)  # before each prompt
    ends: dict[str, tuple[Place, int]] = field(default_factory=dict)  # of turns, by file and line
    # `token_count` repeats itself, and is all that old releases have.
    total: Json | None = None
    counted: Json | None = None
    has_record: bool = False  # of the call that the next count reports
    trusts_counts: bool = True
    # While it copies its origin.
    copied_at: datetime | None = None
    own_from: int | None = None
    marks: deque[str] = field(default_factory=lambda: deque(maxlen=8))


class Codex:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self.seen: set[str] = set()
        self._threads: dict[str | None, Thread] = {}
        self._latest: dict[str, str] = {}  # these two are times, by file
        self._known_until: dict[str, str] = {}

    def read(self, page: Page, lines: list[Json]) -> None:
        agent = page.record.thread
        if agent not in self._threads:
            self._threads[agent] = Thread(Scribe(self._desk, page, agent), agent or self._desk.session)
        thread = self._threads[agent]
        thread.scribe.page = page
        for line in lines:
            payload, kind = as_object(line.get("payload")), string(line.get("type"))
            if not (key := self._if_new(page.record.file, line, payload)):
                continue
            thread.scribe.tick(line.get("timestamp"))
            if kind == "event_msg":
                kind = string(payload.get("type"))
            if thread.copied_at and _is_own(thread, line, kind):
                self._end_copy(thread)
            if handler := HANDLERS.get(kind):
                handler(self, thread, payload | {"ordinal": line.get("ordinal"), "line": key})
            else:
                self._desk.drift(f"rollout line {kind}")
        thread.scribe.finish()

    def _if_new(self, file: str, line: Json, payload: Json) -> str | None:
        """The line's key. A file that begins again was rewritten, and its old lines may look different."""
        at, kind = string(line.get("timestamp")), f"{line.get('type')} {payload.get('type')}"
        key = content_key(file, at, kind, dumps(payload.get("call_id") or payload.get("id") or payload))
        if key in self.seen and line.get("type") == "session_meta":
            self._known_until[file] = self._latest[file]
        if key in self.seen or (at and at < self._known_until.get(file, "")):
            return None
        self.seen.add(key)
        self._latest[file] = at or self._latest.get(file, "")
        return key

    def _header(self, thread: Thread, header: Json) -> None:
        scribe, setting = thread.scribe, thread.scribe.setting
        if header.get("id") != thread.id:  # the origin's, at the start of a copy
            thread.copied_at = thread.copied_at or scribe.now
            return
        setting.version = string(header.get("cli_version")) or None
        setting.originator = string(header.get("originator")) or None
        setting.branch = string(dig(header, "git", "branch")) or None
        setting.repository = repository_name(string(dig(header, "git", "repository_url"))) or None
        instructions = dig(header, "base_instructions", "text") or header.get("instructions")
        setting.preambles = self._desk.shelf.update({"instructions": instructions}).over(setting.preambles)
        thread.instructions = Block("system", string(instructions)).key
        thread.own_from = count(header.get("subagent_history_start_ordinal")) or None
        if not scribe.agent and (origin := string(header.get("forked_from_id"))):
            scribe.observe("forked_from", origin)
        if base := as_object(header.get("history_base")):
            thread.total, thread.trusts_counts = None, _lacks_records(setting.version)
            end = count(base.get("end_ordinal_exclusive"))
            keys = [_line(string(base.get("thread_id")), end - back) for back in range(1, LINES_AFTER_TURN)]
            self._continue_from(thread, keys)

    def _continue_from(self, thread: Thread, keys: list[str]) -> None:
        """A file that holds only what is new: a fork's, or the thread's own after a prompt was edited."""
        conversation = thread.scribe.conversation
        if thread.scribe.has_begun:
            place, turns = next(filter(None, map(thread.ends.get, keys)), (conversation.start, 0))
            conversation.tip, thread.turns = place, thread.turns[:turns]
        else:
            found = thread.scribe.page.find(keys)
            thread.scribe.inherit(None, next(filter(None, map(found.get, keys)), None))

    def _end_copy(self, thread: Thread) -> None:
        scribe, thread.copied_at = thread.scribe, None
        found = scribe.page.find(list(thread.marks)) if thread.marks else {}
        origins = (found[key] for key in reversed(thread.marks) if key in found)
        own = scribe.conversation.root.id
        scribe.inherit(None, next((it for it in origins if it.thread_id != own), None))

    def _item(self, thread: Thread, item: Json) -> None:
        item = {name: value for name, value in item.items() if name not in ("ordinal", "line")}
        thread.searches += _is_search(item) and not thread.copied_at
        if not thread.scribe.page.record.usage_only:
            for block in responses.read_message(item, self._desk.drift):
                self._block(thread, block, item)

    def _block(self, thread: Thread, block: Block, item: Json) -> None:
        scribe, before, thread.last = thread.scribe, thread.last, block
        if block.kind == "tools":
            tools = self._desk.shelf.update({"tools": item.get("tools")})
            scribe.setting.preambles = tools.over(scribe.setting.preambles)
            return
        if block.kind in ("aside", "reference") or (
            block.kind == "system" and self._is_preamble(thread, block)
        ):
            return
        if before and injected.is_invented(block, [before]):
            block = injected.context(block.text)
        if block.kind == "prompt":
            thread.turns.append(scribe.conversation.tip)
        if thread.copied_at:
            scribe.inherit(block, None)
            if block.kind in LANDMARKS:
                thread.marks.append(block.id or scribe.conversation.tip.trace)
            return
        thread.billed = None
        if block.kind in WRITTEN:
            thread.output = thread.output or Output(scribe.asked, scribe.conversation.tip)
        row = scribe.add(block)
        if block.kind in WRITTEN and thread.output and row:
            thread.output.items.append(row)

    def _is_preamble(self, thread: Thread, block: Block) -> bool:
        return block.key == thread.instructions and thread.scribe.setting.preambles.tools.id is not None

    def _settings(self, thread: Thread, payload: Json) -> None:
        settings = as_object(payload.get("thread_settings")) or payload
        thread.model = string(settings.get("model")) or thread.model
        thread.tier = string(settings.get("service_tier", thread.tier)) or None

    def _usage_record(self, thread: Thread, record: Json) -> None:
        thread.has_record = True
        self._charge(thread, as_object(record.get("usage")), record)

    def _token_count(self, thread: Thread, event: Json) -> None:
        if dig(event, "rate_limits", "plan_type"):
            thread.scribe.setting.subscription = True
        total, last = (as_object(dig(event, "info", f"{name}_token_usage")) for name in ("total", "last"))
        if not total or _counts(total) == _counts(thread.total or {}):
            return
        # A first count may only repeat what a fork's origin had.
        is_new = thread.total or _counts(total) == _counts(last) or (thread.trusts_counts and thread.output)
        usage = last
        if thread.total and last == thread.counted:  # a response that failed can raise the total alone
            usage = {name: count(total.get(name)) - count(thread.total.get(name)) for name in COUNTS}
        if is_new and not thread.has_record and any(_counts(usage)):
            self._charge(thread, usage, event)
        thread.total, thread.counted, thread.has_record = total, last, False

    def _charge(self, thread: Thread, usage: Json, payload: Json) -> None:
        scribe, response = thread.scribe, Response("completed")
        if thread.copied_at:
            return
        read, cached, stored, written, reasoning = _counts(usage)
        reported = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": stored},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": reasoning},
        }
        named = {"id": payload.get("response_id"), "model": payload.get("model") or thread.model}
        read_usage(response, named | {"usage": reported, "service_tier": thread.tier})
        output, thread.output = thread.output or Output(scribe.asked, scribe.conversation.tip), None
        response.tokens.web_searches, thread.searches = thread.searches, 0
        output.call, thread.billed = scribe.charge(response, output.asked, payload["line"]), output
        scribe.attribute(output.items, output.call)

    def _compacted(self, thread: Thread, event: Json) -> None:
        """What the model wrote for it looked like an answer until now."""
        scribe, text = thread.scribe, string(event.get("message")).strip()
        if (output := thread.billed or thread.output) and not thread.copied_at:
            said = [item.text.strip() for item in output.items if item.kind == "assistant"]
            if (said and text.endswith(said[-1])) or not output.items:
                scribe.withdraw(output.items)
                scribe.conversation.tip, thread.output = output.place, None
                if output.call and output.call.purpose == "turn":
                    self._desk.bill.from_transcript(output.call.model_copy(update={"purpose": "compaction"}))
        kept = objects(event.get("replacement_history"))
        blocks = [block for item in kept for block in responses.read_message(item, self._desk.drift)]
        summaries = [block for block in blocks if block.kind == "summary"]
        if summaries or text:
            self._block(thread, summaries[-1] if summaries else Block("summary", text), event)

    def _turn_started(self, thread: Thread, event: Json) -> None:
        thread.scribe.working, thread.output, thread.billed = True, None, None
        thread.searches = 0
        thread.scribe.turn = string(event.get("turn_id")) or None

    def _turn_ended(self, thread: Thread, event: Json) -> None:
        scribe = thread.scribe
        thread.output = thread.billed = None
        scribe.stop()
        if isinstance(ordinal := event.get("ordinal"), int):
            for name in {thread.id, scribe.page.record.file.removesuffix(".jsonl")[-36:]}:
                thread.ends[_line(name, ordinal)] = scribe.conversation.tip, len(thread.turns)
                scribe.anchor(_line(name, ordinal))

    def _rolled_back(self, thread: Thread, event: Json) -> None:
        if (turns := count(event.get("num_turns"))) and thread.turns:
            thread.scribe.conversation.tip = thread.turns[-turns:][0]
            del thread.turns[-turns:]
        if not thread.copied_at:
            thread.scribe.announce("turn.rolled_back", {"turns": turns})

    def _announced(self, thread: Thread, event: Json) -> None:
        news = as_object(event.get("item")) or event
        if (kind := ANNOUNCED.get(string(news.get("type")))) and not thread.copied_at:
            names = ("goal", "target", "review_output")
            thread.scribe.announce(kind, {name: news[name] for name in names if news.get(name)})

    def _named(self, thread: Thread, event: Json) -> None:
        if (name := string(event.get("thread_name"))) and not thread.scribe.agent and not thread.copied_at:
            thread.scribe.observe("title", name)


HANDLERS: dict[str, Callable[[Codex, Thread, Json], None]] = {
    "session_meta": Codex._header,
    "response_item": Codex._item,
    "turn_context": Codex._settings,
    "thread_settings_applied": Codex._settings,
    "token_usage_record": Codex._usage_record,
    "token_count": Codex._token_count,
    "compacted": Codex._compacted,
    "thread_rolled_back": Codex._rolled_back,
    "thread_name_updated": Codex._named,
    **dict.fromkeys(("task_started", "turn_started"), Codex._turn_started),
    **dict.fromkeys(("task_complete", "turn_complete", "turn_aborted"), Codex._turn_ended),
    **dict.fromkeys(("item_completed", *filter(str.islower, ANNOUNCED)), Codex._announced),
}


def _is_own(thread: Thread, line: Json, kind: str) -> bool:
    """Whether a fork's copy of its origin has ended. Only recent releases say where."""
    if thread.own_from and isinstance(line.get("ordinal"), int):
        return line["ordinal"] >= thread.own_from
    turn = string(dig(line, "payload", "turn_id"))
    if kind in ("task_started", "turn_started") and TIMED_ID.match(turn) and TIMED_ID.match(thread.id):
        return turn[:13] >= thread.id[:13]
    scribe = thread.scribe
    return scribe.now - scribe.before > COPYING


def _line(file_id: str, ordinal: int) -> str:
    return f"line {file_id} {ordinal}"


def _counts(usage: Json) -> list[int]:
    return [count(usage.get(name)) for name in COUNTS]


def _lacks_records(version: str | None) -> bool:
    return [int(part) for part in re.findall(r"\d{1,9}", version or "")[:2]] < [0, 177]


def _is_search(item: Json) -> bool:
    return item.get("type") == "web_search_call" and dig(item, "action", "type") in ("search", None)
