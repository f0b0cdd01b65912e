"""Ties each subagent to the tool call that started it. Either of the two can be seen first.

A subagent's task equals the call's input. Twins share a task and take the calls in order, until a
call's result names its agent. A guardian, or a skill that runs apart, belongs to the call that its
parent is waiting on.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from . import tools
from .conversation import MAX_CALLS
from .ids import content_key
from .wire.model import Block

NAMED_AGENT = re.compile(r'agentId: (\w+)|"(?:agent_id|task_name)": ?"([^"]+)"')


class Start(NamedTuple):
    thread_id: str
    item_id: str
    agent_type: str | None = None


class Agent(NamedTuple):
    """What a subagent's transcript says of it."""

    id: str
    parent: str | None = None
    type: str | None = None
    name: str | None = None  # by which other agents address it
    call_id: str | None = None  # of the call that started it


class Links:
    """Each method yields the links that it settles: a subagent's thread id, and its start."""

    def __init__(self) -> None:
        self._free_starts: dict[str, deque[Start]] = defaultdict(deque)  # by parent and task
        self._waiting: dict[str, deque[str]] = defaultdict(deque)  # the same; for a guardian, by parent
        self._starts: dict[tuple[str, str | None], Start] = {}  # by thread and call id
        self._running: dict[str, dict[str | None, Start]] = defaultdict(dict)  # by thread, then call id
        self._thread_named: dict[str, str] = {}
        self._start_naming: dict[str, Start] = {}
        self._calls: dict[str, list[tuple[datetime, str | None, Start]]] = defaultdict(list)  # by thread
        self._ended: dict[str | None, datetime] = {}

    def was_asked(self, parent: str, task: Block) -> bool:
        return _key(parent, task) in self._free_starts

    def is_unclaimed(self, parent: str, task: Block) -> bool:
        return bool(self._free_starts.get(_key(parent, task)))

    def subagent(
        self, thread_id: str, names: list[str], task: Block | None, parent: str, is_guardian: bool
    ) -> Iterator[tuple[str, Start]]:
        self._thread_named.update(dict.fromkeys(names, thread_id))
        key = parent if is_guardian else _key(parent, task) if task else ""
        free = self._free_starts.get(key, deque())
        if named := next(filter(None, map(self._start_naming.get, names)), None):
            yield thread_id, named
            if named in free:
                free.remove(named)
        elif (is_guardian or not task) and self._running[parent]:
            yield thread_id, next(iter(self._running[parent].values()))
        elif free:
            yield thread_id, free.popleft()
        else:
            self._waiting[key].append(thread_id)

    def filed(
        self, thread_id: str, names: list[str], task: Block | None, parent: str, agent: Agent, at: datetime
    ) -> Iterator[tuple[str, Start]]:
        """Transcripts are read one after the other, so the parent's may be far ahead."""
        is_guardian, calls = agent.type == "guardian", reversed(self._calls[parent])
        if agent.call_id:
            found = next((start for _, name, start in calls if name == agent.call_id), None)
        elif is_guardian or (task and task.name == "skill"):
            earlier = islice((call for call in calls if call[0] <= at), MAX_CALLS)
            found = next((start for _, name, start in earlier if self._ended.get(name, at) >= at), None)
        else:
            found = None
        if not found:
            yield from self.subagent(thread_id, names, task, parent, is_guardian)
            return
        yield thread_id, found
        free = self._free_starts.get(_key(parent, task), deque()) if task else deque()
        if taken := next((start for start in free if start.item_id == found.item_id), None):
            free.remove(taken)

    def call(self, thread_id: str, item_id: str, call: Block, at: datetime) -> Iterator[tuple[str, Start]]:
        start = self._running[thread_id][call.call_id] = Start(thread_id, item_id)
        self._calls[thread_id].append((at, call.call_id, start))
        if self._waiting.get(thread_id):
            yield self._waiting[thread_id].popleft(), start
        if task := tools.task_of(call):
            start = self._starts[thread_id, call.call_id] = start._replace(
                agent_type=tools.agent_type_of(call)
            )
            key = content_key(thread_id, task)
            self._free_starts[key].append(start)
            if self._waiting.get(key):
                yield self._waiting[key].popleft(), self._free_starts[key].popleft()

    def result(self, thread_id: str, result: Block, at: datetime) -> Iterator[tuple[str, Start]]:
        self._ended[result.call_id] = at
        self._running[thread_id].pop(result.call_id, None)
        start = self._starts.pop((thread_id, result.call_id), None)
        if start and (found := NAMED_AGENT.findall(result.text)):
            name = "".join(found[-1])
            self._start_naming[name] = start
            if name in self._thread_named:
                yield self._thread_named[name], start


def _key(parent: str, task: Block) -> str:
    return content_key(parent, (task.clue or task.text).strip())
