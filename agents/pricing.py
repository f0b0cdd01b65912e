"""What a call cost: a function of the call, the price table and the user's overrides.

genai-prices supplies the rates and their history. The arithmetic is done here, because the library
is slow and prices whatever it does not know as if it were standard. Here the unknown has no cost.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from ..topics.rows import Call, Tokens

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

PLACES = Decimal("1e-10")
ZERO = Decimal(0)
MOST_TOKENS = 10**12
STANDARD = {"", "standard", "default", "auto", "normal", "standard_only", "on_demand"}

# Hosts that the table does not know, and whose list they bill by.
HOSTS = {
    r"https://(chatgpt\.com|chat\.openai\.com|[a-z]+\.api\.openai\.com)(?![\w.-])": "openai",
    r"https://[a-z0-9-]+\.api\.x\.ai(?![\w.-])": "x-ai",
    r"https://bedrock-(mantle|runtime-fips)\.[a-z0-9-]+\.(api\.aws|amazonaws\.com)(?![\w.-])": "aws",
}
# Model ids that name their provider, whichever gateway they pass.
MODELS = {r"([a-z-]+\.)?anthropic\.claude": "aws", r"codex-": "openai"}

# Data residency raises the token rates, but not the price of a search.
UPLIFT = Decimal("1.1")
REGIONS = {"": False, "global": False, "not_available": False, "us": True, "eu": True}
REGIONAL_HOSTS = {
    # OpenAI charges it for models released since 2026-03-05, of which the first is gpt-5.4.
    r"https://[a-z]+\.api\.openai\.com(?![\w.-])": r"gpt-(5[.-]([4-9]|\d\d)\b|[6-9]|[1-9]\d\b)",
    r"https://us\.api\.x\.ai(?![\w.-])": r"",
}
# USD per thousand. These vendors charge the same on every model, but the table omits it on some.
SEARCHES = {"anthropic": Decimal(10), "openai": Decimal(10), "x-ai": Decimal(5)}


class Unpriced(Exception):
    """The message is the note on the row."""


class Rates(NamedTuple):
    """USD per million tokens, and per thousand searches or requests. None is an unknown rate."""

    input: Decimal | None
    output: Decimal | None
    cache_read: Decimal | None
    cache_write_5m: Decimal | None
    cache_write_1h: Decimal | None
    reasoning: Decimal | None
    web_search: Decimal | None
    request: Decimal = ZERO


@dataclass(frozen=True)
class Override:
    """The user's price for one model and tier: rates, or the name of a listed model."""

    price: Rates | str
    tier: str
    start: date
    version: str


class _Listing(NamedTuple):
    provider: "Provider | None"
    model: "ModelInfo | None"
    name: str
    by_time_of_day: bool = False

    @property
    def provider_id(self) -> str | None:
        return self.provider.id if self.provider else None


class _Tariff(NamedTuple):
    bands: list[tuple[int, Rates]]  # each applies to a whole request with more input than this; highest first
    uplift: Decimal
    version: str


class Prices:
    def __init__(
        self,
        providers: Callable[[], Sequence["Provider"]],
        version: str,
        overrides: Mapping[str, Sequence[Override]],
    ) -> None:
        self.version = version
        self._load = providers
        self._overrides = overrides
        self._listing = lru_cache(1024)(self._find_listing)
        self._tariff = lru_cache(4096)(self._find_tariff)

    def price(self, call: Call) -> Call:
        """The call with its provider, the price version, and either a cost or a note that says why not."""
        listing = self._listing(call.upstream, call.model or "")
        try:
            cost, version = self._cost(call)
            cost, note = cost.quantize(PLACES), None
        except Unpriced as why:
            cost, version, note = None, self.version, str(why)
        return call.model_copy(
            update={
                "provider": listing.provider_id,
                "cost_usd": cost,
                "price_version": version,
                "price_note": note,
            }
        )

    def _cost(self, call: Call) -> tuple[Decimal, str]:
        if call.usage is None:
            if call.status == "failed":
                return ZERO, self.version
            raise Unpriced("the provider reported no usage")
        at = call.started_at.astimezone(UTC) if call.started_at.tzinfo else call.started_at
        total, versions = ZERO, {}
        for work in (call, *call.steps):
            if not any(counts := _counts(work)):
                continue
            model = work.model or call.model or ""
            # Fast mode belongs to the model that was asked for, not to its advisor.
            speed = call.speed if model == call.model else None
            time = at.time() if self._listing(call.upstream, model).by_time_of_day else datetime.min.time()
            tariff = self._tariff(
                call.upstream, model, speed, call.service_tier, call.region, datetime.combine(at, time)
            )
            total += _charge(counts, tariff, model)
            versions[tariff.version] = None
        return total, " + ".join(versions) or self.version

    @cached_property
    def _providers(self) -> dict[str, "Provider"]:
        return {provider.id: provider for provider in self._load()}

    def _find_listing(self, upstream: str, model: str) -> _Listing:
        url, name = _https(upstream), plain_name(model)
        host = self._named_in(HOSTS, url) or next(
            (provider for provider in self._providers.values() if re.match(provider.api_pattern, url)), None
        )
        # Gateways put a route before the name, as in `openai/gpt-5.4`, and so does a Bedrock ARN.
        names = [name, name.rpartition("/")[2]]
        # Bedrock answers with the bare name. Only its URL tells the global price from the regional one.
        if (routed := re.search(r"/model/(.+)/", unquote(url))) and name and routed[1].endswith(f".{name}"):
            names.insert(0, routed[1].rpartition("/")[2])
        provider = None
        for each in names:
            provider = host or self._maker(each) or provider
            if provider and (found := provider.find_model(each, all_providers=[*self._providers.values()])):
                dated = [
                    *(found.prices if isinstance(found.prices, list) else ()),
                    *(found.price_variants or ()),
                ]
                return _Listing(provider, found, name, any(hasattr(p.constraint, "end_time") for p in dated))
        return _Listing(provider, None, name)

    def _named_in(self, table: Mapping[str, str], text: str) -> "Provider | None":
        return next(
            (self._providers.get(id) for pattern, id in table.items() if re.match(pattern, text)), None
        )

    def _maker(self, name: str) -> "Provider | None":
        makers = (p for p in self._providers.values() if p.model_match and p.model_match.is_match(name))
        return self._named_in(MODELS, name) or next(makers, None)

    def _find_tariff(
        self, upstream: str, model: str, speed: str | None, tier: str | None, region: str | None, at: datetime
    ) -> _Tariff:
        listing, version = self._listing(upstream, model), self.version
        context = _context(speed, tier)
        override = self._override(listing, "+".join(context.values()), at.date())
        if override and isinstance(override.price, Rates):
            bands, version = [(-1, override.price)], override.version
        elif override and isinstance(override.price, str):
            listing = self._listing(upstream, override.price)
            bands, version = _listed_bands(listing, context, at), f"{version}, {override.version}"
        else:
            bands = _listed_bands(listing, context, at)
        if bands[0][1].web_search is None and (search := SEARCHES.get(listing.provider_id or "")):
            bands = [(above, rates._replace(web_search=search)) for above, rates in bands]
        return _Tariff(bands, _uplift(listing, upstream, region), version)

    def _override(self, listing: _Listing, tier: str, day: date) -> Override | None:
        for name in (listing.name, listing.model.id.lower() if listing.model else None):
            started = [
                each
                for each in self._overrides.get(name or "", ())
                if each.start <= day and (each.tier == tier or isinstance(each.price, str))
            ]
            if started:
                return max(started, key=lambda each: (each.tier == tier, each.start))
        return None


def plain_name(model: str) -> str:
    """Without the suffix, such as `[1m]`, by which Claude Code selects a context window."""
    return model.partition("[")[0].strip().lower()


def _https(upstream: str) -> str:
    return re.sub(r"^wss://", "https://", upstream.lower())


def _context(speed: str | None, tier: str | None) -> dict[str, str]:
    """What is not standard about a call, in the words of the table."""
    speed, tier = (speed or "").lower(), (tier or "").lower()
    context = {"speed": speed, "processing" if tier == "batch" else "service_tier": tier}
    return {key: value for key, value in context.items() if value not in STANDARD}


def _uplift(listing: _Listing, upstream: str, region: str | None) -> Decimal:
    if (regional := REGIONS.get((region or "").lower())) is None:
        raise Unpriced(f"no price for the region {region}")
    url = _https(upstream)
    regional |= any(
        re.match(host, url) and re.match(names, listing.name) for host, names in REGIONAL_HOSTS.items()
    )
    # Bedrock's regional ids have the uplift in their listed rates.
    return UPLIFT if regional and listing.provider_id != "aws" else Decimal(1)


def _listed_bands(listing: _Listing, context: dict[str, str], at: datetime) -> list[tuple[int, Rates]]:
    provider, model = listing.provider, listing.model
    if not listing.name:
        raise Unpriced("the call names no model")
    if not provider or not model:
        raise Unpriced(f"no price for {listing.name}" + (f" at {provider.id}" if provider else ""))
    if listing.name.endswith(":free"):
        return [(-1, Rates(*[ZERO] * 6, web_search=None))]
    # A reseller that borrows the maker's list does not borrow its tiers.
    variants = (model.price_variants or ()) if any(model is own for own in provider.models) else ()
    if context and not any(
        variant.when == context and (variant.constraint is None or variant.constraint.active(at))
        for variant in variants
    ):
        raise Unpriced(f"no {'+'.join(context.values())} price for {listing.name} on {at.date()}")
    price = model.get_prices(at, context)
    starts = {tier.start for rate in vars(price).values() for tier in getattr(rate, "tiers", ())}
    return [
        (above, _rates(price, above, "claude" in model.id)) for above in sorted({-1, *starts}, reverse=True)
    ]


def _rates(price: "ModelPrice", above: int, claude: bool) -> Rates:
    def rate(key: str, otherwise: Decimal | None = None) -> Decimal | None:
        value: Any = vars(price).get(key)
        if value is None or isinstance(value, Decimal):
            return otherwise if value is None else value
        return next((tier.price for tier in reversed(value.tiers) if tier.start <= above), value.base)

    # A list without a cache rate gives no discount and asks no premium.
    fresh, output = rate("input_mtok"), rate("output_mtok")
    write = rate("cache_write_mtok", fresh)
    return Rates(
        input=fresh,
        output=output,
        cache_read=rate("cache_read_mtok", fresh),
        cache_write_5m=write,
        # Some resellers' lists omit Claude's one-hour rate, which is twice the input rate.
        cache_write_1h=rate("cache_write_1h_mtok", 2 * fresh if claude and fresh else write),
        reasoning=rate("output_reasoning_mtok", output),
        web_search=rate("web_searches_kcount"),
        request=rate("requests_kcount") or ZERO,
    )


def _counts(work: Tokens) -> tuple[int, ...]:
    """In the order of `Rates`, and without overlap."""
    reasoning = max(0, min(work.reasoning_tokens, work.output_tokens))
    return (
        work.input_tokens,
        work.output_tokens - reasoning,
        work.cache_read_tokens,
        work.cache_write_5m_tokens,
        work.cache_write_1h_tokens,
        reasoning,
        work.web_searches,
    )


def _charge(counts: tuple[int, ...], tariff: _Tariff, model: str) -> Decimal:
    if min(counts) < 0 or max(counts) > MOST_TOKENS:
        raise Unpriced("the reported usage is impossible")
    fresh, _, read, write_5m, write_1h, _, _ = counts
    all_input = fresh + read + write_5m + write_1h
    rates = next(rates for above, rates in tariff.bands if all_input > above)
    tokens, fees = ZERO, rates.request
    for name, count, rate in zip(Rates._fields, counts, rates, strict=False):
        if not count:
            continue
        if rate is None:
            raise Unpriced(f"no {name} price for {plain_name(model)}")
        if name == "web_search":
            fees += count * rate
        else:
            tokens += count * rate
    return (tokens * tariff.uplift + fees * 1000).scaleb(-6)
