"""`turnlog analyst`."""

from argparse import ArgumentParser, Namespace

from ..sinks import analysts
from ..sinks.views import WITHOUT_TEXT
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output
from .access import tables


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["grant", "revoke"])
    parser.add_argument("role", help="a PostgreSQL role that exists")


def run(settings: Settings, args: Namespace) -> None:
    if not settings.database_url:
        raise UserError("roles are PostgreSQL's: this command needs the workers' TURNLOG_DATABASE_URL")
    with tables(settings) as db:
        getattr(analysts, args.action)(db, args.role)
    verb = "can read" if args.action == "grant" else "has lost its grant on"
    output.lines([f"{args.role} {verb} {', '.join(WITHOUT_TEXT.values())}."])
