"""`turnlog revoke`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output
from .invite import administer

if TYPE_CHECKING:
    from ..topics.admission import Admission


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="ID|USER", help="one invitation, or all of a user's")


def run(settings: Settings, args: Namespace) -> None:
    async def revoke(admission: "Admission") -> None:
        grants = await admission.grants()
        named = [each for each in grants if each.id == args.name]
        if not (named := named or [each for each in grants if each.user == args.name]):
            raise UserError(
                f"no invitation has the id or the user {args.name!r}; see `turnlog invite --list`"
            )
        failures = []
        for grant in named:
            try:
                await admission.revoke(grant)
            except UserError as error:  # the user's other laptops must end all the same
                failures.append(f"{grant.id} is not fully revoked: {error}")
                continue
            said = f"Revoked {grant.id} of {grant.user}. What it shipped until now is kept."
            if not grant.login:
                said += " It can still write to Kafka: only workers with require_signatures reject that."
            output.lines([said])
        if failures:
            raise UserError("; ".join(failures))

    administer(settings, revoke)
