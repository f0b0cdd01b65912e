"""`turnlog forget`."""

import re
import sys
import time
from argparse import Namespace
from datetime import UTC, datetime

from ..proxy_edge import membership
from ..proxy_edge.privacy import Privacy
from ..proxy_edge.spool import Spool
from ..sinks import erasure, folds, queries
from ..sinks.cxdb import cursors
from ..sinks.database import Database
from ..topics.errors import UserError
from ..topics.records import Forget
from ..topics.settings import Settings
from . import output
from .access import changing_tables, enqueue, hand_on, is_local, order, ship, update_cxdb
from .output import plural, safe

WAIT_S = 60
WHOLE_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def forget(settings: Settings, args: Namespace) -> None:
    whole_user = args.what == "user"
    # A joined home erases its own copy, and orders the team to do the same.
    member = membership.read(settings.home) if settings.kafka and is_local(settings) else None
    own, user = member and member.local_user, args.name if whole_user else args.user
    user = own if own and user == settings.user else user
    with changing_tables(settings) as db:
        if whole_user:
            if not (sessions := erasure.sessions_of(db, user)) and user != own:
                advice = f"; this home speaks only for {settings.user}" if own else ""
                raise UserError(f"nothing is recorded for the user {user!r}{advice}")
        elif own and user in (own, None) and _is_elsewhere(db, args.name):
            user, sessions = own, [args.name]
            output.lines(["This machine has no such session, so the id cannot be checked."])
        else:
            user, sessions = _one_session(db, args.name, user)
        for_team = bool(own) and (user == own or not whole_user)
        who = settings.user if for_team else user
        what = f"all that is recorded for {who}" if whole_user else f"session {sessions[0]} of {who}"
        _confirm(what + ", here and in the team," * for_team, args.yes)
        forks = folds.heirs(db, user, sessions)
        contexts = sorted(each for name in sessions for each in cursors.contexts(db, user, name).values())
        if who == settings.user:
            for session in sessions:
                Privacy(settings).withhold(session)
        names = ["*"] if whole_user else sessions
        now, record = datetime.now(UTC), Forget(whole_user=whole_user)
        if whole_user and settings.database_url:
            record.ahead = erasure.begun_after(db, user, now)
        if for_team:  # first: once the session is gone here, this command could not be repeated
            with Spool(settings, "team") as spool:
                spool.withdraw(set(sessions))  # Kafka would keep them until its retention ends
                spool.append(who, [each for name in names for each in order(record, who, name, now)], True)
        enqueue(settings, [(user, order(record, user, name, now)) for name in names])
        hand_on(settings)
        deadline = time.monotonic() + WAIT_S
        while not erasure.is_banned(db, user, erasure.EVERY_SESSION if whole_user else sessions[-1], now):
            if time.monotonic() > deadline:
                raise UserError("the order is in Kafka, and no worker has carried it out yet")
            time.sleep(0.1)
    notes = [f"Forgot {what}{' on this machine' * for_team}."]
    if forks:
        notes += [f"Its text is still in {plural(len(forks), 'fork')}, which you can forget too:"]
        notes += [f"  {fork}" for fork in forks]
    if settings.kafka:
        notes += [
            "Kafka keeps its copies until the topics' retention ends, and database backups keep theirs."
        ]
    if contexts:
        notes += [
            f"CXDB cannot delete. Until its data folder is removed, it keeps all of these contexts:"
            f" {', '.join(map(str, contexts))}.",
            "Once the sink has run, they show only their titles and labels."
            " The other turns can still be read by their ids.",
        ]
    output.lines(notes)
    if for_team and (delay := ship(settings)):
        output.lines([f"The order to the team waits in the spool, and ships in the background: {delay}"])
    elif for_team:
        output.lines(["The team's broker has the order, and its workers carry it out."])
    if contexts:
        update_cxdb(settings)


def _is_elsewhere(db: Database, name: str) -> bool:
    """The team can have a session from another laptop, or one that has expired here."""
    known = "SELECT 1 FROM archive_sessions WHERE session_id = ?"
    return bool(WHOLE_ID.fullmatch(name)) and not db.rows(known, [name])


def _one_session(db: Database, name: str, user: str | None) -> tuple[str, list[str]]:
    """With the hidden thread that titled it, which quotes its first prompt."""
    where, values = queries.Filter(user).sql()
    # A session that has no row, because it only warmed up or could not be read, goes by its whole id.
    rowless = f"""SELECT user_id FROM archive_sessions a WHERE {where} AND session_id = ?
        AND NOT EXISTS (SELECT 1 FROM sessions s WHERE s.user_id = a.user_id AND s.id = a.session_id)"""
    if len(owners := db.rows(rowless, [*values, name])) == 1:
        return owners[0]["user_id"], [name]
    session = queries.find_session(db, name, user)
    return session["user_id"], list(dict.fromkeys(filter(None, (session["id"], session["title_session_id"]))))


def _confirm(what: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise UserError(f"this would erase {what} for good; add --yes")
    print(safe(f"Erase {what} for good? [y/N] "), end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UserError("nothing was erased")
