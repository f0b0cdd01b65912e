"""`turnlog events`: what happens in sessions, as lines or as JSON envelopes."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal

from ..sinks import feed, queries
from ..sinks.queries import Row
from ..topics.jsontext import dumps
from ..topics.settings import Settings
from . import output
from .access import tables
from .events_follow import Follower
from .main import moment

WIDTH = 120


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("session", nargs="?", help="an id, its start, or `latest`; default: every session")
    parser.add_argument("-f", "--follow", action="store_true", help="go on, until that session's writer ends")
    parser.add_argument("--json", action="store_true", help="print an envelope of JSON on each line")
    parser.add_argument("--user", help="only this user's sessions")
    parser.add_argument("--since", type=moment, metavar="TIME", help="an ISO date or time; UTC by default")


def run(settings: Settings, args: Namespace) -> None:
    def show(envelopes: Iterable[Row]) -> None:
        if args.json:
            output.json_lines(envelopes)
        else:
            output.lines(line(each, args.session is None) for each in envelopes)

    began = datetime.now(UTC)
    with tables(settings) as db:
        one = None if args.session is None else queries.find_session(db, args.session, args.user)
        if args.follow and one:
            Follower(settings, db, show).one(one, args.since)
        elif args.follow:
            Follower(settings, db, show).all(args.user, args.since or began)
        else:
            for user, name in [(one["user_id"], one["id"])] if one else feed.all_sessions(db, args.user):
                source = feed.Feed(user, name, args.since)
                if session := source.session(db):
                    show(source.news(db, session))


def line(envelope: Row, with_session: bool) -> str:
    kind, payload = envelope["type"], envelope["payload"]
    if kind.startswith("item."):
        about = f"{payload.get('name') or ''} {payload.get('text', '')}"
    elif kind == "call":
        cost = "unpriced" if payload["cost_usd"] is None else output.money(Decimal(payload["cost_usd"]))
        about = ", ".join(filter(None, (cost, payload["model"], payload["purpose"], payload["status"])))
    else:
        facts = {name: value for name, value in payload.items() if not name.endswith("id")}
        about = " ".join(f"{name}={it if isinstance(it, str) else dumps(it)}" for name, it in facts.items())
    start = [f"{envelope['at']:%Y-%m-%d %H:%M:%S}", *[envelope["session_id"]] * with_session]
    return "  ".join([*start, kind.ljust(20), output.shortened(about, WIDTH)])
