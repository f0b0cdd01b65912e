"""`turnlog join`. Nothing on the machine changes until the broker has taken a record."""

import contextlib
import copy
import os
import secrets
import socket
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from ..proxy_edge import membership
from ..proxy_edge.capture import Capture
from ..proxy_edge.detached import detach
from ..proxy_edge.membership import SERVICES, Membership
from ..proxy_edge.redact import Redactor
from ..proxy_edge.spool import Spool, waiting
from ..sinks.database import EMBEDDED_FILE, open_embedded
from ..sources import hook_settings
from ..sources.bookmarks import Bookmarks
from ..sources.outlet import Outlet
from ..sources.transcript_files import usual_folders
from ..topics import VERSION, files, invitation
from ..topics.errors import UserError
from ..topics.invitation import Invitation
from ..topics.records import LaunchRecord, Provenance
from ..topics.settings import Settings
from . import hooks, importing, output, services
from .access import SHIP_TIMEOUT_S, process_spool
from .daemon import log_name
from .doctor import load_settings as load_settings  # a damaged invitation must not bar a new one

PLACES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR")
RULES = tuple(
    f"TURNLOG_{name}" for name in "EXCLUDE REDACT USAGE_ONLY LABELS RETENTION_DAYS SPOOL_CAP_MB".split()
)
POINTER = ".turnlog-joined"  # in the account's home folder: which TURNLOG_HOME has its services and hooks
START_S = 30


def arguments(parser: ArgumentParser) -> None:
    about = f"the invitation; default: {invitation.VARIABLE}, else stdin, else the one that this home has"
    parser.add_argument("file", nargs="?", metavar="FILE", help=about)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--history", action="store_true", help="also upload the clients' earlier transcripts")
    only.add_argument("--check", action="store_true", help="only prove delivery, and change nothing")
    only.add_argument("--start", action="store_true", help="only start a joined home's services")


def run(earlier: Settings, args: Namespace) -> int:
    home = earlier.home
    if args.start:
        if not (member := membership.read(home)):
            raise UserError(f"{home} has not joined a team: run `turnlog join`")
        output.lines(_start(Settings(), member))
        return 0
    invited = _given(args.file, home)
    os.environ.pop(invitation.VARIABLE, None)  # no program that this starts may see it
    settings = Settings({**os.environ, invitation.VARIABLE: invited.line()})
    if not args.check:
        _check(settings, invited)
    _prove(settings)
    output.lines([f"Kafka at {settings.kafka} took a signed record of {invited.user}."])
    if args.check:
        return 0
    member, faults = _enrol(settings, invited), []
    try:
        output.lines(_start(settings, member))
    except (UserError, OSError) as error:
        faults.append(str(error))
    for name, client in hooks.CLIENTS.items():
        try:
            hook_settings.install(settings, client, {**os.environ, **member.variables})
            found = hook_settings.status(settings, client, {**os.environ, **member.variables})
            output.lines(filter(None, [f"Hooks for {name}: in {found.file}", found.advice]))
        except UserError as error:  # the watcher captures that client all the same
            faults.append(str(error))
    membership.carry_variables(home)
    output.lines(_notice(settings := Settings(), member, args.history))
    status = args.history and importing.run(
        settings, Namespace(path=None, watch=False, since=None, again=False)
    )
    if faults:
        raise UserError(f"joined, but {'; '.join(faults)}. Correct that, and run `turnlog join` again")
    return int(status)


def refuse_other_home(home: Path) -> None:
    """An account has one set of services and hooks."""
    with contextlib.suppress(FileNotFoundError):
        other = Path(os.fsdecode((Path.home() / POINTER).read_bytes()))
        if other.resolve() != home.resolve() and membership.read(other):
            raise UserError(f"this account has joined with another home: set TURNLOG_HOME to {other}")


def _given(file: str | None, home: Path) -> Invitation:
    if file and invitation.MARK in file and not os.path.exists(file):
        raise UserError(
            "give the invitation in a file or on stdin: other users can read a command's arguments"
        )
    if file not in (None, "-"):
        if not (found := invitation.read(Path(file).expanduser())):
            raise UserError(f"there is no file {file!r}")
        return found
    if not file and (text := os.environ.get(invitation.VARIABLE, "").strip()):
        return invitation.parse(text, invitation.VARIABLE)
    piped = file or (sys.stdin and not sys.stdin.isatty())
    if piped and (data := sys.stdin.buffer.read(invitation.MAX_BYTES)).strip():
        return invitation.parse(data, "stdin")
    if not file and (saved := invitation.read(home / invitation.FILE)):
        return saved
    raise UserError(f"no invitation: name its file, pipe it in, or set {invitation.VARIABLE}")


def _check(settings: Settings, invited: Invitation) -> None:
    refuse_other_home(settings.home)
    # What is proved must be what the services will use.
    if odd := [name for name, value in invited.settings().items() if getattr(settings, name) != value]:
        raise UserError(
            f"unset {', '.join(f'TURNLOG_{name.upper()}' for name in odd)}: the invitation differs"
        )
    held = None
    with contextlib.suppress(UserError):
        held = invitation.read(settings.home / invitation.FILE)
    if held and any(getattr(held, it) != getattr(invited, it) for it in ("user", "kafka", "topic_prefix")):
        raise UserError(f"this home has joined {held.kafka} as {held.user}: run `turnlog uninstall` first")
    Outlet(settings)  # a bad privacy rule would stop the watcher where nobody looks


def _prove(settings: Settings) -> None:
    """Ships one launch record, from a spool of its own."""
    from ..proxy_edge.shipper import Shipper

    name, now = secrets.token_hex(12), datetime.now(UTC)
    launch = LaunchRecord(
        provenance=Provenance(launch_id=name, host=socket.gethostname(), directory=""),
        started_at=now,
        ended_at=now,
        exit_status=0,
        program="turnlog join",
        turnlog_version=VERSION,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trial = copy.copy(settings)
        trial.home = Path(folder)
        with Spool(trial) as spool:
            spool.append(trial.user, Capture(trial.user, name, Redactor()).launch(launch), reserve=True)
        if not (shipper := Shipper(trial)).drain(SHIP_TIMEOUT_S):
            cause = shipper.trouble or f"Kafka at {settings.kafka} does not answer"
            raise UserError(f"{cause}. Nothing was changed")


def _enrol(settings: Settings, invited: Invitation) -> Membership:
    home, held = settings.home, membership.read(settings.home)
    if not held:
        held = Membership(time.time(), _local_user(settings), {}, [])
        with contextlib.closing(Bookmarks(settings)) as bookmarks:  # they may be of another team
            bookmarks.save([], list(bookmarks.known))
    # One that this shell lacks stays, so that no run from elsewhere undoes a protection.
    variables = held.variables | {name: os.environ[name] for name in ("PATH", *RULES) if name in os.environ}
    for name in (name for name in PLACES if name in os.environ):
        variables[name] = os.environ[name] and os.path.abspath(os.path.expanduser(os.environ[name]))
    for client in hook_settings.CLIENTS if held.variables else ():
        if len({hook_settings.settings_file(client, each) for each in (held.variables, variables)}) > 1:
            hook_settings.uninstall(settings, client, held.variables)
    folder = services.manager(home, variables).folder
    made = [str(each) for each in (folder, *folder.parents) if not each.exists()]
    member = held._replace(variables=variables, folders=list(dict.fromkeys(made + held.folders)))
    membership.save(home, member)
    files.save(Path.home() / POINTER, os.fsencode(home))
    files.save(home / invitation.FILE, f"{invited.line()}\n".encode())
    return member


def _local_user(settings: Settings) -> str:
    names = []
    if waiting(settings, "embedded") or (settings.home / EMBEDDED_FILE).exists():
        process_spool(settings)
        with contextlib.closing(open_embedded(settings)) as db:
            query = "SELECT user_id FROM archive_sessions GROUP BY 1 ORDER BY max(last_at) DESC"
            names = [row["user_id"] for row in db.rows(query)]
    if not names:  # so that the tables keep to one name after `uninstall` too
        settings.private_file("user").write_text(settings.user, "utf-8")
    return names[0] if names else settings.user


def _start(settings: Settings, member: Membership) -> list[str]:
    manager = services.manager(settings.home, member.variables)
    try:
        manager.greet()
    except UserError as error:
        for service in SERVICES:
            detach(settings, services.MODULE, service, str(settings.home))
        lines = [
            f"No service manager answers ({error}), so the shipper and the watcher run as plain processes.",
            "They will not survive a restart: put `turnlog join --start` in a login script.",
        ]
    else:
        manager.install()
        lines = [f"The shipper and the watcher run under {manager.name}, from {manager.folder}"]
    deadline = time.monotonic() + START_S
    while idle := [service for service in SERVICES if not membership.runs(settings.home, service)]:
        if time.monotonic() > deadline:
            raise UserError(f"the {idle[0]} did not start: see {settings.home / log_name(idle[0])}")
        time.sleep(0.1)
    return lines


def _notice(settings: Settings, member: Membership, history: bool) -> Iterator[str]:
    since = datetime.fromtimestamp(member.since, UTC)
    yield ""
    yield f"From {since:%Y-%m-%d %H:%M} UTC on, your team gets these, as {settings.user}:"
    yield "  Sessions  Claude Code and Codex in any terminal, IDE or app, and what `turnlog run` starts"
    yield f"  Read from {', '.join(map(str, usual_folders()))}"
    if settings.usage_only:
        yield "  Text      none, since usage_only is set"
    else:
        yield "  Text      prompts, answers, reasoning, tool calls and their output, minus known secrets"
    yield "  Facts     models, tokens, cost, times, host, directory, git remote and branch"
    yield f"  Excluded  {', '.join(settings.exclude) or f'nothing; see `exclude` in {settings.config_file}'}"
    if history:
        yield "Earlier transcripts are uploaded now."
    else:
        yield "Earlier history stays here until `turnlog import`. A session that you resume uploads whole."
    if member.local_user != settings.user:
        yield f"On this machine your sessions stay under their earlier name, {member.local_user}."
    yield "`turnlog pause` stops capture, `turnlog forget` erases a session, `turnlog uninstall` undoes this."
