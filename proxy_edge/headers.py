"""Which headers, and which parts of a URL, a record keeps. All else stays out of the spool."""

import re
from collections.abc import Callable
from urllib.parse import parse_qsl, urlencode, urlsplit

from ..topics.records import LOGIN_HEADER
from .observed import Headers

KEPT_HEADERS = re.compile(
    r"""
      content-type | user-agent | originator | version | retry-after | (x-)?request-id
    | anthropic-(version|beta|ratelimit-[a-z0-9_-]+) | openai-(beta|model|version|processing-ms)
    | x-ratelimit-[a-z0-9-]+ | x-stainless-retry-count | x-claude-1p-request-class
    | x-claude-code-(session-id|(parent-)?agent-id|agent-type|prompt-id|request-class)
    | x-claude-code-(compaction|context-compacted|prev-tool-durations)
    | (session|thread)[-_]id | x-openai-(session-id|subagent)
    | x-codex-(turn-metadata|window-id|parent-thread-id|plan-type|(primary|secondary|credits)-[a-z-]+)
    """,
    re.VERBOSE,
)
KEPT_PARAMETERS = {"beta", "api-version", "model"}

SUBSCRIPTION_SIGNS = {"chatgpt-account-id": "", "authorization": "Bearer sk-ant-oat"}


def by_name(headers: Headers) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, value in headers:
        name = name.lower()
        named[name] = f"{named[name]}, {value}" if name in named else value
    return named


def kept_headers(named: dict[str, str], clean: Callable[[str], str]) -> dict[str, str]:
    kept = {name: clean(value) for name, value in named.items() if KEPT_HEADERS.fullmatch(name)}
    if any(name in named and named[name].startswith(sign) for name, sign in SUBSCRIPTION_SIGNS.items()):
        kept[LOGIN_HEADER] = "subscription"
    return kept


def kept_url(url: str) -> str:
    parts = urlsplit(url)
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] in KEPT_PARAMETERS])
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()
