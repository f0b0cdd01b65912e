"""Keeps sums for each session, so that a report need not read a million calls.

They are only a cache. Triggers note in `unsummed` each session whose rows change, and readers take its
facts from its calls until it is summed again. So a report is exact however late that happens.
"""

from datetime import UTC, datetime, timedelta

from .. import generations
from ..database import Database, SQLite
from . import facts
from .amounts import AMOUNTS
from .days import QUARTER_S
from .filters import Filter, Sql, marks

WORTH = 2_000  # calls. A report reads fewer in no time
BATCH = 200  # sessions in a transaction
QUIET = timedelta(minutes=5)  # the sums of a busier session would be out of date at once

_LIVE = "generation = (SELECT id FROM generations WHERE live)"
_UNSUMMED_CALLS = f"""SELECT calls.* FROM (
        SELECT DISTINCT user_id AS owner, session_id AS session FROM unsummed WHERE {_LIVE}
    ) u CROSS JOIN calls WHERE user_id = owner AND session_id = session"""
_IS_SUMMED = f"""{_LIVE} AND NOT EXISTS (SELECT 1 FROM unsummed u
    WHERE u.generation = s.generation AND u.user_id = s.user_id AND u.session_id = s.session_id)"""
_EPOCH, _QUARTER = datetime.fromtimestamp(0, UTC), timedelta(seconds=QUARTER_S)


def spending(db: Database, only: Filter, part: str | None) -> Sql:
    """A query with the columns of `facts.spending`, in which a row can stand for many calls."""
    _refresh_embedded(db)
    first = -((_EPOCH - only.since) // _QUARTER) if only.since else 0
    end = (only.until - _EPOCH) // _QUARTER if only.until else None
    calls = "SELECT * FROM calls WHERE TRUE"
    if end is not None and end <= first:
        where, values = only.sql()
        return facts.spending(db, f"{calls} AND {where}", part), values
    # Sums cover whole quarters of an hour. What is cut at either end comes from the calls.
    whole = only._replace(
        since=only.since and _EPOCH + first * _QUARTER, until=end and _EPOCH + end * _QUARTER
    )
    reads = [(_UNSUMMED_CALLS, whole.sql())]
    if only.since != whole.since:
        reads.append((calls, only._replace(until=whole.since).sql()))
    if only.until != whole.until:
        reads.append((calls, only._replace(since=whole.until).sql()))
    chosen = " UNION ALL ".join(f"{source} AND {where}" for source, (where, _) in reads)
    where, values = only._replace(since=None, until=None).sql()
    query = f"""SELECT * FROM ({facts.spending(db, chosen, part)}) fresh UNION ALL
        SELECT {facts.KEYS}, first_at, last_at, {", ".join(AMOUNTS)} FROM summed_calls s
        WHERE {_IS_SUMMED} AND facet = ? AND quarter >= ? AND quarter < ? AND {where}"""
    fresh = [value for _, (_, each) in reads for value in each]
    return query, [*fresh, part or "skill", first, end or 2**62, *values]


def missing(db: Database, only: Filter) -> Sql:
    """A query with the columns of `facts.missing`, for the filter's users and times."""
    _refresh_embedded(db)
    whose, ids = only.whose()
    when, times = Filter(None, only.since, only.until).sql()
    query = f"""SELECT * FROM ({facts.missing(f"{_UNSUMMED_CALLS} AND {whose}")}) fresh WHERE {when}
        UNION ALL SELECT {facts.MISS} FROM summed_misses s WHERE {_IS_SUMMED} AND {whose} AND {when}"""
    return query, [*ids, *times] * 2


def due(db: Database, now: datetime) -> list[tuple[str, list[str]]]:
    """Batches of a user's sessions that are worth summing."""
    if not db.rows(f"SELECT 1 FROM ({_UNSUMMED_CALLS}) c LIMIT 1 OFFSET {WORTH}"):
        return []
    query = f"""SELECT DISTINCT user_id, session_id FROM unsummed u WHERE {_LIVE} AND NOT EXISTS (
        SELECT 1 FROM sessions_rows s WHERE s.generation = u.generation AND s.user_id = u.user_id
        AND s.id = session_id AND last_at > ? AND last_at <= ?) ORDER BY 1, 2"""
    batches: list[tuple[str, list[str]]] = []
    for row in db.rows(query, [now - QUIET, now + QUIET]):
        if not batches or batches[-1][0] != row["user_id"] or len(batches[-1][1]) == BATCH:
            batches.append((row["user_id"], []))
        batches[-1][1].append(row["session_id"])
    return batches


def add_up(db: Database, user: str, sessions: list[str]) -> None:
    """Inside a transaction. It does nothing while that user's rows are being written."""
    generation = generations.hold(db)[0].id
    if not db.try_lock(f"folds {user}"):
        return
    which, values = f"user_id = ? AND session_id IN ({marks(sessions)})", [user, *sessions]
    for table in generations.SUM_TABLES:
        db.rows(f"DELETE FROM {table} WHERE generation = {generation} AND {which}", values)
    chosen = f"SELECT * FROM calls WHERE {which}"
    for facet in ("skill", "tool"):
        query = f"""INSERT INTO summed_calls SELECT {generation}, '{facet}', {facts.KEYS},
            min(first_at), max(last_at), {", ".join(f"sum({name})" for name in AMOUNTS)}
            FROM ({facts.spending(db, chosen, facet)}) f GROUP BY {facts.KEYS}"""
        db.rows(query, values)
    db.rows(f"INSERT INTO summed_misses SELECT {generation}, m.* FROM ({facts.missing(chosen)}) m", values)


def _refresh_embedded(db: Database) -> None:
    """In a team, the workers do it: a reader may have no right to write."""
    for batch in due(db, datetime.now(UTC)) if isinstance(db, SQLite) else ():
        with db.transaction():
            add_up(db, *batch)
