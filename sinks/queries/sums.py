"""Keeps sums for each session, so that a report need not read a million calls.

They are only a cache. Triggers note in `unsummed` each session whose rows change, and readers take its
facts from its calls until it is summed again. So a report is exact however late that happens.
Each facet is summed apart, so that a laptop pays only for those that its reports use.
"""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from .. import generations
from ..database import Database, SQLite
from . import facts
from .amounts import AMOUNTS
from .days import QUARTER_S
from .filters import Filter, Sql, marks

FACETS = (*facts.PARTS, "misses")
WORTH = 2_000  # calls. A report reads fewer in no time
BATCH = 200  # sessions in a transaction
QUIET = timedelta(minutes=5)  # the sums of a busier session would be out of date at once

_LIVE = "generation = (SELECT id FROM generations WHERE live)"
_EPOCH, _QUARTER = datetime.fromtimestamp(0, UTC), timedelta(seconds=QUARTER_S)


def _marked(facet: str) -> str:
    return f"u.facet IN ('all', '{facet}')"


def _unsummed_calls(facet: str) -> str:
    return f"""SELECT calls.* FROM (
        SELECT DISTINCT user_id AS owner, session_id AS session
        FROM unsummed u WHERE {_LIVE} AND {_marked(facet)}
    ) u CROSS JOIN calls WHERE user_id = owner AND session_id = session"""


def _is_summed(facet: str) -> str:
    return f"""{_LIVE} AND NOT EXISTS (SELECT 1 FROM unsummed u WHERE u.generation = s.generation
        AND u.user_id = s.user_id AND u.session_id = s.session_id AND {_marked(facet)})"""


def spending(db: Database, only: Filter, facet: str = "plain") -> Sql:
    """A query with the columns of `facts.spending`, in which a row can stand for many calls."""
    first = -((_EPOCH - only.since) // _QUARTER) if only.since else 0
    end = (only.until - _EPOCH) // _QUARTER if only.until else None
    calls = "SELECT * FROM calls WHERE TRUE"
    if end is not None and end <= max(first, 0):
        where, values = only.sql()
        return facts.spending(db, f"{calls} AND {where}", facet), values
    _refresh_embedded(db, facet)
    # Sums cover whole quarters of an hour. What is cut at either end comes from the calls.
    whole = only._replace(
        since=_EPOCH + first * _QUARTER if only.since else None,
        until=_EPOCH + end * _QUARTER if end else None,
    )
    reads = [(_unsummed_calls(facet), whole.sql())]
    if only.since != whole.since:
        reads.append((calls, only._replace(until=whole.since).sql()))
    if only.until != whole.until:
        reads.append((calls, only._replace(since=whole.until).sql()))
    chosen = " UNION ALL ".join(f"{source} AND {where}" for source, (where, _) in reads)
    where, values = only._replace(since=None, until=None).sql()
    query = f"""SELECT * FROM ({facts.spending(db, chosen, facet)}) fresh UNION ALL
        SELECT {facts.KEYS}, first_at, last_at, {", ".join(AMOUNTS)} FROM summed_calls s
        WHERE {_is_summed(facet)} AND facet = ? AND quarter >= ? AND quarter < ? AND {where}"""
    fresh = [value for _, (_, each) in reads for value in each]
    return query, [*fresh, facet, first, end or 2**62, *values]


def missing(db: Database, only: Filter) -> Sql:
    """A query with the columns of `facts.missing`, for the filter's users and times."""
    _refresh_embedded(db, "misses")
    whose, ids = only.whose()
    when, times = Filter(None, only.since, only.until).sql()
    query = f"""SELECT * FROM ({facts.missing(f"{_unsummed_calls('misses')} AND {whose}")}) fresh WHERE {when}
        UNION ALL SELECT {facts.MISS} FROM summed_misses s
        WHERE {_is_summed("misses")} AND {whose} AND {when}"""
    return query, [*ids, *times] * 2


def due(db: Database, facet: str = "plain") -> list[tuple[str, list[str]]]:
    """Batches of a user's sessions that are worth summing."""
    if not db.rows(f"SELECT 1 FROM ({_unsummed_calls(facet)}) c LIMIT 1 OFFSET {WORTH}"):
        return []
    query = f"""SELECT DISTINCT user_id, session_id FROM unsummed u WHERE {_LIVE} AND {_marked(facet)}
        AND NOT EXISTS (SELECT 1 FROM sessions_rows s WHERE s.generation = u.generation
            AND s.user_id = u.user_id AND s.id = session_id AND last_at > ? AND last_at <= ?) ORDER BY 1, 2"""
    now = datetime.now(UTC)
    batches: list[tuple[str, list[str]]] = []
    for row in db.rows(query, [now - QUIET, now + QUIET]):
        if not batches or batches[-1][0] != row["user_id"] or len(batches[-1][1]) == BATCH:
            batches.append((row["user_id"], []))
        batches[-1][1].append(row["session_id"])
    return batches


def add_up(db: Database, user: str, sessions: list[str], facets: Collection[str] = FACETS) -> None:
    """Inside a transaction. It does nothing while that user's rows are being written."""
    generation = generations.hold(db)[0].id
    if not db.try_lock(f"folds {user}"):
        return
    which, values = f"user_id = ? AND session_id IN ({marks(sessions)})", [user, *sessions]
    theirs, chosen = f"generation = {generation} AND {which}", f"SELECT * FROM calls WHERE {which}"
    stale = {
        (row["session_id"], facet)
        for row in db.rows(f"DELETE FROM unsummed WHERE {theirs} RETURNING session_id, facet", values)
        for facet in FACETS
        if row["facet"] in ("all", facet) and facet not in facets
    }
    db.many("INSERT INTO unsummed VALUES (?, ?, ?, ?)", [(generation, user, *mark) for mark in sorted(stale)])
    for facet in facets:
        if facet == "misses":
            clear = f"DELETE FROM summed_misses WHERE {theirs}"
            fill = f"INSERT INTO summed_misses SELECT {generation}, m.* FROM ({facts.missing(chosen)}) m"
        else:
            clear = f"DELETE FROM summed_calls WHERE {theirs} AND facet = '{facet}'"
            fill = f"""INSERT INTO summed_calls SELECT {generation}, '{facet}', {facts.KEYS},
                min(first_at), max(last_at), {", ".join(f"sum({name})" for name in AMOUNTS)}
                FROM ({facts.spending(db, chosen, facet)}) f GROUP BY {facts.KEYS}"""
        db.rows(clear, values)
        db.rows(fill, values)


def _refresh_embedded(db: Database, facet: str) -> None:
    """In a team, the workers do it: a reader may have no right to write."""
    for user, sessions in due(db, facet) if isinstance(db, SQLite) else ():
        with db.transaction():
            add_up(db, user, sessions, [facet])
