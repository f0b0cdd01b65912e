"""Which rows a question is about."""

import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, tzinfo
from typing import Any, NamedTuple

from ...topics.errors import UserError
from .people import People

Row = dict[str, Any]
Sql = tuple[str, list[Any]]

UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Filter(NamedTuple):
    """Every field that is given must hold. `until` is not included."""

    user: str | None = None  # with `people`, any of a person's ids stands for all of them
    since: datetime | None = None
    until: datetime | None = None
    team: str | None = None
    repository: str | None = None
    branch: str | None = None
    label: str | None = None  # NAME=VALUE, or NAME for any value
    model: str | None = None
    client: str | None = None
    zone: tzinfo = UTC  # in which days are counted
    people: People = People()
    user_ids: Collection[str] | None = None  # all that the reader may see; None is everyone

    def sql(self, time: str = "started_at") -> Sql:
        """A condition on `calls`, or on another table that has the columns of the given fields."""
        tests = [
            (f"{name} = ?", [storable(value)])
            for name in ("repository", "branch", "model", "client")
            if (value := getattr(self, name)) is not None
        ]
        if self.label is not None:
            name, equals, value = storable(self.label).partition("=")
            label = "jsonb_extract_path_text(labels, ?)"
            tests.append((f"{label} = ?", [name, value]) if equals else (f"{label} IS NOT NULL", [name]))
        tests += [(f"{time} {sign} ?", [at]) for sign, at in ((">=", self.since), ("<", self.until)) if at]
        return joined([self.whose(), *tests])

    def whose(self) -> Sql:
        """The part of the condition that is on `user_id`."""
        given = (
            None if self.user is None else self.people.person(self.user).user_ids,
            None if self.team is None else self.people.members(self.team),
            self.user_ids,
        )
        if not (sets := [set(ids) for ids in given if ids is not None]):
            return "TRUE", []
        ids = sorted(map(storable, set.intersection(*sets)))
        return (f"user_id IN ({marks(ids)})", ids) if ids else ("FALSE", [])

    def of_sessions(self) -> Sql:
        """A condition on `sessions`. One counts at its last activity, and under each model that it used."""
        tests = [self._replace(model=None).sql("last_at")]
        if self.model is not None:
            used = """EXISTS (SELECT 1 FROM calls
                WHERE calls.user_id = sessions.user_id AND session_id = sessions.id AND model = ?)"""
            tests.append((used, [storable(self.model)]))
        return joined(tests)


def zone_named(name: str) -> tzinfo:
    """An IANA name, such as Asia/Kolkata."""
    if name.upper() == "UTC":
        return UTC
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise UserError(f"{name!r} is not a time zone such as Europe/Berlin or UTC") from None


def joined(tests: Iterable[Sql]) -> Sql:
    tests = list(tests)
    return " AND ".join(test for test, _ in tests), [value for _, values in tests for value in values]


def marks(values: Collection[Any]) -> str:
    return ", ".join("?" * len(values))


def storable(text: str) -> str:
    """As rows would hold it."""
    return UNSTORABLE.sub("\ufffd", text)
