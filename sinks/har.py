"""The archived exchanges as HAR 1.2, written piece by piece."""

import base64
import contextlib
import json
from collections.abc import Iterator
from datetime import datetime
from http.client import responses
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ..topics import VERSION, codec
from ..topics.bases import Bases
from ..topics.errors import BadRecord
from ..topics.records import FRAME_SEPARATOR, Exchange
from . import archive
from .database import Database
from .queries import Filter


def har(db: Database, user: str | None) -> Iterator[str]:
    creator = json.dumps({"name": "turnlog", "version": VERSION})
    yield f'{{"log": {{"version": "1.2", "creator": {creator}, "entries": ['
    for number, entry in enumerate(_entries(db, user)):
        yield ("," if number else "") + "\n" + json.dumps(entry)
    yield "\n]}}\n"


def _entries(db: Database, user: str | None) -> Iterator[dict[str, Any]]:
    where, values = Filter(user).sql()
    query = f"SELECT user_id, session_id FROM archive_sessions WHERE {where} ORDER BY first_at, 1, 2"
    for row in db.rows(query, values):
        bases = Bases()
        for filed in archive.session_records(db, row["user_id"], row["session_id"]):
            with contextlib.suppress(BadRecord):  # it is listed in dead_letters
                if entry := entry_of(bases, filed):
                    yield entry


def entry_of(bases: Bases, filed: archive.Filed) -> dict[str, Any] | None:
    """None unless it is an exchange. `bases` must have seen those that its request is stored against."""
    record, response, patch = codec.decode(filed.head, filed.payload)
    if not isinstance(record, Exchange):
        return None
    return _entry(filed.head, record, *_request(bases, filed.head, record, patch), response)


def _request(bases: Bases, head: codec.Head, exchange: Exchange, patch: bytes) -> tuple[bytes, str]:
    """The body, and why it is missing if it is."""
    try:
        body = bases.restore(head, exchange.request, patch)[0].body if exchange.request else b""
    except BadRecord as error:
        return b"", str(error)
    return body, f"body omitted: {exchange.omitted}" if exchange.omitted else ""


def _content(headers: dict[str, str], body: bytes, encoding_field: str) -> dict[str, Any]:
    content = {"mimeType": headers.get("content-type", "")}
    try:
        return content | {"text": body.decode()}
    except UnicodeDecodeError:
        return content | {"text": base64.b64encode(body).decode(), encoding_field: "base64"}


def _entry(
    head: codec.Head, exchange: Exchange, request: bytes, comment: str, response: bytes
) -> dict[str, Any]:
    def side(headers: dict[str, str]) -> dict[str, Any]:
        listed = [{"name": name, "value": value} for name, value in headers.items()]
        return {
            "httpVersion": "HTTP/1.1",
            "cookies": [],
            "headers": listed,
            "headersSize": -1,
            "bodySize": -1,
        }

    def since_start(moment: datetime) -> float:
        return max(0, (moment - exchange.started_at).total_seconds() * 1000)

    response = response.replace(FRAME_SEPARATOR, b"\n") if exchange.socket else response
    asked, answered = exchange.request_headers, exchange.response_headers
    took, wait = since_start(exchange.ended_at), since_start(exchange.first_token_at or exchange.ended_at)
    query = [{"name": name, "value": value} for name, value in parse_qsl(urlsplit(exchange.url).query)]
    return {
        "startedDateTime": exchange.started_at.isoformat(),
        "time": took,
        "request": side(asked)
        | {
            "method": exchange.method,
            "url": exchange.url,
            "queryString": query,
            "postData": _content(asked, request, "_encoding"),  # HAR 1.2 has `encoding` for responses only
        },
        "response": side(answered)
        | {
            "status": exchange.status,
            "statusText": responses.get(exchange.status, ""),
            "redirectURL": "",
            "content": {"size": len(response)} | _content(answered, response, "encoding"),
        },
        "cache": {},
        "timings": {"send": 0, "wait": wait, "receive": max(0, took - wait)},
        "comment": comment,
        "_user": head.user,
        "_session": head.session,
        "_record": head.record_id,
        "_ending": exchange.ending,
        "_socket": exchange.socket,
    }
