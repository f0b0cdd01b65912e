"""`turnlog invite`, and what `turnlog revoke` shares with it."""

import asyncio
import contextlib
import getpass
import logging
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..topics.errors import UserError
from ..topics.settings import SHAPES, Settings
from . import output

if TYPE_CHECKING:
    from ..topics.admission import Admission

T = TypeVar("T")
TIMEOUT_S = 60


def arguments(parser: ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("user", nargs="?", metavar="USER", help="whose laptop it is, such as ada@example.com")
    what.add_argument("--list", action="store_true", help="list the invitations, and make none")
    parser.add_argument("--note", default="", help="which laptop it is, for the list")
    parser.add_argument("--output", type=Path, metavar="FILE", help="a new file that only you can read")
    parser.add_argument("--login", help="use this existing Kafka login; its password is read from stdin")
    parser.add_argument("--json", action="store_true", help="print the list as JSON Lines")


def run(settings: Settings, args: Namespace) -> None:
    if args.list:
        return _list(settings, args.json)
    pattern, wanted = SHAPES["user"]
    if not args.user or args.user != args.user.strip() or not re.fullmatch(pattern, args.user):
        raise UserError(f"a user's name must be {wanted}, with no space at either end")
    if not (args.user + args.note).isprintable():
        raise UserError("a user's name and a note must be printable text")
    existing = (args.login, _password(args.login)) if args.login else None
    with contextlib.ExitStack() as undo:
        if args.output:  # before anything is made that nobody would receive
            args.output.touch(mode=0o600, exist_ok=False)
            undo.callback(args.output.unlink)
        made = administer(settings, lambda admission: admission.invite(args.user, args.note, existing))
        args.output.write_text(made.line() + "\n", "ascii") if args.output else output.lines([made.line()])
        undo.pop_all()
    advice = f"It is a secret, for `turnlog join` on one laptop. To end it: turnlog revoke {made.id}"
    print(output.safe(f"Invited {made.user} to {made.kafka}. {advice}"), file=sys.stderr)
    return None


def administer(settings: Settings, work: Callable[["Admission"], Awaitable[T]]) -> T:
    from ..topics.admission import admitting

    async def working() -> T:
        async with asyncio.timeout(TIMEOUT_S), admitting(settings) as admission:
            return await work(admission)

    logging.getLogger("aiokafka").addHandler(logging.NullHandler())
    try:
        return asyncio.run(working())
    except TimeoutError:
        raise UserError(f"Kafka at {settings.kafka} does not answer") from None


def _password(login: str) -> str:
    if sys.stdin.isatty():
        password = getpass.getpass(output.safe(f"Password of {login}: "))
    else:
        password = sys.stdin.buffer.readline().decode("utf-8-sig", errors="replace").rstrip("\r\n")
    if not password:
        raise UserError("--login needs that login's password on stdin")
    return password


def _list(settings: Settings, as_json: bool) -> None:
    grants = administer(settings, lambda admission: admission.grants())
    rows = [
        each.model_dump(include={"id", "user", "partition", "note", "at"})
        | {"revoked": each.ends is not None}
        for each in grants
    ]
    if as_json:
        return output.json_lines(rows)
    cells = [
        (
            row["id"],
            row["user"],
            f"{row['at']:%Y-%m-%d}",
            "revoked" if row["revoked"] else "valid",
            row["note"],
        )
        for row in rows
    ]
    header = "ID", "USER", "MADE", "STATE", "NOTE"
    return output.lines(output.table(header, cells, range(0)) if cells else ["No invitations."])
