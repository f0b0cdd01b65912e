"""What a cache miss cost: the call's price, less its price had it read the lost tokens from the cache."""

from collections.abc import Callable
from decimal import Decimal

from ..sinks.queries import Row
from ..sinks.queries.cache import PRICED_BY
from ..topics.rows import Call
from ..topics.settings import Settings
from .price_table import load_prices

# Lost tokens lead the input, and so do the tokens that are written to the cache, the long-lived first.
PAID_AS = ("cache_write_1h_tokens", "cache_write_5m_tokens", "input_tokens")


def pricer(settings: Settings) -> Callable[[Row], Decimal | None]:
    """For `queries.cache_misses`."""
    prices = load_prices(settings)
    blank = Call.model_construct(usage={})

    def loss(miss: Row) -> Decimal | None:
        call = blank.model_copy(update={name: miss[name] for name in (*PRICED_BY, "started_at")})
        paid, left = prices.price(call).cost_usd, miss["lost_tokens"]
        call.cache_read_tokens += left
        for name in PAID_AS:
            moved = min(left, miss[name])
            vars(call)[name] -= moved
            left -= moved
        ideal = prices.price(call).cost_usd
        return None if paid is None or ideal is None else paid - ideal

    return loss
