"""Cache misses, with their cause and what they cost."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from decimal import Decimal

from ..database import Database
from . import sums
from .filters import Filter, Row

SHORT_LIFE, LONG_LIFE = timedelta(minutes=5), timedelta(hours=1)
PRICED_BY = """family upstream model status input_tokens output_tokens cache_read_tokens cache_write_5m_tokens
    cache_write_1h_tokens service_tier speed region""".split()
SHOWN = "user_id id session_id thread_id response_id started_at model system_id tools_id subscription".split()
COMPARED = "started_at model system_id tools_id purpose".split()


def _changed(miss: Row, name: str) -> bool:
    now, before = miss[name], miss[f"previous_{name}"]
    return now != before and None not in (now, before)


def _outlived(miss: Row) -> bool:
    return miss["idle_s"] > (LONG_LIFE if miss["long_lived"] else SHORT_LIFE).total_seconds()


# The first that fits. Only Anthropic's cache has a fixed life, so elsewhere expiry is the last guess.
RULES: tuple[tuple[str, Callable[[Row], bool]], ...] = (
    ("model", lambda miss: _changed(miss, "model")),
    ("compaction", lambda miss: miss["previous_purpose"] == "compaction" or miss["summarized"]),
    ("expiry", lambda miss: miss["family"] == "anthropic" and _outlived(miss)),
    ("compaction", lambda miss: miss["purpose"] == "compaction"),
    ("tools", lambda miss: _changed(miss, "tools_id")),
    ("system", lambda miss: _changed(miss, "system_id")),
    ("expiry", _outlived),
    ("unknown", lambda _: True),
)
CAUSES = ("expiry", "model", "tools", "system", "compaction", "unknown")


def cache_misses(db: Database, only: Filter, loss: Callable[[Row], Decimal | None]) -> list[Row]:
    """Calls that paid again for input that their thread had cached, dearest first.

    `loss` is `agents.cache_loss.pricer(settings)`. A miss has the call's columns in SHOWN, a `cause` from
    CAUSES, lost_tokens, extra_usd (None if unpriced), idle_s, lower_bound, and of the call before it
    previous_model, previous_system_id and previous_tools_id. It holds no text.
    """
    source, ids = sums.missing(db, only)
    where, values = only._replace(since=None, until=None, user=None, team=None, user_ids=None).sql()
    # Materialized: without statistics, PostgreSQL would find the misses again for each pair of calls.
    query = f"""WITH m AS MATERIALIZED ({source})
        SELECT {", ".join(f"c.{name}" for name in {*SHOWN, *PRICED_BY, "purpose", "source"})},
            lost_tokens, long_lived, {", ".join(f"p.{name} AS previous_{name}" for name in COMPARED)},
            EXISTS (SELECT 1 FROM items i WHERE i.user_id = c.user_id AND i.thread_id = c.thread_id
                AND i.kind = 'summary' AND i.at > p.started_at AND i.at <= c.started_at) AS summarized
        FROM m CROSS JOIN (SELECT * FROM calls WHERE {where}) c CROSS JOIN calls p
        WHERE c.user_id = m.user_id AND c.id = m.id AND p.user_id = m.user_id AND p.id = m.previous_id"""
    misses = [_explained(row, loss) for row in db.rows(query, [*ids, *values])]
    return sorted(misses, key=lambda miss: (-(miss["extra_usd"] or 0), miss["started_at"], miss["id"]))


def miss_totals(misses: Iterable[Row]) -> list[Row]:
    """By `cause`: misses, lost_tokens, extra_usd, notional_usd, unpriced_calls and lower_bound."""
    by_cause: dict[str, list[Row]] = {}
    for miss in misses:
        by_cause.setdefault(miss["cause"], []).append(miss)
    rows = [
        {
            "cause": cause,
            "misses": len(theirs),
            "lost_tokens": sum(miss["lost_tokens"] for miss in theirs),
            "extra_usd": sum((miss["extra_usd"] or 0 for miss in theirs), Decimal()),
            "notional_usd": sum((m["extra_usd"] or 0 for m in theirs if m["subscription"]), Decimal()),
            "unpriced_calls": sum(miss["extra_usd"] is None for miss in theirs),
            "lower_bound": any(miss["lower_bound"] for miss in theirs),
        }
        for cause, theirs in by_cause.items()
    ]
    return sorted(rows, key=lambda row: (-row["extra_usd"], row["cause"]))


def _explained(row: Row, loss: Callable[[Row], Decimal | None]) -> Row:
    row["idle_s"] = int((row["started_at"] - row["previous_started_at"]).total_seconds())
    kept = (*SHOWN, "lost_tokens", "idle_s", "previous_model", "previous_system_id", "previous_tools_id")
    return {name: row[name] for name in kept} | {
        "cause": next(cause for cause, fits in RULES if fits(row)),
        "extra_usd": loss(row),
        "lower_bound": row["source"] == "transcript",
    }
