"""The index by which a fork finds its origin, in any of its user's sessions."""

import xxhash

from ..topics.rows import Anchor
from .database import Database

LOOKUP = 500
COLUMNS = "generation digest position user_id item_id thread_id session_id".split()


class Anchors:
    """Gathers writes until they are flushed, or needed by a lookup."""

    def __init__(self, db: Database, generation: int, user: str) -> None:
        self._db, self._generation, self._user = db, generation, user
        self._pending: list[tuple[object, ...]] = []

    def add(self, position: int, anchors: list[Anchor]) -> None:
        self._pending += [
            (
                self._generation,
                _digest(self._user, each.key),
                position,
                self._user,
                each.item_id,
                each.thread_id,
                each.session_id,
            )
            for each in anchors
        ]

    def flush(self) -> None:
        self._db.insert("anchors", COLUMNS, self._pending, "DO NOTHING")
        self._pending = []

    def find(self, before: int, keys: list[str]) -> dict[str, Anchor]:
        """The latest of each key before a position, so that a refold finds what the first fold did."""
        self.flush()
        found = {}
        for start in range(0, len(keys), LOOKUP):
            wanted = {_digest(self._user, key): key for key in keys[start : start + LOOKUP]}
            query = f"""SELECT * FROM anchors WHERE generation = ? AND position < ?
                AND digest IN ({", ".join("?" * len(wanted))}) ORDER BY position"""
            for row in self._db.rows(query, [self._generation, before, *wanted]):
                key = wanted[row["digest"]]
                found[key] = Anchor(key, row["item_id"], row["thread_id"], row["session_id"], row["position"])
        return found


def _digest(user: str, key: str) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(f"{user}\0{key}".encode()), signed=True)
