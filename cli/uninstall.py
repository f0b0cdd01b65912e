"""`turnlog uninstall`. A step that fails is reported, and keeps no other from running."""

import contextlib
import os
import sqlite3
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ..proxy_edge import courier, follower, gaps, membership
from ..proxy_edge.spool import FILES, waiting
from ..sources import hook_settings
from ..topics import invitation
from ..topics.errors import UserError
from ..topics.records import Client
from ..topics.settings import Settings
from . import doctor, output, services
from .daemon import JOBS
from .join import POINTER, refuse_other_home
from .output import plural

SHIP_S = 20
STOP_S = 15
HEX = "[0-9a-f]"
# In the home. TURNLOG_HOME can be a folder that holds other things, so nothing goes by a wide pattern.
WORKING = [
    *("service-*.lock", "service-*.log", courier.LOCK, "hook.failure"),
    *(f"hooks/{kind}/{HEX * 8}" for kind in ("approval", "turn")),
    *(f"{name}.{'?' * 8}" for name in (invitation.FILE, membership.FILE)),  # what a crash left half saved
]
DATABASES = ("turnlog.db", *FILES.values(), "imports.db", "privacy.db")
DATA = [
    *(name + ending for name in DATABASES for ending in ("", "-wal", "-shm", "-journal")),
    *f"""privacy.unsaved user prices.json partitions.json people.toml cxdb.lock watch-{HEX * 8}.lock
    hooks-{HEX * 8}.json""".split(),
]
FOLDERS = ("hooks/approval", "hooks/turn", "hooks", gaps.FOLDER, "tasks")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--purge", action="store_true", help="also delete this machine's records and settings"
    )


def load_settings() -> Settings:
    """With the home's own invitation, so that it can ship even if config.toml is broken."""
    with contextlib.suppress(UserError):
        if saved := invitation.read(Settings.home_of(os.environ) / invitation.FILE):
            os.environ[invitation.VARIABLE] = saved.line()
    settings = doctor.load_settings()
    os.environ.pop(invitation.VARIABLE, None)
    return settings


def run(settings: Settings, args: Namespace) -> None:
    refuse_other_home(settings.home)
    member, faults = membership.read(settings.home), []
    places = [dict(os.environ), *([member.variables] if member else [])]
    files: dict[Path, tuple[Client, dict[str, str]]] = {
        hook_settings.settings_file(client, environ): (client, environ)
        for client in hook_settings.CLIENTS
        for environ in places
    }

    def attempt(step: Callable[[], Iterator[str]]) -> None:
        try:
            output.lines(step())
        except (UserError, OSError, sqlite3.Error) as error:
            faults.append(str(error))

    for client, environ in files.values():
        attempt(partial(_remove_hooks, settings, client, environ))
    for environ in places:
        attempt(partial(_remove_services, settings, environ))
    attempt(partial(_end_processes, settings))
    attempt(partial(_ship, settings, args.purge))
    attempt(partial(_leave, settings))
    if args.purge:
        attempt(partial(_purge, settings, keep_receipts=bool(faults)))
    elif settings.home.exists():
        output.lines([f"Your records stay in {settings.home}. `turnlog uninstall --purge` deletes them."])
    _remove_empty(*map(Path, member.folders if member else ()))
    if faults:
        raise UserError(f"{'; '.join(faults)}. The rest is undone: correct that, and uninstall again")
    output.lines(["Uninstalled. Restart any client that is running, and then you can remove the package."])


def _remove_hooks(settings: Settings, client: Client, environ: dict[str, str]) -> Iterator[str]:
    file = hook_settings.settings_file(client, environ)
    # A file that cannot be parsed is no fault of this command, unless it holds the hooks.
    if (
        file.exists()
        and b"hook.py" in file.read_bytes()
        and hook_settings.uninstall(settings, client, environ)
    ):
        yield f"Removed the hooks from {file}"


def _remove_services(settings: Settings, environ: dict[str, str]) -> Iterator[str]:
    if (manager := services.manager(settings.home, environ)).remove():
        yield f"Removed the shipper and the watcher from {manager.name}."


def _ship(settings: Settings, purge: bool) -> Iterator[str]:
    cause = "no broker is configured"
    try:
        waiting(settings, "team")
    except sqlite3.Error as error:
        raise UserError(
            f"cannot count the unshipped records in {settings.home / FILES['team']}: {error}"
        ) from error
    if settings.kafka:
        gaps.report(settings)
    if settings.kafka and waiting(settings, "team"):
        from ..proxy_edge.shipper import Shipper

        (shipper := Shipper(settings)).drain(SHIP_S)
        cause = shipper.trouble or f"Kafka at {settings.kafka} did not take them in {SHIP_S} s"
    if depth := waiting(settings, "team"):
        yield f"Unshipped records: {plural(depth, 'message')} ({cause})."
        kept = f"They stay in {settings.home / FILES['team']}, and ship if this home joins again."
        yield "They are deleted with the rest." if purge else kept
    elif settings.kafka:
        yield "Unshipped records: none."


def _end_processes(settings: Settings) -> Iterator[str]:
    """Each ends by itself once its file is gone."""

    def any_runs() -> bool:
        return courier.is_running(settings) or any(membership.runs(settings.home, job) for job in JOBS)

    ran, deadline = any_runs(), time.monotonic() + STOP_S
    _delete(settings.home, [membership.FILE, courier.TICKET])
    follower.dismiss(settings)
    while any_runs():
        if time.monotonic() > deadline:
            raise UserError(f"a background process of {settings.home} has not ended after {STOP_S} s")
        time.sleep(0.1)
    _delete(settings.home, WORKING)
    if ran:
        yield "Stopped the background processes."


def _leave(settings: Settings) -> Iterator[str]:
    if (credential := settings.home / invitation.FILE).exists():
        credential.unlink()
        name = settings.invitation.id if settings.invitation else "ID"
        yield f"Removed the invitation. A copy works until an administrator runs `turnlog revoke {name}`."
    (Path.home() / POINTER).unlink(missing_ok=True)


def _purge(settings: Settings, keep_receipts: bool) -> Iterator[str]:
    """Hooks that could not be removed still need their receipts."""
    if not (home := settings.home).exists():
        return
    _delete(home, [each for each in DATA if not (keep_receipts and each.startswith("hooks-"))])
    notes = [path for path in home.glob(f"{gaps.FOLDER}/*") if gaps.NAME.fullmatch(path.name)]
    tasks = [lock.with_suffix(ending) for lock in home.glob("tasks/*.lock") for ending in (".json", ".lock")]
    config = [settings.config_file] * (settings.config_file.parent == home)  # if it was read as turnlog's
    for path in notes + tasks + config:
        path.unlink(missing_ok=True)
    _remove_empty(*(home / name for name in FOLDERS), home)
    if left := sorted(path.name for path in home.glob("*")):
        yield f"Deleted turnlog's files in {home}, and left these: {', '.join(left)}"
    else:
        yield f"Deleted {home}"


def _delete(home: Path, patterns: list[str]) -> None:
    for path in [path for pattern in patterns for path in home.glob(pattern) if not path.is_dir()]:
        path.unlink(missing_ok=True)


def _remove_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
