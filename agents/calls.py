"""Describes one exchange as a call. The response alone is enough for its cost."""

import re
from datetime import datetime, timedelta

from ..topics.codec import Head
from ..topics.jsontext import pruned
from ..topics.records import LOGIN_HEADER, Exchange
from ..topics.rows import Call
from .ids import row_id, unique
from .preambles import Preambles
from .tree import Place
from .wire.events import events
from .wire.model import Drift, Family, Response

FREE_DEPTH = 8  # of the JSON that a row copies from the provider
RATE_LIMIT_HEADER = re.compile(
    r"(anthropic|x)-ratelimit-|x-codex-(plan-type|primary|secondary|credits)|retry-after"
)


def read_response(family: Family, exchange: Exchange, body: bytes, drift: Drift) -> Response:
    response = family.read_response(events(body, drift), drift)
    if exchange.status >= 300 or exchange.status == 0:
        response.error = response.error or body[:300].decode(errors="replace").replace("\0", "") or None
    if exchange.status >= 300 or (exchange.status == 0 and exchange.ending != "client_abort"):
        response.status = "failed"
    elif response.status == "broken" and exchange.ending == "client_abort":
        response.status = "interrupted"
    return response


def call_id(user: str, name: str) -> str:
    return row_id(user, "call", name)


def describe(head: Head, exchange: Exchange, family: Family, response: Response) -> Call:
    limits = {
        name: value for name, value in exchange.response_headers.items() if RATE_LIMIT_HEADER.match(name)
    }
    wrote = response.blocks or response.tokens.output_tokens  # an error is no token
    first_token_at = exchange.first_token_at if wrote else None
    return Call(
        user_id=head.user,
        id=call_id(head.user, unique(response.id) or head.record_id),
        session_id=head.session,
        record_id=head.record_id,
        response_id=response.id,
        family=family.NAME,
        upstream=exchange.url.partition("?")[0],
        model=response.model,
        status=response.status,
        http_status=exchange.status,
        stop_reason=response.stop_reason,
        error=response.error,
        started_at=exchange.started_at,
        duration_ms=milliseconds(exchange.started_at, exchange.ended_at),
        first_token_ms=first_token_at and milliseconds(exchange.started_at, first_token_at),
        usage=pruned(response.usage, FREE_DEPTH),
        steps=response.steps,
        service_tier=response.service_tier,
        speed=response.speed,
        region=response.region,
        subscription=exchange.request_headers.get(LOGIN_HEADER) == "subscription",
        rate_limits=limits | pruned(response.rate_limits, FREE_DEPTH),
        **vars(response.tokens),
    )


def split_context(call: Call, preambles: Preambles, read: Place) -> None:
    """Shares the reported input among the system prompt, the tools and the messages, by their sizes."""
    call.system_id, call.tools_id, call.last_input_id = (
        preambles.system.id,
        preambles.tools.id,
        read.last.item_id,
    )
    reported = (
        call.input_tokens + call.cache_read_tokens + call.cache_write_5m_tokens + call.cache_write_1h_tokens
    )
    if call.usage and (whole := preambles.system.size + preambles.tools.size + read.size):
        call.system_tokens = reported * preambles.system.size // whole
        call.tools_tokens = reported * preambles.tools.size // whole
        call.message_tokens = reported - call.system_tokens - call.tools_tokens


def milliseconds(start: datetime, end: datetime) -> int:
    return max(0, (end - start) // timedelta(milliseconds=1))
