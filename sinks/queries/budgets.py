"""Budgets from config.toml, and how much of each is spent."""

import hashlib
import json
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from ...topics.errors import UserError
from ...topics.settings import Settings
from ..database import Database
from .amounts import total
from .filters import Filter, Row, zone_named
from .people import load_people
from .spend import usage

SCOPES = ("user", "team", "repository")
EACH = "*"
# The first day of the period that holds a day, and a number of days from there that lands in the next.
PERIODS: dict[str, tuple[Callable[[date], date], int]] = {
    "day": (lambda day: day, 1),
    "week": (lambda day: day - timedelta(days=day.weekday()), 7),
    "month": (lambda day: day.replace(day=1), 31),
}


class Budget(NamedTuple):
    scope: str
    name: str
    period: str
    usd: Decimal


class Budgets:
    def __init__(self, settings: Settings) -> None:
        self.zone, self._people = zone_named(settings.time_zone), load_people(settings)
        budgets = []
        for number, entry in enumerate(settings.budgets, 1):
            try:
                budgets.append(self._read(entry))
            except UserError as error:
                raise UserError(f"{settings.config_file}: budget {number}: {error}") from None
        self._budgets = list(dict.fromkeys(budgets))

    def standing(self, db: Database, at: datetime) -> list[Row]:
        """For the periods that hold `at`: id, scope, name, period, period_start, limit_usd and the totals."""
        spent: dict[tuple[str, str], dict[str, Row]] = {}
        named = {budget[:3] for budget in self._budgets}
        rows = []
        for scope, name, period, usd in self._budgets:
            first_day, length = PERIODS[period]
            start = first_day(at.astimezone(self.zone).date())
            if (scope, period) not in spent:
                since, until = map(self._midnight, (start, first_day(start + timedelta(days=length))))
                found = usage(db, scope, Filter(None, since, until, people=self._people))
                spent[scope, period] = {row[scope]: row for row in found if row[scope] is not None}
            theirs = spent[scope, period]
            others = (each for each in theirs if (scope, each, period) not in named)
            for each in others if name == EACH else [name]:
                about = {"scope": scope, "name": each, "period": period, "period_start": start.isoformat()}
                key = json.dumps([*about.values(), f"{usd.normalize():f}"])
                rows.append(
                    {"id": hashlib.sha256(key.encode()).hexdigest()[:32], **about, "limit_usd": usd}
                    | total([theirs[each]] if each in theirs else [])
                )
        return rows

    def _midnight(self, day: date) -> datetime:
        return datetime.combine(day, time(), self.zone).astimezone(UTC)

    def _read(self, entry: Any) -> Budget:
        if not isinstance(entry, dict):
            raise UserError("it must be a [[budgets]] table")
        if unknown := entry.keys() - {*SCOPES, "usd", "period"}:
            raise UserError(f"unknown key {min(unknown)!r}; the keys are {', '.join(SCOPES)}, usd, period")
        scopes = [scope for scope in SCOPES if scope in entry]
        if len(scopes) != 1 or not isinstance(name := entry[scopes[0]], str) or not name:
            raise UserError(f'give one of {", ".join(SCOPES)}: a quoted name, or "{EACH}" for each')
        if type(usd := entry.get("usd")) not in (int, float) or not 0 < entry["usd"] < 10**15:
            raise UserError("usd must be a number above 0")
        if (period := entry.get("period", "month")) not in [*PERIODS]:
            raise UserError(f"period must be one of {', '.join(PERIODS)}")
        if scopes == ["team"] and name != EACH:
            self._people.members(name)
        name = self._people.person(name).name if scopes == ["user"] else name
        return Budget(scopes[0], name, period, Decimal(str(usd)))
