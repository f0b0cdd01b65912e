"""`turnlog forget`."""

import sys
import time
from argparse import Namespace
from datetime import UTC, datetime

from ..proxy_edge.privacy import Privacy
from ..sinks import erasure, folds, queries
from ..sinks.cxdb import cursors
from ..sinks.database import Database
from ..topics.errors import UserError
from ..topics.records import Forget
from ..topics.settings import Settings
from . import output
from .access import changing_tables, enqueue, hand_on, order, update_cxdb
from .output import plural, safe

WAIT_S = 60


def forget(settings: Settings, args: Namespace) -> None:
    now, whole_user = datetime.now(UTC), args.what == "user"
    with changing_tables(settings) as db:
        if whole_user:
            user, sessions = args.name, erasure.sessions_of(db, args.name)
            if not sessions:
                raise UserError(f"nothing is recorded for the user {user!r}")
        else:
            user, sessions = _one_session(db, args.name, args.user)
        what = f"all that is recorded for {user}" if whole_user else f"session {sessions[0]} of {user}"
        _confirm(what, args.yes)
        forks = folds.heirs(db, user, sessions)
        contexts = sorted(each for name in sessions for each in cursors.contexts(db, user, name).values())
        if user == settings.user:
            for session in sessions:
                Privacy(settings).withhold(session)
        names = ["*"] if whole_user else sessions
        enqueue(settings, [(user, order(Forget(whole_user=whole_user), user, name, now)) for name in names])
        hand_on(settings)
        deadline = time.monotonic() + WAIT_S
        while not erasure.is_banned(db, user, erasure.EVERY_SESSION if whole_user else sessions[-1], now):
            if time.monotonic() > deadline:
                raise UserError("the order is in Kafka, and no worker has carried it out yet")
            time.sleep(0.1)
    notes = [f"Forgot {what}."]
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
    if contexts:
        update_cxdb(settings)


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
