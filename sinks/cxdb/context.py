"""Makes one context's visible history equal to a list of turns, each exactly once.

CXDB ignores idempotency keys, so three rules do their work:
1. Before any write, the cursor is set to what the server shows. That settles a lost reply or a crash.
2. An item's id holds its depth and a digest of it, so comparing ids compares histories.
3. Each append names its parent. A repeat then becomes a sibling, and only one of the two is visible.
"""

import json
from collections.abc import Callable, Iterable

import xxhash

from . import items
from .client import Client, Refused, Seen
from .cursors import Cursor, Written
from .history import Turn
from .items import Draft

PAGE = 16  # the server answers nobody else while it builds one
SAVE_EVERY = 50  # appends; it also bounds what a writer does after losing its lock
STAND_IN = " refused"

Report = Callable[[str, str], None]  # takes a record's id and the cause of a refusal


class Context:
    def __init__(self, client: Client, cursor: Cursor, context_id: int, thread_id: str) -> None:
        self._client, self._cursor, self.id, self._thread = client, cursor, context_id, thread_id

    def reconcile(self) -> bool:
        """Rule 1. False if the server shows nothing of ours under this id, as after losing its data.

        An empty context is given up too: once it has been listed, CXDB would not index its labels.
        """
        unknown: list[Seen] = []
        page = self._client.tail(self.id, 1)
        if not page:
            return False
        length = page[-1].depth + 1
        while page and not self._cursor.has(*page[-1]):
            unknown.append(seen := page.pop())
            if seen.depth == 0:
                if not seen.item_id.endswith(self._thread):
                    return False
            elif not (page := page or self._client.tail(self.id, PAGE, before=seen.turn_id)):
                return False
        if unknown or length != self._cursor.length():
            self._cursor.save((Written(*seen) for seen in unknown), length)
        return True

    def start(self, draft: Draft, bare: Draft) -> None:
        """The first turn can never be replaced: no parent can be named for another."""
        item_id = f"{draft.record_id}#0-{self._thread}"
        try:
            turn_id = self._client.append(self.id, 0, draft.data | {"id": item_id})
        except Refused:
            turn_id = self._client.append(self.id, 0, bare.data | {"id": item_id})
        self._cursor.save([Written(0, turn_id, item_id)], 1)

    def write(
        self,
        have: list[Written],
        wanted: Iterable[Turn],
        whole: bool,
        report: Report,
        halt: Callable[[], bool] = bool,
    ) -> None:
        """`wanted` follows the first turn of `have`, and is all that should if it is `whole`."""
        (last, *old), wanted = have, list(wanted)
        if whole and len(old) > len(wanted):  # only an append moves the head, so one turn is sent again
            wanted = wanted or [Turn(items.withdrawal())]
            old = old if len(old) == len(wanted) else old[: len(wanted) - 1]
        unsaved: list[Written] = []
        moved = False
        try:
            for index, turn in enumerate(wanted):
                if halt():
                    break
                there = old[index] if index < len(old) and not moved else None
                last = self._put(last, turn, there, report)
                moved = not there or there.turn_id != last.turn_id
                unsaved += [last] * (last != there)
                if len(unsaved) >= SAVE_EVERY:
                    self._cursor.save(unsaved, last.depth + 1 if moved else None)
                    unsaved = []
        finally:
            if unsaved:
                self._cursor.save(unsaved, last.depth + 1 if moved else None)

    def _put(self, parent: Written, turn: Turn, there: Written | None, report: Report) -> Written:
        depth, (record_id, data) = parent.depth + 1, turn.draft
        digest = xxhash.xxh3_64_hexdigest(json.dumps(data, sort_keys=True).encode())
        item_id, refusal = f"{record_id}#{depth}-{digest}", None
        if there and there.item_id == item_id:
            return Written(depth, there.turn_id, item_id, record_id, None, turn.checkpoint)
        try:
            turn_id = self._client.append(self.id, parent.turn_id, data | {"id": item_id})
        except Refused as error:
            item_id, refusal = item_id + STAND_IN, str(error)
            if there and there.item_id == item_id:
                turn_id = there.turn_id
            else:  # if this is refused too, the fault is not the item's, and it counts as an outage
                notice = items.stand_in(turn.draft).data | {"id": item_id}
                turn_id = self._client.append(self.id, parent.turn_id, notice)
            if not (there and there.refusal and there.item_id == item_id):
                report(record_id, refusal)
        return Written(depth, turn_id, item_id, record_id, refusal, turn.checkpoint)
