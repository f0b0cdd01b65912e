"""Where prices come from: the bundled table or a downloaded one, and the overrides in config.toml."""

import hashlib
import json
import re
import sys
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any

from ..topics.errors import UserError
from ..topics.files import save
from ..topics.settings import Settings
from .pricing import STANDARD, Override, Prices, Rates, plain_name

if TYPE_CHECKING:
    from genai_prices.types import Provider

LIBRARY = "genai_prices"
BUNDLED = "genai-prices 0.4.2"
FILE = "prices.json"
LARGEST_TABLE = 64 << 20
LARGEST_RATE = 1_000_000
TOKEN_RATES = ("input", "output", "cache_read", "cache_write_5m", "cache_write_1h")
KEYS = (*TOKEN_RATES, "web_search", "tier", "same_as", "from")


def load_prices(settings: Settings) -> Prices:
    overrides: dict[str, list[Override]] = {}
    for model, value in settings.prices.items():
        where = f'{settings.config_file}: [prices."{model}"]'
        known = overrides.setdefault(plain_name(model), [])
        for entry in value if isinstance(value, list) else [value]:
            new = _override(entry, where)
            if any((old.tier, old.start) == (new.tier, new.start) for old in known):
                raise UserError(f"{where} has two prices for the same tier and start date")
            known.append(new)

    path = settings.home / FILE
    try:
        data = path.read_bytes()
        providers = _parse(data)
    except (FileNotFoundError, NotADirectoryError):
        return Prices(_bundled, BUNDLED, overrides)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot use {path}: {error}; delete it or run `turnlog prices refresh`") from error
    return Prices(lambda: providers, _version(data), overrides)


def refresh_prices(settings: Settings, url: str | None = None) -> str:
    """Downloads the current table into the home. On any failure the table in use stays."""
    from genai_prices.update_prices import DEFAULT_UPDATE_URL

    url = url or DEFAULT_UPDATE_URL
    data = _download(url)
    try:
        providers = _parse(data)
    except ValueError as error:
        raise UserError(f"cannot use {url}: {error}") from error
    path = settings.home / FILE
    try:
        save(path, data)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error}") from error
    models = sum(len(provider.models) for provider in providers)
    return f"Saved the prices of {models} models to {path} ({_version(data)})."


def _bundled() -> Sequence["Provider"]:
    """The package's own start loads an HTTP client, and takes as long as its table. So it is passed over."""
    if LIBRARY in sys.modules or not (spec := find_spec(LIBRARY)):
        return import_module(f"{LIBRARY}.data").providers  # by name: a type checker needs a minute to read it
    sys.modules[LIBRARY] = module_from_spec(spec)
    try:
        return _bundled()
    finally:
        sys.modules.pop(LIBRARY, None)


def _version(data: bytes) -> str:
    return f"download {hashlib.sha256(data).hexdigest()[:12]}"


def _download(url: str) -> bytes:
    import ssl

    import httpx
    import truststore

    data = bytearray()
    try:
        trust = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        with httpx.stream("GET", url, verify=trust, follow_redirects=True, timeout=30) as response:
            if not response.is_success:
                raise UserError(f"cannot download {url}: HTTP {response.status_code}")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > LARGEST_TABLE:
                    raise UserError(f"cannot download {url}: it is over {LARGEST_TABLE >> 20} MB")
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise UserError(f"cannot download {url}: {error}") from error
    return bytes(data)


def _parse(data: bytes) -> list["Provider"]:
    """Raises ValueError unless every call can be priced against the table without an error."""
    # The library's public reader also downloads. The exact pin keeps this name in place.
    from genai_prices.types import _providers_from_raw

    try:
        raw = json.loads(data)
        listed = raw["providers"] if isinstance(raw, dict) else raw
        # Extractors are unused here, and a newer table's may name units that this library rejects.
        providers = _providers_from_raw([{**provider, "extractors": None} for provider in listed])
        for provider in providers:
            _check(provider)
    except Exception as error:  # the library's validators raise many types
        cause = str(error).partition("\n")[0]
        raise ValueError(f"not a genai-prices table ({cause})") from error
    if not any(provider.models for provider in providers):
        raise ValueError("the table lists no models")
    return providers


def _check(provider: "Provider") -> None:
    """What the library would only find out while it prices a call."""
    re.compile(provider.api_pattern)
    clauses: list[Any] = [provider.model_match, *(model.match for model in provider.models)]
    for clause in clauses:
        clauses += getattr(clause, "or_", ()) or getattr(clause, "and_", ())
        re.compile(getattr(clause, "regex", ""))
    for model in provider.models:
        if model.prices == []:
            raise ValueError(f"{model.id} has no prices")
        dated = model.prices if isinstance(model.prices, list) else [model]
        for holder in (*dated, *(model.price_variants or ())):
            for rate in filter(None, vars(holder.prices).values()):
                amounts = [rate] if isinstance(rate, Decimal) else [rate.base, *(t.price for t in rate.tiers)]
                if not all(0 <= amount <= LARGEST_RATE for amount in amounts):
                    raise ValueError(f"{model.id} has an impossible rate")


def _override(entry: Any, where: str) -> Override:
    if not isinstance(entry, dict):
        raise UserError(f"{where} must be a table of rates")
    for key, value in entry.items():
        if key not in KEYS:
            # An unquoted [prices.gpt-5.4] is the table `4` inside `gpt-5`.
            hint = (
                "quote a model name that has a dot" if isinstance(value, dict) else f"use {', '.join(KEYS)}"
            )
            raise UserError(f"{where} has the unknown key {key!r}; {hint}")
    if type(start := entry.get("from", date.min)) is not date:
        raise UserError(f"{where}: from must be a date without quotes, such as 2026-11-01")
    for key in ("tier", "same_as"):
        if key in entry and not (isinstance(entry[key], str) and entry[key].strip()):
            raise UserError(f"{where}: {key} must be a quoted name")
    tier = entry.get("tier", "").lower()
    digest = hashlib.sha256(json.dumps(entry, sort_keys=True, default=str).encode()).hexdigest()
    return Override(_price(entry, where), "" if tier in STANDARD else tier, start, f"config {digest[:8]}")


def _price(entry: dict[str, Any], where: str) -> Rates | str:
    if "same_as" in entry:
        if extra := entry.keys() - {"same_as", "from"}:
            raise UserError(f"{where} cannot have both same_as and {', '.join(sorted(extra))}")
        return entry["same_as"]
    # A default for a missing cache rate would misprice most of an agent's tokens.
    if missing := [key for key in TOKEN_RATES if key not in entry]:
        raise UserError(f"{where} lacks {', '.join(missing)}; give every rate in USD per million tokens")
    rates: dict[str, Any] = {"web_search": None}
    for key in entry.keys() & {*TOKEN_RATES, "web_search"}:
        if type(entry[key]) not in (int, float) or not 0 <= entry[key] <= LARGEST_RATE:
            raise UserError(f"{where}: {key} must be a number from 0 to {LARGEST_RATE}, not {entry[key]!r}")
        rates[key] = Decimal(str(entry[key]))
    return Rates(**rates, reasoning=rates["output"])
