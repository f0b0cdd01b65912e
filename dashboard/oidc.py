"""Sign-in through OpenID Connect: the code flow with state, nonce and PKCE. It needs the extra `oidc`."""

import hmac
import logging
import secrets
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import httpx2
import truststore
from aiohttp import web
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import OctKey
from yarl import URL

from ..topics.settings import Settings
from .errors import Refusal
from .signin import SignIn, host_of, local_path

CALLBACK = "/auth/callback"
ATTEMPT_S = 600
MAX_PATH = 2000  # it must fit in a cookie
PROVIDER_TIMEOUT_S = 15
PROVIDER_FAULTS = (AuthlibBaseError, httpx2.HTTPError, ValueError, KeyError)

log = logging.getLogger("turnlog.dashboard")


class Provider(AsyncOAuth2Mixin[httpx2.Response], AsyncOpenIDMixin, BaseApp[Any]):
    client_cls = AsyncOAuth2Client


class Oidc(SignIn):
    can_sign_out = True

    def __init__(self, settings: Settings, origin: URL, belongs: Callable[[str], Awaitable[bool]]) -> None:
        super().__init__("turnlog", secure=origin.scheme == "https")
        self._origin, self._belongs = origin, belongs
        self._redirect = str(origin.with_path(CALLBACK))
        self._key = OctKey.import_key(secrets.token_bytes(32))
        self._provider = Provider(
            FrameworkIntegration("turnlog"),
            client_id=settings.oidc_client_id,
            client_secret=settings.oidc_client_secret or None,
            server_metadata_url=f"{settings.oidc_issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": "openid email",
                "code_challenge_method": "S256",
                "timeout": PROVIDER_TIMEOUT_S,
                "verify": truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            },
        )

    def serves(self, request: web.Request) -> bool:
        given = host_of(request, self._origin.scheme)
        return given is not None and (given.host, given.port) == (self._origin.host, self._origin.port)

    def open_routes(self) -> list[web.RouteDef]:
        return [web.get(CALLBACK, self._callback)]

    async def identity(self, request: web.Request) -> str:
        if identity := self._visitor(request):
            return identity
        if (
            request.path.startswith("/api/")
            or request.headers.get("Sec-Fetch-Mode", "navigate") != "navigate"
        ):
            raise Refusal(401, "Sign in first", "This needs a signed-in browser's cookie.", again=True)
        try:
            attempt = await self._provider.create_authorization_url(self._redirect)
        except PROVIDER_FAULTS as error:
            raise _failed(error) from error
        # The browser keeps the attempt, so that no stranger can fill the server's memory with them.
        onward, path = web.HTTPSeeOther(attempt.pop("url")), local_path(request)
        attempt |= {"path": path if len(path) <= MAX_PATH else "/", "exp": int(time.time()) + ATTEMPT_S}
        sealed = jwt.encode({"alg": "HS256"}, attempt, self._key)
        self._set_cookie(onward, self._attempt_cookie(attempt["state"]), sealed, ATTEMPT_S)
        raise onward

    def _attempt_cookie(self, state: str) -> str:
        """One for each attempt: several tabs may sign in at once."""
        return f"{self._cookie}-{state[:8]}"

    def _attempt(self, request: web.Request) -> dict[str, Any]:
        state = request.query.get("state", "")
        try:
            sealed = request.cookies.get(self._attempt_cookie(state), "")
            attempt = jwt.decode(sealed, self._key, ["HS256"]).claims
        except (JoseError, ValueError):
            attempt = {}
        given = state.encode(errors="replace")
        if time.time() > attempt.get("exp", 0) or not hmac.compare_digest(attempt["state"].encode(), given):
            raise Refusal(400, "Sign-in failed", "It took too long, or began in another browser.", again=True)
        return attempt

    async def _callback(self, request: web.Request) -> NoReturn:
        attempt = self._attempt(request)
        if "code" not in request.query:
            cause = request.query.get("error", "no code")[:100]
            raise Refusal(403, "Sign-in failed", f"The provider answered: {cause}.", again=True)
        try:
            claims = await self._claims(request.query["code"], attempt)
        except PROVIDER_FAULTS as error:
            raise _failed(error) from error
        email = claims.get("email")
        if not isinstance(email, str) or str(claims.get("email_verified")).lower() != "true":
            raise Refusal(403, "Sign-in failed", "The provider has not verified your email address.")
        if not await self._belongs(email):
            raise Refusal(403, "Not on this team", f"Ask an admin to add {email} to the people file.")
        onward = self._admit(email, attempt["path"])
        self._set_cookie(onward, self._attempt_cookie(attempt["state"]), "", 0)
        raise onward

    async def _claims(self, code: str, attempt: dict[str, Any]) -> dict[str, Any]:
        token = await self._provider.fetch_access_token(
            self._redirect, code=code, code_verifier=attempt["code_verifier"]
        )
        if not (claims := await self._provider.parse_id_token(token, attempt["nonce"])):
            raise ValueError("the provider gave no ID token")
        if "email" in claims and "email_verified" in claims:
            return claims
        # Authlib holds the subject of this answer against the ID token's.
        return await self._provider.userinfo(token={**token, "userinfo": claims})


def _failed(error: Exception) -> Refusal:
    log.warning("sign-in failed: %r", error)
    message = "The provider could not be reached, or its answer was not valid. The dashboard's log says why."
    return Refusal(502, "Sign-in failed", message, again=True)
