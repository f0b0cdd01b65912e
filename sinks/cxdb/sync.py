"""Brings CXDB up to date with the stored rows: live writes, backfill and corrections alike.

The caller holds the sink's lock. There is one for all sessions, because the server takes one
request at a time, and a fork needs the context of its origin.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from .. import generations
from ..database import Database
from . import cursors, history, items, pending
from .client import Client, Outage
from .context import Context
from .cursors import Cursor, Server
from .history import Checkpoint
from .items import Parent, Row
from .source import Change, Source

FAILURES_IN_A_ROW = 3  # sessions, after which the fault is taken to be the server's

Report = Callable[[str, str, str], None]  # takes a user, a record's id and the cause of a refusal


class Sync:
    def __init__(self, client: Client, report: Report = lambda *_: None) -> None:
        self._client, self._report = client, report
        self._introduced = False
        self._lost = False  # this pass has found turns gone from the server
        self.finished = 0  # sessions, so far

    def run(self, db: Database) -> bool:
        """One pass over the sessions that are due now. False if there were none."""
        self._introduce(db)
        if not (due := pending.due(db, datetime.now(UTC))):
            return False
        trouble = None
        try:
            self._pass(db, due)
        except Outage as error:
            trouble = str(error)
            raise
        finally:
            if (known := cursors.server(db)) and known.trouble != trouble:
                cursors.note_server(db, known._replace(trouble=trouble))
        return True

    def _introduce(self, db: Database) -> None:
        """Another address may be another server, so every context is looked at."""
        if not self._introduced and not ((known := cursors.server(db)) and known.url == self._client.url):
            with db.transaction():
                db.lock(generations.LOCK)  # waits for those who write rows, and do not mark them yet
                cursors.note_server(db, Server(self._client.url, None))
                pending.mark_all(db)
        self._introduced = True

    def _pass(self, db: Database, due: list[tuple[str, str]]) -> None:
        if not self._client.has_types():  # it is new, or has lost its data
            pending.mark_all(db)
            self._client.publish_types()
        failure, in_a_row, self._lost = None, 0, False
        for user, session in due:
            work = pending.take(db, user, session, datetime.now(UTC))
            try:
                self._session(db, work)
            except Outage as error:
                failure, in_a_row = error, in_a_row + 1
                if in_a_row == FAILURES_IN_A_ROW:
                    break
            else:
                pending.finish(db, work)
                self.finished, in_a_row = self.finished + 1, 0
        if failure:
            raise failure

    def _session(self, db: Database, work: pending.Work) -> None:
        source = Source(db, work.user, work.session)
        for session, revision in source.sessions_of_launch():
            pending.mark(db, work.user, session, revision)
        threads, known = source.threads(), cursors.contexts(db, work.user, work.session)
        changes = {} if work.since is None else source.changes(threads, work.since)
        for thread in threads:
            is_due = thread["id"] in changes or thread["id"] not in known or work.recheck
            if is_due and (context := self._open(db, thread)):
                cursor = Cursor(db, work.user, thread["id"])
                have = cursor.turns(cursor.before(changes.get(thread["id"], Change())))
                after = have[0].checkpoint or Checkpoint()
                window = source.window(thread, after)
                turns = history.turns(window, after)
                # CXDB cannot delete, so nothing is sent once the session is forgotten.
                context.write(have, turns, window.whole, partial(self._report, work.user), source.is_erased)
        if work.since == pending.EVERYTHING or work.recheck:
            self._withdraw(
                db, work, {name: known[name] for name in known.keys() - {t["id"] for t in threads}}
            )

    def _withdraw(self, db: Database, work: pending.Work, gone: dict[str, int]) -> None:
        """CXDB deletes nothing. All that can be done is to end the visible history after its first turn."""
        is_erased = Source(db, work.user, work.session).is_erased() and work.settled
        for thread_id, context_id in gone.items():
            cursor = Cursor(db, work.user, thread_id)
            if (context := Context(self._client, cursor, context_id, thread_id)).reconcile():
                context.write(cursor.turns(0), [], True, partial(self._report, work.user))
            if is_erased:  # a thread that a replay lost can come back with `replay undo`
                cursor.drop()
        if is_erased:
            cursors.drop_launches(db, work.user, work.session)

    def _open(self, db: Database, thread: Row, children: tuple[str, ...] = ()) -> Context | None:
        """The thread's context, with at least its first turn. None until the session's row is stored."""
        user, session_id = thread["user_id"], thread["session_id"]
        source, cursor = Source(db, user, session_id), Cursor(db, user, thread["id"])
        if known := cursor.context():
            context = Context(self._client, cursor, known.context_id, thread["id"])
            if context.reconcile():
                return context
            if cursor.length() and not self._lost:  # other sessions will have lost theirs too
                self._lost = True
                pending.mark_all(db)
        if not (session := source.session()):
            return None
        parent, above, line = None, source.parent_of(thread), (*children, thread["id"])
        if above and above["id"] not in line and self._open(db, above, line):
            parent = Cursor(db, user, above["id"]).context()
        if children:  # its other turns are for its own pass
            pending.mark(db, user, session_id)
        start = partial(items.start, session, thread, source.first_record(thread) or session["launch_id"])
        # Created empty and not forked: after a restart, CXDB gives a fork the labels of its origin.
        context_id = self._client.create()
        cursor.begin(session_id, Parent(context_id, parent.root_id if parent else context_id))
        context = Context(self._client, cursor, context_id, thread["id"])
        context.start(start(parent), start(parent, bare=True))
        return context
