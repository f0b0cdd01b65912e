"""Feeds made-up exchanges to the real capture and the real stages, with no process and no socket."""

import json

from turnlog.agents import embedded
from turnlog.agents.price_table import load_prices
from turnlog.proxy_edge.capture import Capture
from turnlog.proxy_edge.observed import Observed
from turnlog.proxy_edge.plain import Reader
from turnlog.proxy_edge.redact import Redactor
from turnlog.sinks import queries
from turnlog.sinks.database import SQLite
from turnlog.topics.records import Provenance
from turnlog.topics.settings import Settings

USER = "dev@example.com"
START = 1_798_880_000.0  # 2027-01-02
MESSAGES_URL = "https://api.anthropic.com/v1/messages"
RESPONSES_URL = "https://api.openai.com/v1/responses"
CHAT_URL = "https://api.openai.com/v1/chat/completions"
PRICES = load_prices(Settings({"TURNLOG_HOME": "no such folder"}))


def as_bytes(value):
    return value if isinstance(value, bytes) else json.dumps(value, separators=(",", ":")).encode()


def sse(events):
    return b"".join(b"data: %b\n\n" % as_bytes(event) for event in events)


class Tape:
    """One user's raw messages, in the order that they were spooled."""

    def __init__(self, user=USER, **provenance):
        self.user, self.messages, self.now, self.launches = user, [], START, 0
        self.relaunch(**provenance)

    def relaunch(self, **provenance):
        self.launches += 1
        launch_id = f"launch-{self.launches}"
        self.provenance = Provenance(
            launch_id=launch_id, **{"host": "box", "directory": "/shop"} | provenance
        )
        self.capture, self.reader = Capture(self.user, launch_id, Redactor()), Reader(launch_id)

    def record(self, seen):
        """The messages of one exchange. No gate stands before them."""
        return self.capture.plain(self.reader.read(seen), self.provenance)

    def exchange(self, url, request, response, headers=(), response_headers=(), **facts):
        """`response` is a body, or a list of events: SSE, or frames if `socket` is given."""
        if not isinstance(response, list):
            pieces = [as_bytes(response)]
        else:
            pieces = [as_bytes(event) if facts.get("socket") else sse([event]) for event in response]
        seen = Observed(
            method="POST",
            url=url,
            request_headers=list(dict(headers).items()),
            started=self.now,
            request=[as_bytes(request)] if request is not None else [],
            response_headers=list(dict(response_headers).items()),
            response=[(self.now + number / 1000, piece) for number, piece in enumerate(pieces, 1)],
            ended=self.now + 1,
            **{"status": 200} | facts,
        )
        self.now += 2
        self.messages += self.record(seen)

    def fold(self):
        return fold([self.messages])


class Tables:
    """Each table is an attribute: a list of rows, in export order."""

    def __init__(self, db):
        self.db = db

    def __getattr__(self, table):
        return list(queries.export(self.db, table, None))

    def texts(self, *kinds):
        return [item["text"] for item in self.items if item["kind"] in kinds]

    def all(self):
        return {table: getattr(self, table) for table in queries.EXPORT_ORDER}


def fold(batches, pipeline=None, db=None):
    db = db or SQLite(":memory:")
    db.migrate()
    embedded.run(db, PRICES, batches, pipeline)
    return Tables(db)
