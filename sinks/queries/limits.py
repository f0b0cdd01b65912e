"""Rate limits, as each provider last reported them. Only numbers and the windows' names are passed on."""

import contextlib
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from ...topics.jsontext import as_object
from ..database import Database
from .filters import Filter, Row

SESSIONS_TRIED = 5  # for each user and client
UNIFIED = re.compile(r"anthropic-ratelimit-unified-([a-z0-9_-]{1,24})-utilization")
# The header that holds a limit. Those with what remains and with the reset differ from it in one word.
COUNTED = re.compile(r"anthropic-ratelimit-([a-z-]{1,24})-limit|x-ratelimit-limit-([a-z-]{1,24})")
DURATION, UNIT_S = re.compile(r"([0-9.]+)(ms|s|m|h)"), {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def rate_limits(db: Database, only: Filter) -> list[Row]:
    """Each user's latest reading for each client, the fullest first. A window that has reset is `over`."""
    where, values = only.of_sessions()
    recent = f"""SELECT user_id, id, client FROM (SELECT user_id, id, client,
            row_number() OVER (PARTITION BY user_id, client ORDER BY last_at DESC, id) AS place
        FROM sessions WHERE {where}) s WHERE place <= {SESSIONS_TRIED} ORDER BY place"""
    # Materialized, or SQLite would walk everyone's calls by time to save the sorting.
    latest = """WITH found AS MATERIALIZED (SELECT user_id, client, model, started_at AS at, rate_limits
            FROM calls WHERE user_id = ? AND session_id = ? AND CAST(rate_limits AS TEXT) <> '{}')
        SELECT * FROM found ORDER BY at DESC LIMIT 1"""
    readings: dict[tuple[str, str | None], Row] = {}
    for session in db.rows(recent, values):
        if (key := (user := session["user_id"], session["client"])) not in readings:
            for call in db.rows(latest, [user, session["id"]]):
                if found := windows(call.pop("rate_limits"), call["at"], datetime.now(UTC)):
                    readings[key] = call | {"team": only.people.person(user).team, "windows": found}
    return sorted(readings.values(), key=lambda row: (-_fullest(row), row["user_id"]))


def throttled(db: Database, only: Filter) -> list[Row]:
    """How many calls were refused with status 429, by user and model."""
    where, values = only.sql()
    query = f"""SELECT user_id, model, count(*) AS calls, max(started_at) AS last_at FROM calls
        WHERE http_status = 429 AND {where} GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2"""
    return [row | {"last_at": db.moment(row["last_at"])} for row in db.rows(query, values)]


def windows(limits: Row, at: datetime, now: datetime) -> list[Row]:
    """The `name`, the share `used` and `resets_at` of each limit that a call reported at that time."""
    found = {}
    for name, used, reset in _readings(limits):
        if used is not None and used >= 0:
            resets_at = _moment(reset, at)
            over = resets_at is not None and resets_at <= now
            found[name] = {"name": name, "used": round(used, 4), "resets_at": resets_at, "over": over}
    return [found[name] for name in sorted(found)]


def _readings(limits: Row) -> Iterator[tuple[str, float | None, Any]]:
    for header, value in limits.items():
        if unified := UNIFIED.fullmatch(header):
            yield unified[1], _number(value), limits.get(header.replace("utilization", "reset"))
        elif (counted := COUNTED.fullmatch(header)) and (whole := _number(value)):
            left, reset = (limits.get(header.replace("-limit", word)) for word in ("-remaining", "-reset"))
            remaining = _number(left)
            yield counted[1] or counted[2], None if remaining is None else 1 - remaining / whole, reset
    for rank in ("primary", "secondary"):  # Codex has them in headers, or on a socket in an event
        event = as_object(as_object(limits.get("rate_limits")).get(rank))
        percent, minutes, reset = (
            event.get(field, limits.get(f"x-codex-{rank}-{field.replace('_', '-')}"))
            for field in ("used_percent", "window_minutes", "reset_at")
        )
        if (used := _number(percent)) is not None:
            yield _span(_number(minutes)) or rank, used / 100, reset


def _span(minutes: float | None) -> str | None:
    units = ((1440, "d"), (60, "h"), (1, "m"))
    return next((f"{minutes / size:g}{unit}" for size, unit in units if minutes and not minutes % size), None)


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return number if math.isfinite(number := float(value)) else None
    return None


def _moment(value: Any, at: datetime) -> datetime | None:
    """From Unix seconds, from a time to wait such as 6m0s, or from RFC 3339."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if (seconds := _number(value)) is not None:
            return datetime.fromtimestamp(seconds, UTC)
        if parts := DURATION.findall(str(value)):
            return at + timedelta(seconds=sum(float(count) * UNIT_S[unit] for count, unit in parts))
        return datetime.fromisoformat(str(value)).astimezone(UTC)
    return None


def _fullest(reading: Row) -> float:
    return max((each["used"] for each in reading["windows"] if not each["over"]), default=-1)
