"""Generations of the derived rows. Readers see the live one, and at most one other stands beside it.

Each has a cursor for each user: the position up to which the user's records are folded into it.
New records go to every generation whose cursor has reached them, and workers move the others up
from the archive. So a replay is only a new generation, and one that has caught up stays complete.
"""

from typing import TYPE_CHECKING, NamedTuple

from ..topics.errors import UserError
from .cxdb import pending
from .database import Database, new_generation_id

if TYPE_CHECKING:
    from ..topics.rows import Generations

ROW_TABLES = "launches titles sessions threads items events preambles drift calls faults".split()
SUM_TABLES = ("unsummed", "summed_calls", "summed_misses")
LOCK = "generations"


class Generation(NamedTuple):
    id: int
    live: bool
    paused: bool
    parser_version: int  # a worker with an older parser leaves a replay alone


class Lag(NamedTuple):
    generation: Generation
    user: str
    records: int


def listed(db: Database) -> list[Generation]:
    """The live one first."""
    return [Generation(**row) for row in db.rows("SELECT * FROM generations ORDER BY live DESC")]


def hold(db: Database) -> list[Generation]:
    """Like `listed`, and they stay as they are until the transaction ends."""
    db.lock(LOCK, shared=True)
    return listed(db)


def standing(db: Database) -> "Generations":
    """Inside a transaction. No switch comes between the reading and its serial."""
    from ..topics.rows import Generations  # every report imports this module, and pydantic is slow to load

    kept = [generation.id for generation in hold(db)]
    return Generations(serial=db.serial(), live=kept[0], kept=sorted(kept), newest=_newest(db))


def _newest(db: Database) -> int:
    query = "SELECT max(id) AS id FROM generations UNION SELECT last_discarded FROM identity"
    return max(row["id"] for row in db.rows(query))


def holding(db: Database, user: str) -> list[int]:
    """Those with rows of this user, also one whose discard was interrupted."""
    return [row["generation"] for row in db.rows("SELECT generation FROM cursors WHERE user_id = ?", [user])]


def cursor(db: Database, generation: int, user: str) -> int:
    rows = db.rows("SELECT position FROM cursors WHERE generation = ? AND user_id = ?", [generation, user])
    return rows[0]["position"] if rows else 0


def move_cursor(db: Database, generation: int, user: str, position: int) -> None:
    query = """INSERT INTO cursors VALUES (?, ?, ?)
        ON CONFLICT (generation, user_id) DO UPDATE SET position = excluded.position"""
    db.rows(query, [generation, user, position])


def lags(db: Database) -> list[Lag]:
    query = """SELECT g.*, u.user_id, u.last_position - coalesce(c.position, 0) AS records
        FROM generations g CROSS JOIN archive_users u
        LEFT JOIN cursors c ON c.generation = g.id AND c.user_id = u.user_id
        WHERE u.last_position > coalesce(c.position, 0) ORDER BY g.live DESC, records DESC"""
    return [
        Lag(Generation(*map(row.__getitem__, Generation._fields)), row["user_id"], row["records"])
        for row in db.rows(query)
    ]


def progress(db: Database, generation: int) -> tuple[int, int]:
    """How many records are folded into it, and how many there are."""
    behind = sum(lag.records for lag in lags(db) if lag.generation.id == generation)
    total = int(db.rows("SELECT coalesce(sum(last_position), 0) AS n FROM archive_users")[0]["n"])
    return total - behind, total


def start_replay(db: Database, parser_version: int) -> Generation:
    """A new generation, or the one that an earlier replay left."""
    with db.transaction():
        db.lock(LOCK)
        live, *others = listed(db)
        if not others:
            number = max(new_generation_id(), _newest(db) + 1)
            db.rows("INSERT INTO generations VALUES (?, FALSE, FALSE, ?)", [number, parser_version])
        elif others[0].id < live.id:
            raise UserError(
                "the rows from before the last promotion are still kept: `turnlog replay discard` first"
            )
        elif others[0].parser_version != parser_version:
            raise UserError("another release began the present replay: `turnlog replay discard` first")
        db.rows("UPDATE generations SET paused = FALSE WHERE NOT live")
        return listed(db)[1]


def pause_replay(db: Database) -> None:
    db.rows("UPDATE generations SET paused = TRUE WHERE NOT live")


def pair(db: Database) -> tuple[Generation, Generation]:
    live, *others = listed(db)
    if not others:
        raise UserError("there is only the live generation; `turnlog replay` makes another")
    return live, others[0]


def switch(db: Database, forward: bool) -> Generation:
    """Makes the other generation live: the replay's, or else the one that it replaced."""
    with db.transaction():
        db.lock(LOCK)
        live, other = pair(db)
        if (other.id > live.id) != forward:
            raise UserError("the replay is already promoted" if forward else "no promotion is left to undo")
        if behind := sum(lag.records for lag in lags(db) if lag.generation == other):
            raise UserError(
                f"that generation is unfinished, {behind:,} records behind; `turnlog replay` resumes it"
            )
        older = "SELECT 1 FROM folds WHERE generation = ? AND parser_version < ? LIMIT 1"
        if forward and db.rows(older, [other.id, other.parser_version]):
            raise UserError("an older worker changed this replay: upgrade all, discard it, and replay again")
        db.rows("UPDATE generations SET live = FALSE WHERE live")
        db.rows("UPDATE generations SET live = TRUE, paused = FALSE WHERE id = ?", [other.id])
        pending.mark_all(db)
    return other


def discard(db: Database) -> None:
    """Drops the generation that is not live."""
    with db.transaction():
        db.lock(LOCK)
        db.rows("UPDATE identity SET last_discarded = ?", [_newest(db)])
        dropped = db.rows("DELETE FROM generations WHERE NOT live RETURNING id")
    # Apart from that, so that capture does not wait for it. It also ends a discard that was interrupted.
    with db.transaction():
        for table in (
            "cursors",
            "folds",
            "anchors",
            "preamble_uses",
            *SUM_TABLES,
            *(f"{name}_rows" for name in ROW_TABLES),
        ):
            db.rows(f"DELETE FROM {table} WHERE generation NOT IN (SELECT id FROM generations)")
    db.scrub()
    if not dropped:
        raise UserError("there is only the live generation, which cannot be discarded")
