"""Puts turnlog's hooks into a client's settings, takes them out, and says how they stand.

The file is edited in place, and no copy of it is made: it may hold keys. A receipt in the home says
which empty parts were there before, so that removal leaves exactly those.
"""

import contextlib
import json
import os
import re
import stat
import tomllib
import zlib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..topics.errors import UserError
from ..topics.files import save
from ..topics.jsontext import dig
from ..topics.records import Client
from ..topics.settings import Settings
from . import hook_entries as entries
from .hook_json import Document
from .hook_recorder import FAILURE

FILES: dict[Client, tuple[str, str, str]] = {
    "claude-code": ("CLAUDE_CONFIG_DIR", ".claude", "settings.json"),
    "codex": ("CODEX_HOME", ".codex", "hooks.json"),
}
CLIENTS = tuple(FILES)
BLANK = "\ufeff \t\r\n"
INSTALL = "run `turnlog hooks install`"
TRUST = 'Codex runs only hooks that you trust: start `codex`, and accept them at "Hooks need review"'

State = Literal["installed", "absent", "outdated", "untrusted", "disabled", "failing", "unreadable"]


class Status(NamedTuple):
    client: Client
    file: Path
    state: State
    advice: str = ""  # what is wrong and what to do, unless the state is `installed`


class _Place(NamedTuple):
    event: str
    group: int
    handler: int


def settings_file(client: Client, environ: Mapping[str, str] = os.environ) -> Path:
    variable, folder, name = FILES[client]
    return Path(environ.get(variable) or Path.home() / folder, name).absolute()


def status(settings: Settings, client: Client, environ: Mapping[str, str] = os.environ) -> Status:
    """Changes nothing, and reports a file that it cannot read instead of raising."""
    file = settings_file(client, environ)
    try:
        document = _document(file, _read(file))
    except UserError as error:
        return Status(client, file, "unreadable", str(error))
    value = document.value
    if not (places := _ours(value)):
        return Status(client, file, "absent", INSTALL)
    _add(document, settings, client, environ)
    if document.value != value:
        return Status(
            client, file, "outdated", f"they fit another install, home or client version; {INSTALL}"
        )
    if value.get("disableAllHooks") is True:
        return Status(client, file, "disabled", f"remove disableAllHooks from {file}")
    if client == "codex" and not _reviewed(file, places):
        return Status(client, file, "untrusted", TRUST)
    with contextlib.suppress(OSError):
        cause = (settings.home / FAILURE).read_text("utf-8", "replace")
        return Status(client, file, "failing", f"the latest hook was not recorded: {cause}")
    return Status(client, file, "installed")


def install(settings: Settings, client: Client, environ: Mapping[str, str] = os.environ) -> bool:
    """Says whether the file changed."""
    file = settings_file(client, environ)
    before = _read(file)
    document = _document(file, before)
    value = document.value
    _add(document, settings, client, environ)
    if document.value == value:
        return False
    receipt = {
        "folder": file.parent.exists(),
        "file": before is not None,
        "blank": None if (before or "").strip(BLANK) else before or "",
        "hooks": "hooks" in value,
        "events": [event for event, groups in value.get("hooks", {}).items() if groups == []],
    }
    if not _ours(value):
        save(_receipt(settings, file), json.dumps(receipt).encode())
    if receipt["blank"] is not None:
        document.text = json.dumps(document.value, indent=2) + "\n"
    _write(file, document.text)
    return True


def uninstall(settings: Settings, client: Client, environ: Mapping[str, str] = os.environ) -> bool:
    """Says whether the file changed."""
    file = settings_file(client, environ)
    document = _document(file, _read(file))
    if not (places := _ours(document.value)):
        return False
    receipt = {}
    with contextlib.suppress(OSError, ValueError):
        receipt = json.loads(_receipt(settings, file).read_bytes())
    for place in reversed(places):
        _remove(document, client, place, receipt.get("events", ()))
    if not document.value["hooks"] and not receipt.get("hooks"):
        document.remove(("hooks",))
    if document.value or receipt.get("blank") is None:
        _write(file, document.text)
    elif receipt["file"]:
        _write(file, receipt["blank"])
    else:
        file.resolve().unlink()
        if not receipt["folder"]:
            with contextlib.suppress(OSError):  # the client has used it since
                file.parent.rmdir()
    with contextlib.suppress(OSError):
        _receipt(settings, file).unlink()
    return True


def _add(document: Document, settings: Settings, client: Client, environ: Mapping[str, str]) -> None:
    """Only appends and replaces, because Codex's trust in a hook is tied to its position."""
    places = _ours(document.value)
    wanted = entries.events(client, {place.event for place in places}, environ)
    first = {place.event: place for place in reversed(places)}
    for place in reversed(places):
        entry = entries.handler(client, place.event, settings.home)
        if place.event not in wanted or place != first[place.event]:
            _remove(document, client, place)
        elif document.value["hooks"][place.event][place.group]["hooks"][place.handler] != entry:
            document.replace(("hooks", place.event, place.group, "hooks", place.handler), entry)
    missing = {event: entries.group(client, event, settings.home) for event in wanted if event not in first}
    if "hooks" not in document.value:
        return document.append((), {event: [group] for event, group in missing.items()}, "hooks")
    for event, group in missing.items():
        if event in document.value["hooks"]:
            document.append(("hooks", event), group)
        else:
            document.append(("hooks",), [group], event)
    return None


def _remove(document: Document, client: Client, place: _Place, keep_empty: Container[str] = ()) -> None:
    groups, route = document.value["hooks"][place.event], ("hooks", place.event, place.group)
    # An empty group keeps the user's later ones where Codex trusts them.
    if len(groups[place.group]["hooks"]) > 1 or (client == "codex" and groups[place.group + 1 :]):
        document.remove((*route, "hooks", place.handler))
    else:
        document.remove(route if len(groups) > 1 or place.event in keep_empty else route[:2])


def _ours(value: dict[str, Any]) -> list[_Place]:
    return [
        _Place(event, number, index)
        for event, groups in value.get("hooks", {}).items()
        if isinstance(groups, list)
        for number, group in enumerate(groups)
        if isinstance(group, dict) and isinstance(group.get("hooks"), list)
        for index, handler in enumerate(group["hooks"])
        if entries.is_ours(handler)
    ]


def _reviewed(file: Path, places: list[_Place]) -> bool:
    """Whether Codex has a trust entry for each hook that all its versions know. The hash is its affair."""
    try:
        known = dig(tomllib.loads(file.with_name("config.toml").read_text("utf-8-sig")), "hooks", "state")
    except (OSError, ValueError):
        return False

    def trusted(place: _Place) -> bool:
        event = re.sub(r"(?<=.)([A-Z])", r"_\1", place.event).lower()
        names = (file, file.parent.resolve() / file.name)
        states = [dig(known, f"{name}:{event}:{place.group}:{place.handler}") for name in names]
        return any(dig(state, "trusted_hash") and dig(state, "enabled") is not False for state in states)

    return all(trusted(place) for place in places if place.event not in ("SessionEnd", "Interrupt"))


def _read(file: Path) -> str | None:
    try:
        return file.read_bytes().decode()
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file} as UTF-8 text, so it is left as it is: {error}") from error


def _document(file: Path, text: str | None) -> Document:
    text = text if text and text.strip(BLANK) else "{}"
    try:
        value = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON, so it is left as it is: {error}") from error
    if not isinstance(value, dict) or not isinstance(hooks := value.get("hooks", {}), dict):
        raise UserError(f'{file} and its "hooks" must be JSON objects, so it is left as it is')
    for event in {*entries.CLAUDE_SINCE}.union(*entries.EVENTS.values()):
        if not isinstance(hooks.get(event, []), list):
            raise UserError(f"hooks.{event} in {file} must be a list, so the file is left as it is")
    return Document(text)


def _write(file: Path, text: str) -> None:
    target = file.resolve()  # a link stays a link
    try:
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o600
        if not mode & 0o222:
            raise UserError(f"{target} is read-only, so it is left as it is")
        save(target, text.encode(), mode)
    except OSError as error:
        raise UserError(f"cannot write {target}, so it is left as it is: {error}") from error


def _receipt(settings: Settings, file: Path) -> Path:
    return settings.home / f"hooks-{zlib.crc32(os.fsencode(file.resolve())):08x}.json"
