"""Who may read what. It is decided here, and nowhere else.

Totals are shared. Conversation text is for its owner and for admins, and an admin's read of another
person's text is committed to the log before the text is returned. A view gets text in one of three ways:
`opened` for one thing, `found` for a query that returns only text, and `listed` for rows that mix both.
"""

import re
from collections.abc import Callable
from datetime import timedelta

from ..sinks.database import Database
from ..sinks.queries import Filter, Person, Row, load_people
from ..sinks.queries.amounts import AMOUNTS
from ..sinks.queries.lookups import has_reported
from ..sinks.queries.reads import admin_reads, log_reads
from .errors import Refusal, not_found
from .site import Site

# What anyone may see of a row. A column that is not named here is private.
SHARED = {
    "titles": frozenset(
        """user_id user team id host repository branch client client_version labels started_at last_at sources
        surface state state_at live_subagents archived lower_bound""".split()
    ).union(AMOUNTS),
    "drift": frozenset(
        """user_id team host last_at turnlog_version clients sources gaps lag_s unfolded drift
        dead_letters""".split()
    ),
}
TARGETS = {"titles": "id", "drift": "host", "search": "session_id", "prompts": "id", "prompt": "id"}
LIST_LOGGED_EVERY = timedelta(minutes=10)  # a live list asks again every few seconds
WORD = re.compile(r"[\w.:/@-]{1,128}")
WITHHELD = "(name withheld)"


def belongs(site: Site, email: str) -> bool:
    """Who may sign in. A provider such as Google vouches for anyone, so its word alone is not enough."""
    people = load_people(site.settings)
    person, domains = people.signed_in(email), site.settings.oidc_domains.lower().replace(",", " ").split()
    if person in people.persons or email.rpartition("@")[2].lower() in domains:
        return True
    with site.connect() as db:
        return any(has_reported(db, user) for user in person.user_ids)


class Reader:
    """`owns_all` is for the one person whose embedded database it is, under whatever names it holds."""

    def __init__(self, db: Database, person: Person, owns_all: bool, wants_all: bool) -> None:
        self._db, self.person, self.owns_all = db, person, owns_all
        self.is_admin = person.admin and not owns_all
        # Lists hold other people's text only when an admin asks for it, so that the log means something.
        self.sees_all = self.is_admin and wants_all

    def owns(self, user_id: str) -> bool:
        return self.owns_all or user_id in self.person.user_ids

    def may_open(self, user_id: str) -> bool:
        return self.is_admin or self.owns(user_id)

    def opened(self, user_id: str, what: str, load: Callable[[], Row | None]) -> Row:
        """It refuses before it looks, so that a refusal does not tell what exists."""
        if not self.may_open(user_id):
            raise Refusal(403, "This is private", "Only its owner and admins can read a conversation.")
        if not (row := load()) or row["user_id"] != user_id:
            raise not_found(what)
        self._log(what, [row], timedelta())
        return row

    def found(self, only: Filter, what: str, query: Callable[[Filter], list[Row]]) -> list[Row]:
        rows = query(only if self.owns_all or self.sees_all else only._replace(user_ids=self.person.user_ids))
        self._log(what, rows, timedelta())
        return rows

    def listed(self, what: str, rows: list[Row]) -> list[Row]:
        """Each row is whole, or else marked `private` and cut down to what is shared."""
        if self.sees_all:
            self._log(what, [row for row in rows if row.get("notes", True)], LIST_LOGGED_EVERY)
        return [
            row | {"private": False}
            if self.sees_all or self.owns(row["user_id"])
            else {name: value for name, value in row.items() if name in SHARED[what]} | {"private": True}
            for row in rows
        ]

    def totals(self, group: str, rows: list[Row]) -> list[Row]:
        """A model chooses the names of tools and skills, so one that is not a single word may be text."""
        if self.owns_all or group not in ("tool", "skill"):
            return rows
        return [row if WORD.fullmatch(row[group] or "none") else row | {group: WITHHELD} for row in rows]

    def reads(self, only: Filter, limit: int, offset: int) -> list[Row]:
        """Admins see the whole log, and everyone else the reads of their own text."""
        mine = None if self.owns_all or self.is_admin else self.person.user_ids
        return admin_reads(self._db, only._replace(user_ids=mine), limit, offset)

    def _log(self, what: str, rows: list[Row], unless_within: timedelta) -> None:
        targets = (
            (
                row["user_id"],
                (row[TARGETS[what]] if what in TARGETS else row.get("session_id", row["id"])) or "",
            )
            for row in rows
            if not self.owns(row["user_id"])
        )
        log_reads(self._db, self.person.name, what, targets, unless_within)
