"""What `turnlog join` noted in a home, and whether its services run. It holds no credential."""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from ..topics import files, sqlite

FILE = "joined.json"
Service = Literal["shipper", "watcher"]
SERVICES: tuple[Service, ...] = get_args(Service)


class Membership(NamedTuple):
    since: float  # Unix time. A transcript with no later message is history
    # The name in this home's own tables. Under a second name, a resumed session would count twice there.
    local_user: str
    variables: dict[str, str]  # of the shell that joined. Services and IDEs do not get them
    folders: list[str]  # that were made for the services' files


def read(home: Path) -> Membership | None:
    """None unless the home has joined."""
    try:
        fields = json.loads((home / FILE).read_text("utf-8-sig"))
        return Membership(*(fields[name] for name in Membership._fields))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(home: Path, member: Membership) -> None:
    files.save(home / FILE, json.dumps(member._asdict(), indent=2).encode())


def carry_variables(home: Path) -> None:
    """Gives this process those of the shell that joined, unless it has its own."""
    for name, value in (member.variables if (member := read(home)) else {}).items():
        os.environ[name] = os.environ.get(name) or value


def lock_name(job: str) -> str:
    return f"service-{job}.lock"


def runs(home: Path, job: str) -> bool:
    return sqlite.is_held(home / lock_name(job))
