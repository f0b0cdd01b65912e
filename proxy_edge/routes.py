"""Which upstream a request goes to, and whether it is a model exchange.

A child gets one base URL per upstream, told apart by a path prefix. A request without a prefix
(`turnlog edge`) is placed by its path and headers. No request can name an upstream of its own.
"""

import json
from collections.abc import Container, Mapping
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from ..topics.errors import UserError

HOST = "127.0.0.1"
LOOPBACK_NAMES = (HOST, "localhost", "::1")
# For a launch inside this one: each base URL of this edge, and the setting that it replaced.
REPLACED = "TURNLOG_REPLACED_URLS"
# Without this, Claude Code takes the edge for a gateway, and drops features that Anthropic serves.
FIRST_PARTY = "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL"
OWN_FIRST_PARTY = "TURNLOG_SET_FIRST_PARTY"  # for a launch inside this one: the user did not set it


class Upstream(NamedTuple):
    url: str
    chatgpt_url: str  # for requests of a ChatGPT login


class Provider(NamedTuple):
    version: str  # what its SDKs expect at the end of a base URL
    default: Upstream
    variables: tuple[str, ...]  # the one that its own SDKs read, then other tools' aliases


OPENAI = Upstream("https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex")
PROVIDERS = {
    "anthropic": Provider(
        "",
        Upstream("https://api.anthropic.com", "https://api.anthropic.com"),
        (
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_API_URL",
            "ANTHROPIC_API_BASE",
            "CLAUDE_BASE_URL",
            "CLAUDE_API_BASE",
            "CLAUDE_CODE_BASE_URL",
        ),
    ),
    "openai": Provider("/v1", OPENAI, ("OPENAI_BASE_URL", "OPENAI_API_BASE")),
}
ANTHROPIC_HEADERS = ("anthropic-version", "x-api-key")
ANTHROPIC_PATHS = ("/v1/messages", "/api/")
MODEL_POSTS = ("/messages", "/responses", "/responses/compact", "/chat/completions")
MODEL_SOCKETS = ("/responses", "/realtime")


class Routes:
    """The upstreams of the edge on `port`, starting from those that `environ` configures."""

    def __init__(self, port: int, environ: Mapping[str, str]) -> None:
        self.port = port
        self.origin = f"http://{HOST}:{port}"
        self._upstreams: dict[str, Upstream] = {}
        self._replaced = _replaced(environ)
        self.base_urls: dict[str, str] = {}
        self.configured: set[str] = set()  # the variables that had a value of their own
        environ = without_edge(environ)
        for name, provider in PROVIDERS.items():
            configured = {v: url for v in provider.variables if (url := environ.get(v, "").strip())}
            self.configured.update(configured)
            main = configured.get(source := provider.variables[0], "")
            shared = self.add(f"/{name}{provider.version}", main, source, provider.default)
            self.base_urls |= dict.fromkeys(provider.variables, shared)
            for variable, url in configured.items():
                if url != main:
                    prefix = f"/{variable.lower()}{provider.version}"
                    self.base_urls[variable] = self.add(prefix, url, variable, provider.default)

    def add(self, prefix: str, configured: str, source: str, default: Upstream) -> str:
        """Serves an upstream below `prefix`, and returns the base URL that leads there."""
        if configured := self._replaced.get(configured, configured):
            self._check(configured, source)
        self._upstreams[prefix] = Upstream(configured, configured) if configured else default
        self._replaced[self.origin + prefix] = configured
        return self.origin + prefix

    def variables(self) -> dict[str, str]:
        """What a child's environment needs to reach the edge."""
        return self.base_urls | {REPLACED: json.dumps(self._replaced)}

    def upstream(self, prefix: str) -> Upstream:
        return self._upstreams[prefix]

    def lone_alias(self, provider: Provider) -> str | None:
        """An alias that is set while the provider's own variable is not."""
        first = next((variable for variable in provider.variables if variable in self.configured), None)
        return None if first == provider.variables[0] else first

    def url(self, target: str, headers: Container[str]) -> str:
        """Where a request goes, given its raw path and query and the names of its headers."""
        path, mark, query = target.partition("?")
        _, base, path = self._place(path, headers)
        base, _, own_query = base.partition("?")
        if own_query:
            mark, query = "?", f"{own_query}&{query}" if query else own_query
        return base.rstrip("/") + path + mark + query

    def location(self, location: str, target: str, headers: Container[str]) -> str:
        """What a redirect of that request must say for the client to end up in the same place."""
        prefix, base, _ = self._place(target.partition("?")[0], headers)
        try:
            absolute = urljoin(_without_login(self.url(target, headers)), location)
            wanted, served = urlsplit(absolute), urlsplit(base)
            root = served.path.rstrip("/")
            if _origin(absolute) != _origin(base) or not f"{wanted.path}/".startswith(f"{root}/"):
                return absolute  # a relative one would be resolved against the edge
        except ValueError:
            return location
        own = served.query.split("&")  # `url` adds these again
        query = "&".join(pair for pair in wanted.query.split("&") if pair not in own)
        path = prefix + wanted.path.removeprefix(root)
        return wanted._replace(scheme="", netloc="", path=path, query=query).geturl()

    def _place(self, path: str, headers: Container[str]) -> tuple[str, str, str]:
        """The prefix that serves a path, its upstream's base URL, and the rest of the path."""
        prefix = next((p for p in self._upstreams if f"{path}/".startswith(f"{p}/")), None)
        if prefix:
            path = path.removeprefix(prefix)
        elif path == "/" or path.startswith(ANTHROPIC_PATHS) or any(h in headers for h in ANTHROPIC_HEADERS):
            prefix = "/anthropic"
        else:
            prefix, path = "/openai/v1", path[3:] if path.startswith("/v1/") else path
        upstream = self._upstreams[prefix]
        return prefix, upstream.chatgpt_url if "chatgpt-account-id" in headers else upstream.url, path

    def _check(self, url: str, source: str) -> None:
        # The messages leave the URL out, because it may hold a password.
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            raise UserError(f"{source} is not a valid URL") from None
        if parts.scheme not in ("http", "https") or not host:
            raise UserError(f"{source} must be a URL that starts with http:// or https://")
        if host in LOOPBACK_NAMES and port == self.port:
            raise UserError(f"{source} points at this edge itself; unset it, or set it to the provider")


def is_model_exchange(method: str, url: str, *, socket: bool) -> bool:
    path = url.partition("?")[0].rstrip("/")
    return path.endswith(MODEL_SOCKETS) if socket else method == "POST" and path.endswith(MODEL_POSTS)


def without_edge(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment with the base URLs that it had before an outer launch replaced them."""
    replaced = _replaced(environ)
    restored = dict(environ)
    if restored.pop(OWN_FIRST_PARTY, None):
        restored.pop(FIRST_PARTY, None)
    for provider in PROVIDERS.values():
        for variable in provider.variables:
            if restored.get(variable) in replaced and (url := replaced[restored.pop(variable)]):
                restored[variable] = url
    return restored


def is_anthropic(url: str) -> bool:
    return _origin(url) == _origin(PROVIDERS["anthropic"].default.url) and not urlsplit(url).path.strip("/")


def _origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _replaced(environ: Mapping[str, str]) -> dict[str, str]:
    try:
        return {str(edge): str(url) for edge, url in json.loads(environ.get(REPLACED, "{}")).items()}
    except (ValueError, AttributeError):
        return {}
