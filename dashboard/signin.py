"""Who is asking. Locally a token says so; for a team, `oidc` does."""

import hmac
import ipaddress
import re
import secrets
import time
from abc import ABC, abstractmethod
from typing import NoReturn

from aiohttp import web
from yarl import URL

from .errors import Refusal

VISIT_S = 12 * 3600
MAX_VISITS = 100_000
BASE = re.compile(r"^/~[^/?]*(?=/)")  # see `Token`


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def host_of(request: web.Request, scheme: str) -> URL | None:
    """The origin that the Host header names."""
    header = request.headers.get("Host", "")
    try:
        return None if set(header) & set("@/\\?#") else URL(f"{scheme}://{header}").origin()
    except ValueError:
        return None


def view_path(request: web.Request) -> str:
    return BASE.sub("", request.path)


def local_path(request: web.Request) -> str:
    """Where to return to. With two slashes in front, a path would name another site."""
    return "/" + BASE.sub("", str(request.rel_url.without_query_params("token"))).lstrip("/\\")


class SignIn(ABC):
    """Visits live in memory: signing out ends one for good, and a restart ends all."""

    can_sign_out = False
    base = ""  # the path under which a browser has its cookie
    visit_s: float = VISIT_S

    def __init__(self, cookie: str, secure: bool = False) -> None:
        self._cookie, self._secure = "__Host-" * secure + cookie, secure
        self._visits: dict[str, tuple[str, float]] = {}

    @abstractmethod
    def serves(self, request: web.Request) -> bool:
        """Whether the Host header is the dashboard's own, which stops DNS rebinding."""

    @abstractmethod
    async def identity(self, request: web.Request) -> str:
        """Raises a refusal, or a redirect that leads to a visit."""

    def open_routes(self) -> list[web.RouteDef]:
        return []

    def _visitor(self, request: web.Request) -> str | None:
        identity, ends = self._visits.get(request.cookies.get(self._cookie, ""), (None, 0))
        return identity if time.time() < ends else None

    def _admit(self, identity: str, path: str) -> web.HTTPSeeOther:
        key, onward = secrets.token_urlsafe(32), web.HTTPSeeOther(self.base + path)
        self._visits[key] = identity, time.time() + self.visit_s
        if len(self._visits) > MAX_VISITS:
            del self._visits[next(iter(self._visits))]
        self._set_cookie(onward, self._cookie, key)
        return onward

    def _set_cookie(
        self, response: web.StreamResponse, name: str, value: str, age: int | None = None
    ) -> None:
        response.set_cookie(
            name, value, max_age=age, path=f"{self.base}/", httponly=True, secure=self._secure, samesite="Lax"
        )

    async def sign_out(self, request: web.Request) -> NoReturn:
        self._visits.pop(request.cookies.get(self._cookie, ""), None)
        raise Refusal(200, "Signed out", "Your visit has ended.", again=True)


class Token(SignIn):
    """A new token for each run.

    Browsers send a host's cookies to all its ports, where other users' servers can listen. So the cookie
    is for a path that no other server can guess, and pages link to each other by relative URLs.
    """

    visit_s = float("inf")

    def __init__(self, identity: str) -> None:
        super().__init__("turnlog")
        self.base = f"/~{secrets.token_urlsafe(12)}"
        self._identity, self.token = identity, secrets.token_urlsafe(32)

    def serves(self, request: web.Request) -> bool:
        origin = host_of(request, "http")  # any port, for the sake of a tunnel
        return origin is not None and is_loopback(origin.host)

    async def identity(self, request: web.Request) -> str:
        if self._fits(request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return self._identity
        if self._fits(request.query.get("token", "")):
            raise self._admit(self._identity, local_path(request))
        if identity := self._visitor(request):
            return identity
        raise Refusal(401, "This needs the token", "Open the address that `turnlog dashboard` printed.")

    def _fits(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), self.token.encode())
