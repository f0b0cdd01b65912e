"""The tree of one thread, and the places in it. `conversation` has the rules that grow it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .ids import content_key
from .wire.model import Block

OUTPUT = {"assistant", "partial", "tool_call"}
LANDMARKS = OUTPUT | {"prompt", "task", "summary"}
TRACED = {"prompt", "assistant", "summary"}  # what no client drops from the middle of a history
MAX_LEFT_OUT = 4  # prompts in a row
MAX_TWINS = 256  # how many equal siblings a lookup tells apart


class Ref(NamedTuple):
    position: int
    item_id: str | None


@dataclass(slots=True, eq=False)
class Node:
    """A landmark. One that was kept or inherited has no item of its own, and refers to another."""

    id: str
    ref: Ref
    above: "Node | None" = None
    kind: str = ""
    wire_id: str | None = None
    call_id: str | None = None
    children: dict[str, list["Node"]] = field(default_factory=dict)  # by key, oldest first
    outputs: list["Node"] = field(default_factory=list)  # the children that the model wrote
    partials: tuple[tuple[str, "Node"], ...] = ()  # those that were cut off, with their text
    notes: dict[str, Ref] = field(default_factory=dict)
    parent_id: str | None = None
    recovered: bool = False
    inherited: bool = False
    result: Ref | None = None  # of a tool call
    # How the last request that ended here went.
    answered: bool = False
    withdrawn: bool = False
    turn_id: str | None = None
    broke_off_at: "Place | None" = None  # after the output that its response had finished

    def grow(self, node_id: str, ref: Ref, block: Block) -> "Node":
        child = Node(node_id, ref, self, block.kind, block.id, block.call_id)
        if block.kind == "partial":
            self.partials += ((block.text.strip(), child),)
        self.children.setdefault(block.key, []).append(child)
        if block.kind in OUTPUT:
            self.outputs.append(child)
        return child

    def upwards(self) -> Iterator["Node"]:
        node = self
        while node:
            yield node
            node = node.above

    def find(self, block: Block, following: Block | None = None) -> "Node | None":
        """The nearest landmark below that is `block`.

        A replay may leave out output before a prompt, and anything just before an answer. Of equal
        landmarks, it is the latest that got `following` as its answer, or else the latest.
        """
        level, depth = [self], 0
        while level:
            if equal := [child for node in level for child in node.children_like(block)[-MAX_TWINS:]]:
                if len(equal) > 1 and following and following.kind in OUTPUT:
                    equal = [child for child in equal if child.children_like(following)] or equal
                return equal[-1]
            depth += 1
            if block.kind in OUTPUT and depth < MAX_LEFT_OUT:
                level = [child for node in level for twins in node.children.values() for child in twins]
            else:
                level = [child for node in level for child in node.outputs]
        return None

    def children_like(self, block: Block) -> list["Node"]:
        equal = self.children.get(block.key, [])
        if block.id:
            equal = [child for child in equal if child.wire_id in (None, block.id)]
        if equal or block.kind != "assistant":
            return equal
        # The client may have stopped reading an interrupted answer before the edge did.
        return [child for text, child in self.partials if text.startswith(block.text.strip())]


class Place(NamedTuple):
    """How far a history has been read."""

    node: Node
    last: Ref  # the parent of whatever comes next
    trace: str = ""  # a hash of all that was said since the last summary
    size: int = 0  # of all since the last summary

    def past(self, block: Block, node: Node | None = None, ref: Ref | None = None) -> "Place":
        """The place after a block, which is the landmark `node`, the note `ref`, or not in the tree."""
        trace, size = ("", 0) if block.kind == "summary" else (self.trace, self.size)
        if block.kind in TRACED and not block.echoed:
            trace = content_key(trace, block.key)
        last = node.ref if node else ref if ref and ref.position > self.last.position else self.last
        return Place(node or self.node, last, trace, size + block.size)
