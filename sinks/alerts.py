"""Tells a webhook, once for each budget and period, that the budget is spent.

An alert is a row first. Whoever moves its `due_at` on may post it, so one of many workers does, and
after a failure or a crash it falls due again. No lock is held while the webhook is called.
"""

import html
import json
import logging
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

from ..topics.errors import UserError
from ..topics.settings import Settings
from .database import Database
from .queries import Row
from .queries.budgets import Budgets

TIMEOUT_S = 5
FIRST_WAIT, LAST_WAIT = timedelta(minutes=1), timedelta(hours=1)
LATE = timedelta(hours=6)  # a period is still watched for this long, as laptops ship late


class Alerts:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.budget_webhook
        try:
            address = urlsplit(self._url)
            is_web = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            is_web = False
        if not is_web:  # the URL is a secret, so no message quotes it
            raise UserError("the setting budget_webhook must be an http:// or https:// URL")
        self._budgets = Budgets(settings)

    def note(self, db: Database, now: datetime) -> None:
        """Makes an alert for each budget that is spent and has none."""
        rows = [row for at in (now - LATE, now) for row in self._budgets.standing(db, at)]
        spent = {row["id"]: row for row in rows if row["cost_usd"] >= row["limit_usd"]}
        query = (
            "INSERT INTO alerts (id, message, attempts, due_at) VALUES (?, ?, 0, ?) ON CONFLICT DO NOTHING"
        )
        db.many(query, [(key, self._message(spent[key]), now) for key in sorted(spent)])

    def post(self, alert: Row) -> str | None:
        """What went wrong, if anything."""
        import ssl

        import httpx
        import truststore

        logging.getLogger("httpx").setLevel(logging.WARNING)  # it would log the URL
        headers = {"content-type": "application/json", "idempotency-key": alert["id"]}
        try:
            trust = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            with httpx.stream(
                "POST", self._url, content=alert["message"], headers=headers, verify=trust, timeout=TIMEOUT_S
            ) as reply:
                return None if reply.is_success else f"HTTP {reply.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            return type(error).__name__

    def deliver(self, db: Database) -> None:
        """All that are due, up to the first failure."""
        while alert := claim(db):
            settle(db, alert, trouble := self.post(alert))
            if trouble:
                return

    def _message(self, row: Row) -> str:
        text = (
            f"turnlog: {row['scope']} {row['name']} has spent {'at least ' * row['lower_bound']}"
            f"${row['cost_usd']:,.2f} of ${row['limit_usd']:,.2f}"
            f" in the {row['period']} from {row['period_start']}."
        )
        # Chat services read <...> as a link or a mention.
        about = {"text": html.escape(text, quote=False), "time_zone": str(self._budgets.zone)}
        return json.dumps(about | row, default=float)


def claim(db: Database) -> Row | None:
    """An alert that is due, and now is the caller's to post."""
    now = datetime.now(UTC)
    waiting = "SELECT * FROM alerts WHERE sent_at IS NULL AND due_at <= ? ORDER BY due_at, id LIMIT 1"
    take = "UPDATE alerts SET attempts = attempts + 1, due_at = ? WHERE id = ? AND attempts = ? RETURNING id"
    while found := db.rows(waiting, [now]):
        [alert] = found
        wait = min(FIRST_WAIT * 2 ** min(alert["attempts"], 10), LAST_WAIT)
        if db.rows(take, [now + wait, alert["id"], alert["attempts"]]):
            return alert
    return None


def settle(db: Database, alert: Row, trouble: str | None) -> None:
    if trouble:
        db.rows("UPDATE alerts SET trouble = ? WHERE id = ?", [trouble, alert["id"]])
    else:
        query = "UPDATE alerts SET sent_at = ?, message = NULL, trouble = NULL WHERE id = ?"
        db.rows(query, [datetime.now(UTC), alert["id"]])


def state(db: Database, alert_id: str) -> Row:
    """`alert` is sent, waiting or None, and `trouble` is why the last attempt failed."""
    for row in db.rows("SELECT sent_at, trouble FROM alerts WHERE id = ?", [alert_id]):
        return {"alert": "sent" if row["sent_at"] else "waiting", "trouble": row["trouble"]}
    return {"alert": None, "trouble": None}


def watch_embedded(settings: Settings, db: Database, has_new_rows: bool) -> None:
    """An alert that failed is tried again even if nothing is new."""
    alerts = Alerts(settings)
    if has_new_rows:
        alerts.note(db, datetime.now(UTC))
    alerts.deliver(db)
