"""CXDB's HTTP routes. Nothing here tries again: the server would store a repeat as another turn."""

import re
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import httpx
import truststore

from ...topics.errors import UserError
from .bundle import BUNDLE_ID, ITEM_TYPE, ITEM_VERSION, bundle

T = TypeVar("T")

TIMEOUT = httpx.Timeout(20, connect=5)
REFUSALS = (400, 413, 422)  # about the request itself, so sending it again cannot help
LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")


class Outage(UserError):
    """CXDB cannot be used now. The request may or may not have been carried out."""

    def __init__(self, message: str, status: int = 0, from_cxdb: bool = False) -> None:
        super().__init__(message)
        self.status, self.from_cxdb = status, from_cxdb


class Refused(Outage):
    """CXDB will never take this item."""


class Seen(NamedTuple):
    depth: int
    turn_id: int
    item_id: str


class Client:
    def __init__(self, url: str, token: str = "") -> None:
        # Neither value is quoted, since either can hold a secret.
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or address.query:
            raise UserError("TURNLOG_CXDB_URL must be like http://127.0.0.1:9010")
        if not re.fullmatch(r"[!-~]*", token):
            raise UserError("TURNLOG_CXDB_TOKEN must be printable ASCII with no spaces")
        self.url, self._token = str(address.copy_with(userinfo=b"")).rstrip("/"), token
        self._http = httpx.Client(
            base_url=address,
            headers={"x-cxdb-client-tag": "turnlog"}
            | ({"authorization": f"Bearer {token}"} if token else {}),
            timeout=TIMEOUT,
            verify=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not LOOPBACK.fullmatch(address.host),
        )

    def close(self) -> None:
        self._http.close()

    def has_types(self) -> bool:
        try:
            return self._call("GET", f"registry/types/{ITEM_TYPE}/versions/{ITEM_VERSION}", lambda _: True)
        except Outage as error:
            if error.status == 404 and error.from_cxdb:
                return False
            raise

    def publish_types(self) -> None:
        self._call("PUT", f"registry/bundles/{BUNDLE_ID}", lambda _: None, json=bundle())

    def create(self) -> int:
        return self._call("POST", "contexts/create", lambda got: int(got["context_id"]), json={})

    def append(self, context: int, parent: int, item: dict[str, Any]) -> int:
        """Returns the new turn, which is now the head. Only a first turn has the parent 0."""
        body = {"type_id": ITEM_TYPE, "type_version": ITEM_VERSION, "parent_turn_id": parent, "data": item}
        try:
            return self._call(
                "POST", f"contexts/{context}/append", lambda got: int(got["turn_id"]), json=body
            )
        except Outage as error:
            if error.status in REFUSALS:
                raise Refused(str(error)) from None
            raise

    def tail(self, context: int, limit: int, before: int = 0) -> list[Seen]:
        """The last visible turns, oldest first. None if the context is missing, or is of other types."""

        def read(page: Any) -> list[Seen]:
            turns = page["turns"]
            return [Seen(int(t["depth"]), int(t["turn_id"]), str(t["data"].get("id"))) for t in turns]

        query = {"limit": limit, "before_turn_id": before}
        try:
            return self._call("GET", f"contexts/{context}/turns", read, params=query)
        except Outage as error:
            if error.status in (404, 424) and error.from_cxdb:
                return []
            raise

    def _call(self, method: str, path: str, read: Callable[[Any], T], **options: Any) -> T:
        # On a connection that stays open, a long reply of the bare server waits 40 ms for an acknowledgement.
        headers = {"connection": "close"} if method == "GET" and self.url.startswith("http:") else {}
        try:
            reply = self._http.request(method, f"v1/{path}", headers=headers, **options)
        except httpx.HTTPError as error:
            raise Outage(f"cannot reach CXDB at {self.url}: {error or type(error).__name__}") from None
        if not reply.is_success:
            raise self._failure(reply)
        try:
            return read(reply.json() if reply.content else None)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise Outage(f"the server at {self.url} does not answer as CXDB does") from None

    def _failure(self, reply: httpx.Response) -> Outage:
        """A proxy's own 404 must not pass for CXDB's word that a context is gone."""
        try:
            detail, from_cxdb = str(reply.json()["error"]["message"]), True
        except (ValueError, TypeError, LookupError):
            detail, from_cxdb = reply.reason_phrase, False
        if reply.status_code in (401, 403):
            detail = "check TURNLOG_CXDB_TOKEN"
        detail = detail.replace(self._token, "[token]") if self._token else detail
        message = f"CXDB at {self.url} answered {reply.status_code}: {repr(detail[:200])[1:-1]}"
        return Outage(message, reply.status_code, from_cxdb)
