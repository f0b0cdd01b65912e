"""The machines that report. One that only imports or runs hooks has sessions, and no launches."""

from collections import defaultdict
from datetime import datetime

from .. import generations
from ..database import Database
from .filters import Filter, Row

_LATEST = "row_number() OVER (PARTITION BY user_id, host{} ORDER BY {} DESC, id) AS place"
_LAUNCHES = f"""SELECT * FROM (
    SELECT user_id, host, turnlog_version,
        sum(gaps) OVER (PARTITION BY user_id, host) AS gaps, {_LATEST.format("", "started_at")},
        max(coalesce(ended_at, started_at)) OVER (PARTITION BY user_id, host) AS heard_at
    FROM launches WHERE {{}}) l WHERE place = 1"""
_SESSIONS = f"""SELECT s.*, a.filed_at, a.last_at AS written_at FROM (
    SELECT user_id, id, host, client, client_version, sources, last_at,
        {_LATEST.format(", client", "last_at")}
    FROM sessions WHERE {{}}) s
    LEFT JOIN archive_sessions a ON a.user_id = s.user_id AND a.session_id = s.id
    WHERE place = 1 ORDER BY s.last_at"""
# What belongs to no session is filed under its launch.
_HOST = """coalesce(
    (SELECT host FROM sessions s WHERE s.user_id = t.user_id AND s.id = t.session_id),
    (SELECT host FROM launches l WHERE l.user_id = t.user_id AND l.id = t.session_id))"""
_TROUBLES = {"drift": ("drift", "what", "count"), "dead_letters": ("dead_letters", "cause", "1")}


def fleet(db: Database, only: Filter) -> list[Row]:
    """A row for each user and host, the latest to report first. `notes` holds captured text.

    `lag_s` is how long its latest session's last record took to arrive, and `unfolded` is the number of its
    user's records that have arrived and made no rows yet. What is not known is None.
    """
    where, values = only.whose()
    machines: dict[tuple[str, str | None], Row] = defaultdict(_blank)
    for row in db.rows(_LAUNCHES.format(where), values):
        machines[row["user_id"], row["host"]] |= {
            "turnlog_version": row["turnlog_version"],
            "gaps": int(row["gaps"] or 0),
            "last_at": db.moment(row["heard_at"]),
        }
    for row in db.rows(_SESSIONS.format(where), values):
        machine = machines[row["user_id"], row["host"]]
        machine["last_at"] = max(machine["last_at"] or row["last_at"], row["last_at"])
        machine["clients"] |= {row["client"]: row["client_version"]} if row["client"] else {}
        machine["sources"] = sorted({*machine["sources"], *(row["sources"] or ())})
        if row["filed_at"]:
            took = row["filed_at"] - max(row["last_at"], row["written_at"])
            machine["lag_s"] = max(0, round(took.total_seconds()))
    for name, (table, text, count) in _TROUBLES.items():
        query = f"""SELECT user_id, host, text, sum(n) AS n FROM (
            SELECT user_id, {_HOST} AS host, {text} AS text, {count} AS n FROM {table} t
            WHERE user_id IS NOT NULL AND {where}) t GROUP BY 1, 2, 3 ORDER BY 4 DESC, 3"""
        for row in db.rows(query, values):
            machine = machines[row["user_id"], row["host"]]
            machine[name] += int(row["n"])
            machine["notes"].append({"kind": name, "text": row["text"], "count": int(row["n"])})
    behind = {lag.user: lag.records for lag in generations.lags(db) if lag.generation.live}
    rows = [
        {
            "user_id": user,
            "host": host,
            "team": only.people.person(user).team,
            "unfolded": behind.get(user, 0),
        }
        | machine
        for (user, host), machine in machines.items()
    ]
    return sorted(rows, key=lambda row: (-_seconds(row["last_at"]), row["user_id"], row["host"] or ""))


def _blank() -> Row:
    unknown = dict.fromkeys(("last_at", "turnlog_version", "gaps", "lag_s"))
    return unknown | {"clients": {}, "sources": [], "drift": 0, "dead_letters": 0, "notes": []}


def _seconds(at: datetime | None) -> float:
    return at.timestamp() if at else 0
