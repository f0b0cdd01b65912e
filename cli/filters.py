"""The options that choose which rows a report is about."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta, tzinfo

from ..sinks import queries
from ..topics.settings import Settings

BY_VALUE = {
    "team": "only this team of people.toml",
    "repository": "only this repository, as `usage --by repository` names it",
    "branch": "only this branch",
    "label": "only this label: NAME=VALUE, or NAME for any value",
    "model": "only this model",
    "client": "only this client",
}
DAYS_AGO = {"today": 0, "yesterday": 1}
UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def add(parser: ArgumentParser) -> None:
    parser.add_argument("--user", help="only this user, with the aliases in people.toml")
    parser.add_argument("--time-zone", "--tz", metavar="ZONE", help="such as Asia/Kolkata; default: UTC")
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    for name, about in BY_VALUE.items():
        parser.add_argument(f"--{name}", help=about)
    about = "an ISO date or time, today, yesterday, or an age such as 12h or 7d"
    parser.add_argument("--since", type=_moment, metavar="TIME", help=about)
    parser.add_argument("--until", type=_moment, metavar="TIME", help="the same, and not included")


def add_limit(parser: ArgumentParser, default: int = 20) -> None:
    def number(text: str) -> int:
        if not 1 <= int(text) <= 10**9:
            raise ArgumentTypeError(f"must be from 1 to {10**9}")
        return int(text)

    parser.add_argument("--limit", type=number, default=default, help="default: %(default)s")


def chosen(settings: Settings, args: Namespace) -> queries.Filter:
    given = vars(args)
    zone = queries.zone_named(given.get("time_zone") or settings.time_zone)
    return queries.Filter(
        zone=zone,
        people=queries.load_people(settings),
        **{name: given.get(name) for name in ("user", *BY_VALUE)},
        **{name: given[name](zone) for name in ("since", "until") if given.get(name)},
    )


def is_narrow(only: queries.Filter) -> bool:
    return only != queries.Filter(zone=only.zone, people=only.people)


def _moment(text: str) -> Callable[[tzinfo], datetime]:
    """The zone is known only once all the options are read."""
    if text in DAYS_AGO:
        ago = timedelta(days=DAYS_AGO[text])
        return lambda zone: datetime.combine(datetime.now(zone).date() - ago, time(), zone).astimezone(UTC)
    if age := re.fullmatch(r"([0-9]{1,4})([mhdw])", text):
        return lambda _: datetime.now(UTC) - timedelta(**{UNITS[age[2]]: int(age[1])})
    try:
        at = datetime.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not like 2027-01-31, 2027-01-31T09:00+01:00 or 7d") from None
    at = at if 2 <= at.year <= 9998 else at.replace(year=2 if at.year < 2 else 9998)  # any offset must fit
    return lambda zone: at.replace(tzinfo=at.tzinfo or zone).astimezone(UTC)
