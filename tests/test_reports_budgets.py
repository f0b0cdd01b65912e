"""Budgets, and their alerts to a webhook on loopback."""

import asyncio
import json
import logging
import sys
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fake_provider import FakeProvider, Reply
from harness import wait_for
from reporting import KINDS, call, run, store_of

from turnlog.agents.reporting import Reporting
from turnlog.sinks import alerts
from turnlog.sinks.queries.budgets import Budgets
from turnlog.topics.settings import Settings

BUDGETS = """budgets = [
    { user = "*", usd = 5 },
    { user = "ada", usd = 100 },
    { team = "payments", usd = 10.5 },
    { repository = "<!channel>", usd = 1, period = "week" },
]"""
PEOPLE = '["ada@example.com"]\naliases = ["ada"]\nteam = "payments"'
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            assert self.headers["idempotency-key"] == body["id"]
            (server.taken if server.status == 204 else server.refused).append(body)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.taken, server.refused = 204, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/the-secret"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(params=KINDS)
def store(request, tmp_path):
    (tmp_path / "people.toml").write_text(PEOPLE)
    (tmp_path / "config.toml").write_text(BUDGETS)
    with store_of(request, tmp_path) as store:
        yield store


def check(store, hook):
    """As three workers that start at once would, or as a laptop with new rows."""
    settings = Settings(store.variables | {"TURNLOG_BUDGET_WEBHOOK": hook.url})

    async def work():
        await asyncio.gather(*(Reporting(settings).once() for _ in range(3)))

    asyncio.run(work()) if store.url else alerts.watch_embedded(settings, store.db, True)


def test_each_budget_alerts_once_and_a_failure_is_tried_again(store, hook, caplog):
    caplog.set_level(logging.INFO)
    now = datetime.now(UTC)
    store.write(
        call("10.4999999999", now, user_id="ada"), call("4", now, user_id="bob"), call("99", LONG_AGO)
    )
    check(store, hook)
    assert hook.taken == []
    store.write(call("0.0000000001", now, user_id="ada@example.com"))
    hook.status = 500
    check(store, hook)
    hook.status = 204
    check(store, hook)  # too soon
    assert (len(hook.refused), hook.taken) == (1, [])
    assert store("budgets").lines[3].endswith("$10.5000 $10.5000 100% waiting: HTTP 500")
    store.db.rows("UPDATE alerts SET due_at = ?", [LONG_AGO])
    store.write(call("1", now, user_id="bob", repository="<!channel>", source="transcript"))
    for _ in range(2):
        check(store, hook)
        store.db.rows("UPDATE alerts SET due_at = ?", [LONG_AGO])
    assert sorted((a["name"], a["cost_usd"], a["limit_usd"], a["lower_bound"]) for a in hook.taken) == [
        ("<!channel>", 1, 1, True),
        ("bob", 5, 5, True),
        ("payments", 10.5, 10.5, False),
    ]
    assert not any("<" in alert["text"] for alert in hook.taken)
    assert [row["alert"] for row in store("budgets", "--json").rows] == ["sent", None, "sent", "sent"]
    assert "the-secret" not in caplog.text + str(store.db.rows("SELECT * FROM alerts"))


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_wrong_edit_of_the_people_file_silences_no_budget(store, hook, caplog):
    worker = Reporting(Settings(store.variables | {"TURNLOG_BUDGET_WEBHOOK": hook.url}))
    (store.home / "people.toml").write_text(PEOPLE.replace("payments", "renamed"))
    store.write(call("5", datetime.now(UTC), user_id="bob"))
    asyncio.run(worker.once())
    assert [alert["name"] for alert in hook.taken] == ["bob"]
    assert "no team 'payments'" in caplog.text


def test_periods_are_local_and_each_has_its_own_alert(store):
    budgets = Budgets(Settings(store.variables | {"TURNLOG_TIME_ZONE": "Asia/Kolkata"}))
    times = [datetime(2026, 5, 31, 18, minute, tzinfo=UTC) for minute in (29, 30)]  # a Sunday's end, there
    store.write(
        *(
            call(cost, at, user_id="ada", repository="<!channel>")
            for cost, at in zip("12", times, strict=True)
        )
    )
    rows = [row for at in times for row in budgets.standing(store.db, at) if row["scope"] != "user"]
    spent = [("2026-05-01", 1), ("2026-05-25", 1), ("2026-06-01", 2), ("2026-06-01", 2)]
    assert [(row["period_start"], row["cost_usd"]) for row in rows] == spent
    assert len({row["id"] for row in rows}) == 4
    (store.home / "people.toml").unlink()
    assert store("budgets").refuses("budget 3: there is no team 'payments'")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "has no [[budgets]]"),
        ("budgets = [{ usd = 1 }]", "give one of user, team, repository"),
        ('budgets = [{ user = "a", usd = "1" }]', "usd must be a number above 0"),
        ('budgets = [{ user = "a", usd = nan }]', "usd must be a number above 0"),
        ('budgets = [{ user = "a", usd = 1, period = "year" }]', "period must be one of"),
        ('budgets = [{ user = "a", limit = 1 }]', "unknown key 'limit'"),
        ('budgets = [{ user = "a", usd = 1 }]\nbudget_webhook = "the-secret"', "must be an http"),
    ],
)
def test_a_wrong_budget_is_explained(tmp_path, config, message):
    (tmp_path / "config.toml").write_text(config)
    done = run("budgets", TURNLOG_HOME=str(tmp_path))
    assert done.refuses(message)
    assert "the-secret" not in done.err


CLIENT = """import os, urllib.request as web
body = b'{"model": "claude-sonnet-4-6", "stream":true,"messages": [{"role": "user", "content": "Private."}]}'
web.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body).read()"""


def test_a_launch_alerts_with_no_further_command(embedded, hook):
    embedded.home.mkdir()
    (embedded.home / "config.toml").write_text('[[budgets]]\nuser = "*"\nusd = 0.000001')
    with FakeProvider([Reply("Private.")]) as provider:
        variables = {"ANTHROPIC_BASE_URL": provider.url, "TURNLOG_BUDGET_WEBHOOK": hook.url}
        embedded.run("run", "--", sys.executable, "-c", CLIENT, env=variables)
    (alert,) = wait_for(lambda: hook.taken, "the alert")
    assert alert["name"] == embedded.user
    assert "Private" not in str(alert)
