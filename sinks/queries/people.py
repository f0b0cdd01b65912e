"""The mapping file: which user ids and sign-in identities are one person, and in which team."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...topics.errors import UserError
from ...topics.settings import KINDS, Settings

FILE = "people.toml"
KEYS = {"aliases": list, "sign_in": list, "team": str, "admin": bool}


class Person(NamedTuple):
    name: str
    user_ids: tuple[str, ...]  # the name and its aliases, as rows spell them
    team: str | None = None
    admin: bool = False
    sign_in: tuple[str, ...] = ()


class People:
    """Whoever the file does not name is a person with one user id and no team."""

    def __init__(self, persons: Iterable[Person] = ()) -> None:
        self.persons = tuple(persons)
        self._by_id: dict[str, Person] = {}
        self._by_sign_in: dict[str, Person] = {}
        for person in self.persons:
            _claim(self._by_id, person.user_ids, person)
            _claim(self._by_sign_in, map(_identity, person.sign_in), person)

    def person(self, user_id: str) -> Person:
        """Whose rows have this user id."""
        return self._by_id.get(user_id) or Person(user_id, (user_id,))

    def signed_in(self, identity: str) -> Person:
        """Who a verified identity is: the person who lists it, else the one with that user id.

        A person who lists identities can sign in with those only.
        """
        if listed := self._by_sign_in.get(_identity(identity)):
            return listed
        ids = tuple(dict.fromkeys([identity, _identity(identity)]))
        person = next((self._by_id[each] for each in ids if each in self._by_id), Person(identity, ids))
        return Person(identity, ()) if person.sign_in else person

    @property
    def teams(self) -> list[str]:
        return sorted({person.team for person in self.persons if person.team})

    def members(self, team: str) -> list[str]:
        """The user ids of a team."""
        if team not in self.teams:
            known = f"the teams are {', '.join(self.teams)}" if self.teams else f"{FILE} names no team"
            raise UserError(f"there is no team {team!r}; {known}")
        return [each for person in self.persons if person.team == team for each in person.user_ids]


def load_people(settings: Settings) -> People:
    """From the setting `people`, or else from people.toml in the home, which need not exist."""
    path = settings.home / Path(settings.people or FILE).expanduser()
    if not settings.people and not path.exists():
        return People()
    try:
        return People(_person(*entry) for entry in tomllib.loads(path.read_text("utf-8-sig")).items())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as TOML in UTF-8: {error}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _person(name: str, entry: Any) -> Person:
    if not isinstance(entry, dict):
        raise UserError(f'{name!r} must be a table that is named after a user, as in ["ada@example.com"]')
    for key, value in entry.items():
        if key not in KEYS:
            hint = "put a name with dots in quotes" if type(value) is dict else f"use {', '.join(KEYS)}"
            raise UserError(f"{name!r} has the unknown key {key!r}; {hint}")
        if type(value) is not KEYS[key]:
            raise UserError(f"{key} of {name!r} must be {KINDS[KEYS[key]]}")
        if isinstance(value, list) and not all(isinstance(each, str) and each for each in value):
            raise UserError(f"{key} of {name!r} must hold quoted names")
    ids = tuple(dict.fromkeys([name, *entry.get("aliases", ())]))
    return Person(
        name, ids, entry.get("team") or None, entry.get("admin", False), tuple(entry.get("sign_in", ()))
    )


def _claim(owners: dict[str, Person], names: Iterable[str], person: Person) -> None:
    for name in names:
        if (owner := owners.setdefault(name, person)) is not person:
            raise UserError(f"{name!r} belongs to both {owner.name!r} and {person.name!r}")


def _identity(text: str) -> str:
    """Providers differ in how they capitalize an address. Any other identity is opaque."""
    return text.lower() if "@" in text and text.isascii() else text
