"""Made-up clients that write transcripts and, while `captured`, also put their traffic on a tape."""

import json
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import dialects
from fake_provider import Reply, ToolCall, new_id
from tape import USER, Tape

from turnlog.proxy_edge.spool import Spool
from turnlog.sources import transcript_records
from turnlog.sources.importer import import_paths
from turnlog.topics.settings import Settings


def imported(*paths, record_bytes=transcript_records.RECORD_BYTES, **variables):
    """The raw messages that an import into a new home gives."""
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.object(transcript_records, "RECORD_BYTES", record_bytes),
    ):
        settings = Settings({"TURNLOG_HOME": home, "TURNLOG_USER": USER, **variables})
        assert import_paths(settings, paths).problems == []
        with Spool(settings) as spool:
            return [each.message for batch in spool.batches() for each in batch]


class Diary:
    """`said` is the truth: each prompt, answer and tool call, in order. `billed` has each call's tokens."""

    def __init__(self, home, tape=None, directory="/shop"):
        self.home, self.tape, self.directory = Path(home), tape or Tape(), directory
        self.captured = True
        self.said, self.billed, self.history, self.turns = [], [], [], []
        self.session = self.timed_id()

    def timed_id(self):
        self.tape.now += 0.01
        digits = f"{round(self.tape.now * 1000):012x}"
        return f"{digits[:8]}-{digits[8:]}-7{str(uuid.uuid4())[15:]}"

    def write(self, **line):
        self.tape.now += 0.01
        stamp = datetime.fromtimestamp(self.tape.now, UTC).isoformat(timespec="milliseconds")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(
                json.dumps(self.framed(stamp.replace("+00:00", "Z"), line), separators=(",", ":")), file=file
            )

    def turn(self, prompt, answer="Done.", tools=0):
        self.prompt(prompt)
        for _ in range(tools):
            self.answer(Reply("Looking.", [call := ToolCall("Bash", {"command": "ls"})]))
            self.result(call.id, "cart.py")
        self.answer(Reply(answer))
        return self

    def exchange(self, reply, headers):
        """Returns what was billed, and the events of the response."""
        bill = dialects.bill(self.family, input_tokens=1000 + len(self.billed))
        events = dialects.streamed(self.family, reply, bill)
        if self.captured:
            request = dialects.request(self.family, self.history, **self.fields)
            self.tape.exchange(dialects.URLS[self.family], request, events, headers)
        self.billed.append(bill["input_tokens"])
        self.said += [("assistant", reply.text)] * bool(reply.text)
        self.said += [("tool_call", call.id) for call in reply.tool_calls]
        return bill, events


class ClaudeDiary(Diary):
    family = "anthropic"
    fields = {"tools": [{"name": "Agent"}], "cache_control": {"type": "ephemeral"}}  # noqa: RUF012
    parent = agent = None

    @property
    def path(self):
        name = f"{self.session}/subagents/agent-{self.agent}" if self.agent else self.session
        return self.home / ".claude" / "projects" / "-shop" / f"{name}.jsonl"

    def framed(self, stamp, line):
        return {"timestamp": stamp, "sessionId": self.session} | line

    def row(self, kind, **fields):
        parent, self.parent = self.parent, str(uuid.uuid4())
        common = {"cwd": self.directory, "version": "2.1.358", "entrypoint": "cli", "gitBranch": "main"}
        common |= {"isSidechain": True, "agentId": self.agent} if self.agent else {}
        self.write(**{"parentUuid": parent, "type": kind, "uuid": self.parent} | common | fields)

    def user(self, message, **fields):
        self.history.append(message)
        self.row("user", message=message, **fields)

    def prompt(self, text):
        self.turns.append((self.parent, len(self.history)))
        self.said.append(("prompt", text))
        self.user(dialects.user(text))

    def result(self, call_id, output):
        self.user(dialects.result(self.family, call_id, output), toolUseResult={"originalFile": "unseen"})

    def answer(self, reply):
        headers = {
            "user-agent": "claude-cli/2.1.358 (external, cli)",
            "x-claude-code-session-id": self.session,
        }
        bill, events = self.exchange(
            reply, headers | ({"x-claude-code-agent-id": self.agent} if self.agent else {})
        )
        self.history += dialects.replayed(self.family, reply)
        start, ending = events[0]["message"], events[-2]
        blocks = self.history[-1]["content"]
        for block in blocks:  # only the last row has the final usage
            last = (
                ending["delta"] | {"usage": start["usage"] | ending["usage"]} if block is blocks[-1] else {}
            )
            self.row("assistant", message=start | last | {"content": [block]})
        return bill

    def rewind(self, turns):
        self.parent, length = self.turns[-turns]
        del self.history[length:], self.turns[-turns:]

    def compact(self):
        self.row("system", subtype="compact_boundary", parentUuid=None, logicalParentUuid=self.parent)
        self.history, self.turns = [], []
        text = f"This session is being continued from a previous conversation. {new_id('')}"
        self.user(dialects.user(text), isCompactSummary=True)

    def fork(self):
        fork = ClaudeDiary(self.home, self.tape, self.directory)
        fork.write(type="queue-operation", operation="dequeue")
        with fork.path.open("a", encoding="utf-8") as file:
            file.write(self.path.read_text("utf-8").replace(self.session, fork.session))
        fork.history, fork.parent, fork.captured = list(self.history), self.parent, self.captured
        return fork

    def delegate(self, task):
        self.answer(Reply(tool_calls=[call := ToolCall("Agent", {"prompt": task})]))
        child = ClaudeDiary(self.home, self.tape, self.directory)
        child.session, child.agent, child.captured = self.session, new_id("a", 16), self.captured
        child.billed = self.billed
        child.turn(task, "Found it.")
        self.result(call.id, f"Found it.\nagentId: {child.agent}")
        return child


class CodexDiary(Diary):
    """An old release has no ids in its history, and no usage records."""

    family = "responses"
    fields = {"instructions": "Be helpful."}  # noqa: RUF012

    def __init__(self, home, tape=None, directory="/shop", old=False, **header):
        super().__init__(home, tape, directory)
        self.old, self.total, self.lines, self.folder = old, {}, 0, "sessions/2027/01/02"
        self.root = header.get("session_id", self.session)
        version = "0.133.0" if old else "0.177.4"
        given = {"cwd": directory, "originator": "codex-tui", "cli_version": version, "source": "cli"}
        given |= {
            "base_instructions": {"text": "Be helpful."},
            "git": {"repository_url": "git@example.com:a/b.git"},
        }
        self.write(type="session_meta", payload={"id": self.session} | given | header)

    @property
    def path(self):
        return self.home / ".codex" / self.folder / f"rollout-2027-01-02T10-00-00-{self.session}.jsonl"

    def framed(self, stamp, line):
        self.lines += 1
        return {"timestamp": stamp} | ({} if self.old else {"ordinal": self.lines - 1}) | line

    def event(self, kind, **fields):
        self.write(type="event_msg", payload={"type": kind} | fields)

    def item(self, item):
        item = {"id": new_id("msg_")} | item
        item = {name: value for name, value in item.items() if name != "id" or not self.old}
        self.history.append(item)
        self.write(type="response_item", payload=item)

    def prompt(self, text):
        self.turns.append(len(self.history))
        self.said.append(("prompt", text))
        self.turn_id = self.timed_id()
        self.event("task_started", turn_id=self.turn_id)
        self.write(
            type="turn_context", payload={"model": dialects.MODELS[self.family], "cwd": self.directory}
        )
        self.item({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]})
        self.event("user_message", message=text)

    def result(self, call_id, output):
        self.item(dialects.result(self.family, call_id, output))

    def answer(self, reply, ends_turn=True):
        turn = json.dumps({"turn_id": self.turn_id})
        headers = {"user-agent": "codex-tui/0.177.4", "session-id": self.root, "x-codex-turn-metadata": turn}
        bill, events = self.exchange(reply, headers)
        for event in events:
            if event["type"] == "response.output_item.done":
                self.item(event["item"])
        read = bill["input_tokens"] + bill["cache_read_tokens"]
        usage = {"input_tokens": read, "cached_input_tokens": 4000, "output_tokens": bill["output_tokens"]}
        if not self.old:
            record = {"response_id": bill["response_id"], "model": bill["model"], "usage": usage}
            self.write(type="token_usage_record", payload=record)
        self.total = {name: self.total.get(name, 0) + number for name, number in usage.items()}
        for _ in range(2):
            self.event("token_count", info={"total_token_usage": self.total, "last_token_usage": usage})
        if ends_turn and not reply.tool_calls:
            self.event("task_complete", turn_id=self.turn_id)
        return bill

    def rewind(self, turns):
        del self.history[self.turns[-turns] :], self.turns[-turns:]
        self.event("thread_rolled_back", num_turns=turns)

    def compact(self):
        kept = [item for item in self.history if item.get("role") == "user"]
        self.history, self.turns = [*kept, {"type": "compaction", "encrypted_content": new_id("gAAA")}], []
        self.write(type="compacted", payload={"message": "", "replacement_history": self.history})

    def fork(self):
        base = {"history_base": {"thread_id": self.session, "end_ordinal_exclusive": self.lines}}
        header = {"forked_from_id": self.session} | ({} if self.old else base)
        fork = CodexDiary(self.home, self.tape, self.directory, self.old, **header)
        for line in self.path.read_text("utf-8").splitlines() if self.old else ():
            fork.write(**{name: value for name, value in json.loads(line).items() if name != "timestamp"})
        fork.history, fork.total, fork.captured = list(self.history), self.total, self.captured
        return fork


DIARIES = {
    "claude": ClaudeDiary,
    "codex": CodexDiary,
    "old codex": lambda *given, **more: CodexDiary(*given, old=True, **more),
}


def spoken(tables, session=None):
    """Like `Diary.said`, of the main thread."""
    [main] = [t["id"] for t in tables.threads if t["kind"] == "main" and session in (None, t["session_id"])]
    items = [item for item in tables.items if item["thread_id"] == main]
    kinds = ("prompt", "assistant", "tool_call")
    return [(item["kind"], item["call_id"] or item["text"]) for item in items if item["kind"] in kinds]
