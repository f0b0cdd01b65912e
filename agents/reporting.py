"""What a worker does for reports: it sums sessions, and watches the budgets."""

import asyncio
import logging
from datetime import UTC, datetime
from functools import partial

import psycopg

from ..sinks import alerts
from ..sinks.queries import sums
from ..topics.errors import UserError
from ..topics.settings import Settings
from .connection import Connection

EVERY_S = 30

log = logging.getLogger("turnlog.worker")


class Reporting:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._connection = settings, Connection(settings.database_url)
        # A wrong budget stops a worker at its start, and never later.
        self._watch = alerts.Alerts(settings) if settings.budget_webhook else None

    async def run(self) -> None:
        while True:
            await self.once()
            await asyncio.sleep(EVERY_S)

    async def once(self) -> None:
        for user, sessions in await self._connection.transact(sums.due):
            try:
                await self._connection.transact(partial(sums.add_up, user=user, sessions=sessions))
            except psycopg.DataError as error:  # absurd token counts must not stop capture
                log.warning("cannot sum %s's sessions: %s", user, error)
        if not self._watch:
            return
        try:
            self._watch = alerts.Alerts(self._settings)  # anew, as the mapping file can change
        except UserError as error:
            log.warning("the budgets are checked with the people file as it was before: %s", error)
        try:
            await self._alert(self._watch)
        except (UserError, psycopg.DataError) as error:
            log.warning("cannot check the budgets: %s", error)

    async def _alert(self, watch: alerts.Alerts) -> None:
        await self._connection.transact(lambda db: watch.note(db, datetime.now(UTC)))
        while alert := await self._connection.transact(alerts.claim):
            trouble = await asyncio.to_thread(watch.post, alert)
            await self._connection.transact(partial(alerts.settle, alert=alert, trouble=trouble))
            if trouble:
                log.warning("the budget webhook failed (%s); the alert will be sent again", trouble)
                return
