"""Reduces the history that a thread replays to the events that are new in it.

A thread is a tree of *landmarks*: prompts, tasks, answers, tool calls and summaries. All else is a
*note* on the landmark before it, and never decides where a history stands, because clients move,
rewrite and drop notes. These rules explain all that clients do (docs/conversations.md has examples):

1. Output. What the model wrote is taken from its response, and is always new.
2. Place. A history is walked down the tree. A landmark is known by its id, or by its text among
   what followed the last one. Replays may leave things out, even old turns if the latest remain.
   All that comes after the last known landmark is new, and branches there.
3. Again. A history that ends in a prompt with no id is a retry, unless that prompt was answered,
   withdrawn, or part of another turn. Then it was typed again.
4. Results. A tool result is known by its call, wherever it stands.
5. Summaries. A history is read from its last summary. A new summary continues the thread, and the
   turns that it kept are not new.
6. Inheritance. What a new thread's history shares with another thread stays there, and is linked.
7. Recovery. Output that no response held was written before capture began, and is kept unbilled,
   unless it is of a kind that clients invent.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import NamedTuple

from ..topics.rows import Anchor
from .ids import content_key, row_id
from .tree import LANDMARKS, OUTPUT, TRACED, Node, Place, Ref
from .wire import injected
from .wire.model import Block
from .wire.request import Message

MAX_CALLS = 256  # in one response

Find = Callable[[list[str]], Mapping[str, Anchor]]


class Attempt(NamedTuple):
    """What the client says of a request, beside its history."""

    turn_id: str | None = None
    repeats: bool = False  # it is a retry, or comes late
    agent_name: str | None = None
    compacts: bool = False
    spawned: bool = False  # by a client that may hand a child its parent's prompts


class Event(NamedTuple):
    id: str
    parent_id: str | None
    position: int
    block: Block
    recovered: bool
    anchors: tuple[str, ...] = ()  # by which another thread's history can find it


class Conversation:
    """One thread. Its events collect in `events` until the caller takes them."""

    def __init__(self, thread_id: str) -> None:
        self.root = Node(thread_id, Ref(0, None))
        self.start = self.tip = Place(self.root, self.root.ref)
        self.events: list[Event] = []
        self.origin: Anchor | None = None
        self._by_id: dict[str, Node] = {}
        self._written: dict[str | None, Block] = {}  # without their text, for references
        self._said: set[str] = set()
        self._echoes: list[str] = []
        self._siblings: Counter[str] = Counter()
        self._position = 0
        # Places in recent histories, so that a request costs only as much as is new in it.
        self._trail: deque[tuple[int, int, Place]] = deque(maxlen=8)

    def read(self, history: Sequence[Message], start: Place | None, attempt: Attempt, find: Find) -> Place:
        """Takes in a request's history, which continues from `start` if that is given."""
        done, place = (0, start) if start else self._resume(history)
        blocks: list[Block] = []
        ends: dict[int, tuple[int, int]] = {}
        for count, message in enumerate(history[done:], done + 1):
            for block in message.blocks:
                if injected.is_invented(block, blocks[-1:]) and block.key not in self._said:  # rule 7
                    blocks.append(injected.context(block.text))
                elif block.kind == "reference":
                    blocks += filter(None, [self._written.get(block.item_id)])
                elif block.kind != "aside":
                    blocks.append(block)
            ends.setdefault(len(blocks), (count, message.mark))
        at = 0
        if not self.root.children:
            at, place = self._inherit(blocks, place, attempt, find)
            self.tip = place
        summaries = [index for index in range(at, len(blocks)) if blocks[index].kind == "summary"]
        if summaries and self.root.children:
            at, place = summaries[-1] + 1, self._summarize(blocks, summaries[-1])
            place = place._replace(size=sum(block.size for block in blocks[:at]))
        at, place = self._follow(blocks, at, place, attempt, {} if start else ends)
        place = self._extend(blocks[at:], place)
        # A compaction's request may leave out the newest answer, which the summary still follows.
        output = takewhile(lambda node: node.kind in ("assistant", "tool_call"), self.tip.node.upwards())
        if not (attempt.compacts and any(node.above is place.node for node in output)):
            self.tip = place
        return place

    def write(self, blocks: list[Block], attempt: Attempt, status: str) -> None:
        """Rule 1. Takes in the response to the history that was read last."""
        asked = self.tip.node
        place = asked.broke_off_at or self.tip  # a client may keep that output, and still retry without it
        asked.turn_id, asked.withdrawn = attempt.turn_id, status == "interrupted"
        asked.answered |= status in ("completed", "incomplete") and any(b.kind in OUTPUT for b in blocks)
        for block in blocks:
            if block.item_id:
                self._written[block.item_id] = replace(block, text="")
            # A later history can arrive first, from another machine's spool.
            early = next((node for node in place.node.children_like(block) if node.recovered), None)
            if early:
                early.recovered = False
                self.events.append(Event(early.id, early.parent_id, early.ref.position, block, False))
                place = place.past(block, early)
            elif block.kind == "reasoning" and block.key in place.node.notes:
                place = place.past(block, ref=place.node.notes[block.key])
            else:
                place = self._add(place, block)
            if status in ("failed", "broken") and block.kind in ("assistant", "tool_call"):
                asked.broke_off_at = place
        if asked.answered:
            asked.broke_off_at = None
        self.tip = place

    def append(self, block: Block) -> Event:
        """For a source that says each thing once, in order."""
        self.tip = self._add(self.tip, block)
        return self.events.pop()

    def pass_over(self, block: Block | None, origin: Anchor | None) -> None:
        """Rule 6, for such a source. What follows will continue from the origin."""
        self.origin, node = origin if origin and origin.item_id else self.origin, None
        ref = Ref(self._position, self.origin and self.origin.item_id)
        if block and block.kind in LANDMARKS:
            node = self._grow(self.tip.node, block, ref)
        self.tip = (self.tip.past(block, node) if block else self.tip)._replace(last=ref)

    def _resume(self, history: Sequence[Message]) -> tuple[int, Place]:
        while self._trail:
            count, mark, place = self._trail[-1]
            if count <= len(history) and history[count - 1].mark == mark:
                return count, place
            self._trail.pop()  # it is on a branch that was left, and the same bytes could be typed again
        return 0, self.start

    def _follow(
        self, blocks: list[Block], at: int, place: Place, attempt: Attempt, ends: dict[int, tuple[int, int]]
    ) -> tuple[int, Place]:
        """Rule 2. Returns where the new blocks begin, and the place before them."""
        indexes = [index for index in range(at, len(blocks)) if blocks[index].kind in LANDMARKS]
        landmarks = [blocks[index] for index in indexes]
        lost = False  # after an unknown landmark, equal text proves nothing
        for number, (index, block) in enumerate(zip(indexes, landmarks, strict=True), 1):
            following = landmarks[number] if number < len(landmarks) else None
            node = (None if lost else place.node.find(block, following)) or self._by_id.get(block.id or "")
            if node is None and following and not lost:
                run = self._repeated_end(landmarks[number - 1 :])
                node = run[0] if len(run) > 1 and run[0].ref.position > place.node.ref.position else None
            if lost := node is None:
                continue
            if not following and _typed_again(node, block, blocks[index + 1 :], attempt):
                break
            for passed in blocks[at:index]:
                place = self._result(place, passed) if passed.kind == "tool_result" else place.past(passed)
            ahead = node.ref.position >= place.node.ref.position
            at, place = index + 1, place.past(block, node if ahead else None)
            if block.kind in OUTPUT and at in ends:
                self._trail.append((*ends[at], place))
        return at, place

    def _extend(self, blocks: list[Block], place: Place) -> Place:
        """Rule 7. Adds what follows the last known landmark."""
        ends = (
            i + (block.kind in OUTPUT) for i, block in enumerate(blocks) if block.kind in {*OUTPUT, "summary"}
        )
        replayed = max(ends, default=0)
        for index, block in enumerate(blocks):
            recovered = index < replayed or block.kind in ("reasoning", "server_tool")
            if block.kind == "tool_result":
                place = self._result(place, block, recovered)
            elif block.kind not in LANDMARKS and block.key in place.node.notes:
                place = place.past(block, ref=place.node.notes[block.key])
            elif block.kind == "prompt" and not block.echoed and block.key in self._echoes:
                self._echoes.remove(block.key)
                place = place.past(block, self._grow(place.node, block, place.last))
            else:
                place = self._add(place, block, recovered)
        return place

    def _result(self, place: Place, block: Block, recovered: bool = False) -> Place:
        """Rule 4."""
        call = self._call_of(block, place)
        if known := (call.result if call else place.node.notes.get(block.key)):
            return place.past(block, ref=known)
        if call and call.inherited:  # the result that counts is in the thread that made the call
            block = Block("context", block.text, block.key, call_id=block.call_id)
        place = self._add(place, block, recovered)
        if call:
            call.result = place.last
        return place

    def _call_of(self, result: Block, place: Place) -> Node | None:
        """An id that may repeat means the nearest call above."""
        above = (node for node in islice(place.node.upwards(), MAX_CALLS) if node.call_id == result.call_id)
        return self._by_id.get(result.call_id or "") or next(above, None)

    def _summarize(self, blocks: list[Block], index: int) -> Place:
        """Rule 5. Returns the place after the summary at `index`."""
        summary, place = blocks[index], self.tip
        if node := self._by_id.get(summary.key):
            return place.past(summary, node)
        after = [block for block in blocks[index + 1 :] if block.kind in LANDMARKS]
        kept = self._repeated_end(after)
        if kept and kept[-1].ref.position > place.node.ref.position:
            place = Place(kept[-1], kept[-1].ref)
        for block in blocks[:index]:
            if block.kind == "prompt" and block.id and block.key not in self._said:
                place = self._add(place, block, recovered=True)
        place = self._add(place, summary)
        node = place.node
        for block, original in zip(after, kept, strict=False):
            node = self._grow(node, block, place.last)
            node.result = original.result
        return place

    def _repeated_end(self, landmarks: list[Block]) -> list[Node]:
        """The nodes that the start of `landmarks` repeats, if they reach the end of the thread."""
        end, summaries = self.tip.node, 0
        while end.kind == "summary" and end.above:  # one compaction can follow another
            end, summaries = end.above, summaries + 1
        steps = 8 * len(landmarks)  # a history that repeats itself would fit at every start
        for start in islice(self.tip.node.upwards(), len(landmarks) + summaries + 1):
            run: list[Node] = []
            for block in islice(landmarks, steps):
                if not (node := (run[-1] if run else start).find(block)):
                    break
                run.append(node)
            steps -= len(run)
            if run and run[-1].kind not in OUTPUT:  # rule 3
                is_last = len(run) == len(landmarks)
                run = run[:-1] if run[-1].answered or (run[-1].withdrawn and is_last) else run
            if run and run[-1].ref.position >= end.ref.position:
                return run
        return []

    def _inherit(self, blocks: list[Block], place: Place, attempt: Attempt, find: Find) -> tuple[int, Place]:
        """Rule 6. Returns where the thread's own blocks begin, and the place before them."""
        anchors = list(_anchors(blocks, place))
        found = find([key for _, key in anchors]) if anchors else {}
        origins = {index: found[key] for index, key in anchors if key in found}
        before_task = [
            i for i, block in enumerate(blocks[: _task_at(blocks, attempt)]) if block.kind in LANDMARKS
        ]
        own = max([*origins, *before_task], default=-1) + 1
        # A fork can be the first to send its origin's summary. Rule 5 then adds it after what it kept.
        unsent = [
            i for i in range(own) if blocks[i].kind == "summary" and i not in origins and not before_task
        ]
        for index, block in enumerate(blocks[:own]):
            node = None
            if block.kind in LANDMARKS and index not in unsent:
                self.origin = _later(self.origin, origins.get(index))
                self._position += 1
                node = self._grow(place.node, block, Ref(self._position, self.origin and self.origin.item_id))
                node.inherited = True
                self._register(node, block)
            elif block.kind == "tool_result" and (call := self._call_of(block, place)):
                call.result = call.ref
            place = place.past(block, node)
        return min([own, *unsent]), place

    def _add(self, place: Place, block: Block, recovered: bool = False) -> Place:
        self._position += 1
        item_id, node = self._next_id(place.node, block), None
        ref = Ref(self._position, item_id)
        if block.kind in LANDMARKS:
            node = place.node.grow(item_id, ref, block)
            node.recovered, node.parent_id = recovered, place.last.item_id
            place.node.answered |= recovered and block.kind in OUTPUT
            self._register(node, block)
        else:
            place.node.notes[block.key] = ref
        if block.echoed:
            self._echoes.append(block.key)
        elif block.kind in ("prompt", "tool_call"):  # an echo comes before the next of these, or never
            self._echoes.clear()
        after = place.past(block, node, ref)
        anchors = tuple(filter(None, (block.id, after.trace if block.kind in TRACED else None)))
        self.events.append(Event(item_id, place.last.item_id, ref.position, block, recovered, anchors))
        return after

    def _grow(self, above: Node, block: Block, ref: Ref) -> Node:
        """A landmark that stands for an item that is stored elsewhere."""
        above.answered |= block.kind in OUTPUT
        return above.grow(self._next_id(above, block), ref, block)

    def _register(self, node: Node, block: Block) -> None:
        if name := (block.key if block.kind == "summary" else block.id):
            self._by_id[name] = node
        self._said.add(block.key)

    def _next_id(self, above: Node, block: Block) -> str:
        """Equal blocks under one landmark are told apart by their number."""
        first = row_id(above.id, block.key)
        self._siblings[first] += 1
        return row_id(first, self._siblings[first]) if self._siblings[first] > 1 else first


def _typed_again(node: Node, block: Block, after: list[Block], attempt: Attempt) -> bool:
    """Rule 3, for the last landmark of a history."""
    if block.kind in OUTPUT or block.id or attempt.repeats or attempt.compacts:
        return False
    another_turn = attempt.turn_id != node.turn_id if attempt.turn_id and node.turn_id else node.withdrawn
    # An interrupt that leaves the prompt in the history adds a note after it.
    return node.answered or (another_turn and all(b.key in node.notes for b in after))


def _task_at(blocks: list[Block], attempt: Attempt) -> int:
    """Where a subagent's own history begins. Its parent's response may not have ended yet."""
    kinds = [block.kind for block in blocks]
    own = [i for i, block in enumerate(blocks) if (block.kind, block.name) == ("task", attempt.agent_name)]
    if not own and attempt.spawned and "tool_call" not in kinds:
        own = [index for index, kind in enumerate(kinds) if kind == "prompt"][-1:]
    return own[0] if own else 0


def _later(known: Anchor | None, found: Anchor | None) -> Anchor | None:
    """What a compaction kept comes after its summary in a history, and before it in the thread."""
    behind = known and found and known.thread_id == found.thread_id and found.position < known.position
    return known if behind else found or known


def kept_anchor(answer: Block) -> str:
    """Finds the answer that a compaction kept, for a fork that is the first to send the summary."""
    return content_key("kept", answer.key)


def _anchors(blocks: list[Block], place: Place) -> Iterator[tuple[int, str]]:
    """What each landmark may be known by in other threads. A last prompt with no id is always new."""
    landmarks = [(index, block) for index, block in enumerate(blocks) if block.kind in LANDMARKS]
    for number, (index, block) in enumerate(landmarks):
        place = place.past(block)
        if block.id:
            yield index, block.id
            continue
        if block.kind == "assistant" and number and landmarks[number - 1][1].kind == "summary":
            yield index, kept_anchor(block)
        if block.kind in TRACED and (block.kind != "prompt" or number + 1 < len(landmarks)):
            yield index, place.trace
