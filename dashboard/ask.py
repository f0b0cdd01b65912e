"""One request: who asks, and the parameters in its URL."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from ..sinks.database import Database
from ..sinks.queries import Filter, People, Row, zone_named
from ..sinks.queries.filters import storable
from ..sinks.queries.lookups import choices
from ..topics.errors import UserError
from .access import Reader
from .site import Site

FIELDS = ("user", "team", "repository", "branch", "label", "model", "client")
TIMES = ("days", "since", "until")
DEFAULT_DAYS = "30"
PAGE_ROWS = 50


def link(path: str, /, **query: Any) -> str:
    """Relative, so that it stays under the path that the cookie is for."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, safe="@/:")
    return f".{path}?{given}" if given else f".{path}"


class Ask:
    def __init__(
        self, site: Site, db: Database, people: People, identity: str, path: str, query: Mapping[str, str]
    ) -> None:
        self.site, self.db, self.people, self.path = site, db, people, path
        self.query = {name: storable(value) for name, value in query.items() if value}
        self.now, self.page = datetime.now(UTC), self.number("page", "1")
        self.offset = (self.page - 1) * PAGE_ROWS
        self.zone = zone_named(self.query.get("tz", site.settings.time_zone))
        person = people.signed_in(identity) if site.settings.oidc_issuer else people.person(identity)
        self.reader = Reader(db, person, site.owns_all, self.query.get("text") == "all")

    def needed(self, name: str) -> str:
        if name not in self.query:
            raise UserError(f"the address lacks the parameter {name}")
        return self.query[name]

    def one_of(self, name: str, allowed: tuple[str, ...]) -> str:
        """The first is the default."""
        if (value := self.query.get(name, allowed[0])) not in allowed:
            raise UserError(f"{name} must be one of {', '.join(allowed)}")
        return value

    def number(self, name: str, default: str) -> int:
        if not re.fullmatch(r"[1-9][0-9]{0,4}", text := self.query.get(name, default)):
            raise UserError(f"{name} must be a number from 1 to 99999")
        return int(text)

    @property
    def days(self) -> str | None:
        """A number of days that end with today, or `all`. None if the URL has dates."""
        return None if {"since", "until"} & self.query.keys() else self.query.get("days", DEFAULT_DAYS)

    @cached_property
    def only(self) -> Filter:
        since, until = self._moment("since"), self._moment("until")
        if self.days not in (None, "all"):
            first = self.now.astimezone(self.zone).date() - timedelta(self.number("days", DEFAULT_DAYS) - 1)
            since = datetime.combine(first, time(), self.zone)
        fields: dict[str, Any] = {name: self.query.get(name) for name in FIELDS}
        return Filter(since=since, until=until, zone=self.zone, people=self.people, **fields)

    @property
    def dates(self) -> tuple[date | None, date]:
        """The first and the last day of the range, up to today."""
        since, last = self.only.since, min(self.only.until or self.now, self.now) - timedelta(seconds=1)
        return since and since.astimezone(self.zone).date(), last.astimezone(self.zone).date()

    def _moment(self, name: str) -> datetime | None:
        if name not in self.query:
            return None
        try:
            at = datetime.fromisoformat(self.query[name])
        except ValueError:
            at = datetime.min
        if not 1900 <= at.year < 9000:
            raise UserError(f"{name} must be like 2027-01-31 or 2027-01-31T09:00+01:00")
        return at if at.tzinfo else at.replace(tzinfo=self.zone)

    def paged(self, name: str, rows: list[Row]) -> Row:
        """`rows` begins at the page, and holds at least one row more if another page follows."""
        return {name: rows[:PAGE_ROWS], "page": self.page, "more": len(rows) > PAGE_ROWS}

    def choices(self) -> dict[str, list[str]]:
        return choices(self.db, self.people)

    def here(self, /, **changes: Any) -> str:
        """This view with other parameters, from its first page."""
        return link(self.path, **self.query | {"page": None} | changes)

    def to(self, path: str, **changes: Any) -> str:
        """Another list under the same filters."""
        kept = (*FIELDS, *TIMES, "tz") if self.path not in DETAILS else ("tz",)
        return link(path, **{name: self.query.get(name) for name in kept} | changes)

    def detail(self, path: str, user_id: str, row_id: str, **more: Any) -> str:
        return link(path, user=user_id, id=row_id, tz=self.query.get("tz"), **more)


DETAILS = ("/session", "/call", "/item", "/raw", "/prompt", "/diff")  # where `user` is no filter
