"""Invents what happens in a session, plays it through a client, and keeps the right answer.

Texts come from a few words on purpose: equal text must not pass for the same event.
"""

import string
from dataclasses import dataclass, field

PROMPTS = ["continue", "fix the test", "why?", "see <system-reminder>this</system-reminder> tag"]
ANSWERS = ["Done.", "Looking.", "It is the cache.\n"]
TASKS = ["Count the files.", "Read the log."]


@dataclass(eq=False)
class Entry:
    """A piece of a history. `note` and `invented` are the client's own, and no part of the answer."""

    kind: str
    text: str
    id: str
    call_id: str | None = None
    parent: "Entry | None" = None  # the prompt, answer or call that it follows
    reply: int = 0  # which response wrote it
    steered: bool = False
    opens: bool = False  # the task of a subagent that inherits


@dataclass(eq=False)
class Thread:
    session: str
    id: str
    parent: "Thread | None" = None
    started_by: Entry | None = None
    forked: bool = False
    history: list = field(default_factory=list)
    said: list = field(default_factory=list)  # the right answer
    last: Entry | None = None
    turn: str = ""
    compacted: int = 0  # no rewind goes back past a compaction

    @property
    def depth(self):
        return self.parent.depth + 1 if self.parent else 0


SPOKEN = ("prompt", "task", "assistant", "tool_call")


class Story:
    def __init__(self, rng, client):
        self.rng, self.client = rng, client
        self.threads, self.billed, self.happened = [], [], set()
        self.replies = 0

    def tell(self, turns):
        sessions = [self.new_thread()]
        for _ in range(turns):
            thread = self.rng.choice(sessions)
            if thread.history:
                if self.happens("compaction", 0.15):
                    self.compact(thread)
                elif self.happens("rewind", 0.2):
                    self.rewind(thread)
                if self.happens("resume", 0.2):
                    self.client.relaunch()
                if self.can_fork(thread) and self.happens("fork", 0.15):
                    thread = self.new_thread(
                        history=list(thread.history),
                        last=thread.last,
                        compacted=thread.compacted,
                        forked=True,
                    )
                    sessions.append(thread)
            if self.happens("model switch", 0.15):
                self.client.switch_model()
            self.turn(thread)
            if self.happens("side request", 0.3):
                self.client.side_request(thread, self.bill())
        return self

    def happens(self, event, chance):
        if happened := event not in self.client.lacks and self.rng.random() < chance:
            self.happened.add(event)
        return happened

    def new_id(self):
        return "".join(self.rng.choices(string.ascii_letters, k=20))

    def bill(self):
        self.billed.append((self.new_id(), self.rng.randint(1, 9000)))
        return self.billed[-1]

    def new_thread(self, parent=None, **facts):
        name = self.new_id()
        self.threads.append(Thread(parent.session if parent else name, name, parent, **facts))
        return self.threads[-1]

    def entry(self, kind, text="", **facts):
        return Entry(kind, text, self.new_id(), **facts)

    def say(self, thread, entry):
        thread.history.append(entry)
        if entry.kind in (*SPOKEN, "reasoning", "tool_result"):
            thread.said.append(entry)
        if entry.kind in SPOKEN:
            entry.parent, thread.last = thread.last, entry
        return entry

    def note(self, thread, text):
        self.say(thread, self.entry("note", text))

    def can_fork(self, thread):
        """A history that ends in an unanswered summary holds nothing that the wire ever showed."""
        return thread.history and thread.history[-1].kind == "assistant"

    def turn(self, thread):
        if self.happens("reminder", 0.3):
            self.note(thread, f"A file changed: {self.rng.randint(1, 3)}")
        if self.happens("withdrawn prompt", 0.1):
            before = thread.last
            self.prompt(thread)
            self.client.interrupted(thread, [], None)
            thread.history.pop()
            thread.last = before
        self.prompt(thread)
        self.work(thread)

    def prompt(self, thread, **facts):
        thread.turn = self.new_id()
        self.say(thread, self.entry("prompt", self.rng.choice(PROMPTS), **facts))

    def work(self, thread):
        """Answers until the model stops calling tools."""
        for steps_left in reversed(range(self.rng.randint(1, 3))):
            while self.happens("retry", 0.15):
                self.client.failed(thread, self.rng.choice(["refused", "cut", "error"]), self.bill)
            if not thread.parent and self.happens("interrupt", 0.08):
                cut = [self.entry("partial", "I was going to say")] * self.rng.randint(0, 1)
                self.client.interrupted(thread, cut, self.bill)
                thread.history += cut * self.client.replays_partial_text
                return self.note(thread, "interrupt")
            calls = self.reply(thread, steps_left)
            self.rng.shuffle(calls)
            for call in calls:
                self.say(thread, self.entry("tool_result", "ok", call_id=call.call_id))
            if calls and not thread.parent and self.happens("steering", 0.2):
                self.say(thread, self.entry("prompt", self.rng.choice(PROMPTS), steered=True))
            elif calls and not thread.parent and self.happens("killed in a tool", 0.1):
                self.client.relaunch()
                thread.history += [self.entry("invented")] * self.client.invents_answers
                self.prompt(thread)
            elif calls and self.client.can_compact(thread) and self.happens("compaction in a turn", 0.12):
                self.compact(thread)
        return None

    def reply(self, thread, wants_tools):
        self.replies += 1
        written = [self.entry("reasoning", "Hmm.")] * self.happens("reasoning", 0.4)
        if not wants_tools or self.rng.random() < 0.5:
            written.append(self.entry("assistant", self.rng.choice(ANSWERS)))
        for _ in range(self.rng.randint(1, 2) if wants_tools else 0):
            spawns = thread.depth < self.client.max_depth and self.happens(
                "subagent", 0.25 / (thread.depth + 1)
            )
            written.append(self.entry("tool_call", self.rng.choice(TASKS) * spawns, call_id=self.new_id()))
        asked = list(thread.history)
        for entry in written:
            entry.reply = self.replies
            self.say(thread, entry)
        calls = [entry for entry in written if entry.kind == "tool_call"]
        steps = [
            lambda: self.client.answered(thread, asked, written, self.bill()),
            lambda: [self.delegate(thread, call, asked) for call in calls],
        ]
        if any(call.text for call in calls) and self.happens("child ends first", 0.3):
            steps.reverse()
        for step in steps:
            step()
        return calls

    def delegate(self, thread, call, asked):
        if not call.text:
            if self.happens("guardian", 0.1):
                guardian = self.new_thread(thread)
                self.say(guardian, self.entry("task", "May this run?"))
                self.reply(guardian, wants_tools=False)
            return
        child = self.new_thread(thread, started_by=call)
        inherits = not thread.parent and self.happens("inheriting subagent", 0.3)
        if inherits:
            child.history = [*asked, call, self.entry("tool_result", "aborted", call_id=call.call_id)]
        self.say(child, self.entry("task", call.text, opens=inherits))
        self.work(child)

    def compact(self, thread):
        summary = self.entry("summary", self.new_id())
        thread.history = self.client.compact(thread, summary, self.bill())
        thread.compacted = len(thread.history)

    def rewind(self, thread):
        rest = enumerate(thread.history[thread.compacted :], thread.compacted)
        typed = [index for index, entry in rest if entry.kind == "prompt" and not entry.steered]
        if typed:
            index = self.rng.choice(typed)
            thread.last, thread.history = thread.history[index].parent, thread.history[:index]
