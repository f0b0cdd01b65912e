import json
import random
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import genai_prices
import pytest
from genai_prices.data import providers

from turnlog.agents.price_table import load_prices, refresh_prices
from turnlog.topics.errors import UserError
from turnlog.topics.rows import Call, Step
from turnlog.topics.settings import Settings

GATEWAY = "http://127.0.0.1:1/v1/messages"
BUNDLED = f"genai-prices {genai_prices.__version__}"
FIELDS = {
    "fresh": "input_tokens",
    "out": "output_tokens",
    "read": "cache_read_tokens",
    "write_5m": "cache_write_5m_tokens",
    "write_1h": "cache_write_1h_tokens",
    "reasoning": "reasoning_tokens",
    "searches": "web_searches",
    "tier": "service_tier",
}
MILLION = {"fresh": 1_000_000}
SMALL = {"fresh": 100_000}
OPUS = {"fresh": 1000, "write_5m": 10_000, "write_1h": 20_000, "read": 100_000, "out": 2000}
CODEX = {"fresh": 10_000, "read": 90_000, "out": 3000, "reasoning": 2000}
LONG = {"fresh": 50_000, "read": 250_000, "out": 2000}
RATES = "input = 1\noutput = 2\ncache_read = 0.1\ncache_write_5m = 1.25\ncache_write_1h = 2\n"


def call(model, at="2026-12-01T12:00Z", **fields):
    ids = {"user_id": "ada", "id": "c", "session_id": "s", "record_id": "r", "family": "chat"}
    usual = {"upstream": GATEWAY, "status": "completed", "http_status": 200, "duration_ms": 1, "usage": {}}
    given = {FIELDS.get(name, name): value for name, value in fields.items()}
    return Call(model=model, started_at=at, **ids, **usual | given)


def configured(home, config=""):
    (home / "config.toml").write_text(config)
    return Settings({"TURNLOG_HOME": str(home)})


@pytest.fixture
def prices(tmp_path):
    return load_prices(configured(tmp_path))


@pytest.mark.parametrize(
    ("model", "fields", "cost"),
    [
        ("claude-opus-5", OPUS, "0.3675"),
        ("claude-opus-5", OPUS | {"speed": "fast"}, "0.735"),
        (
            "claude-sonnet-4-5",
            {"fresh": 10_000, "read": 190_001, "out": 1000, "at": "2026-04-01"},
            "0.1965006",
        ),
        ("claude-sonnet-4-5", {"fresh": 10_000, "read": 190_000, "out": 1000, "at": "2026-04-01"}, "0.102"),
        ("claude-opus-4-6", {"fresh": 300_000, "out": 1000, "at": "2026-03-12T23:59:59Z"}, "3.0375"),
        ("claude-opus-4-6", {"fresh": 300_000, "out": 1000, "at": "2026-03-13T00:00Z"}, "1.525"),
        ("claude-opus-4-6", {"fresh": 300_000, "out": 1000, "at": "2026-03-13T01:00+02:00"}, "3.0375"),
        ("claude-haiku-4-5", {"fresh": 5000, "out": 500, "searches": 3}, "0.0375"),
        ("gpt-5.3-codex", CODEX, "0.07525"),
        ("gpt-5.3-codex", CODEX | {"tier": "priority"}, "0.1505"),
        ("gpt-5.4", LONG, "0.42"),
        ("gpt-5.4", LONG | {"tier": "flex"}, "0.21"),
        ("grok-4.5", {"fresh": 50_000, "read": 150_000, "out": 1000}, "0.302"),
        # Tiers
        (
            "claude-opus-5",
            MILLION | {"tier": "standard", "speed": "standard", "region": "not_available"},
            "5",
        ),
        ("claude-opus-5", MILLION | {"tier": "batch"}, "2.5"),
        ("gpt-5.3-codex", MILLION | {"tier": "auto"}, "1.75"),
        ("gpt-5.3-codex", MILLION | {"tier": "default"}, "1.75"),
        # Residency
        ("claude-opus-5", MILLION | {"region": "us", "searches": 100}, "6.5"),
        ("claude-opus-5", MILLION | {"region": "us", "speed": "fast"}, "11"),
        ("us.anthropic.claude-opus-5", MILLION | {"region": "us"}, "5.5"),
        ("gpt-5.4", SMALL | {"upstream": "wss://eu.api.openai.com/v1/responses"}, "0.275"),
        ("gpt-5.3-codex", SMALL | {"upstream": "https://eu.api.openai.com/v1/responses"}, "0.175"),
        ("grok-4.5", SMALL | {"upstream": "https://us.api.x.ai/v1/responses"}, "0.22"),
        # Rates that the table omits
        ("gpt-5.3-codex", {"searches": 2}, "0.02"),
        ("grok-4.5", {"searches": 2}, "0.01"),
        # Steps
        ("claude-haiku-4-5", SMALL | {"steps": [Step(model="claude-opus-5", output_tokens=1000)]}, "0.125"),
        ("claude-opus-5", {"speed": "fast", "steps": [Step(input_tokens=1000)]}, "0.01"),
        (
            "claude-opus-5",
            {"speed": "fast", "steps": [Step(model="claude-haiku-4-5", input_tokens=1000)]},
            "0.001",
        ),
        # Nothing was used
        ("unheard-of", {"status": "failed", "usage": None}, "0"),
        ("unheard-of", {}, "0"),
    ],
)
def test_cost(prices, model, fields, cost):
    priced = prices.price(call(model, **fields))
    assert (priced.cost_usd, priced.price_note, priced.price_version) == (Decimal(cost), None, BUNDLED)
    assert priced.cost_usd.as_tuple().exponent == -10


BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model"


@pytest.mark.parametrize(
    ("upstream", "model", "provider", "cost"),
    [
        (GATEWAY, "claude-opus-5[1m]", "anthropic", "0.5"),
        (GATEWAY, "openai/GPT-5.4", "openai", "0.25"),
        (GATEWAY, "bedrock/global.anthropic.claude-opus-5", "aws", "0.5"),
        (GATEWAY, "arn:aws:bedrock:eu-west-1:1:inference-profile/eu.anthropic.claude-opus-5", "aws", "0.55"),
        (f"{BEDROCK}/global.anthropic.claude-opus-5/invoke", "claude-opus-5", "aws", "0.5"),
        (f"{BEDROCK}/us.anthropic.claude-opus-5/invoke", "claude-opus-5", "aws", "0.55"),
        ("wss://chatgpt.com/backend-api/codex/responses", "gpt-5.4", "openai", "0.25"),
        ("https://openrouter.ai/api/v1/messages", "anthropic/claude-opus-5", "openrouter", "0.5"),
        ("https://openrouter.ai/api/v1/messages", "deepseek-chat:free", "openrouter", "0"),
        ("https://api.x.ai/v1/messages", "grok-4.5", "x-ai", "0.2"),
        ("https://api.x.ai/v1/messages", "claude-opus-5", "x-ai", None),
        (GATEWAY, "unheard-of", None, None),
    ],
)
def test_provider_goes_by_upstream_and_then_by_model(prices, upstream, model, provider, cost):
    priced = prices.price(call(model, upstream=upstream, **SMALL))
    assert (priced.provider, priced.cost_usd) == (provider, cost and Decimal(cost))


@pytest.mark.parametrize(
    ("model", "fields", "note"),
    [
        ("gpt-5.3-codex-spark", SMALL, "no price for gpt-5.3-codex-spark at openai"),
        ("codex-auto-review", SMALL, "no price for codex-auto-review at openai"),
        (None, SMALL, "the call names no model"),
        ("claude-opus-4-6", SMALL | {"speed": "fast"}, "no fast price for claude-opus-4-6 on 2026-12-01"),
        (
            "gpt-5.4",
            SMALL | {"tier": "priority", "at": "2026-06-01"},
            "no priority price for gpt-5.4 on 2026-06-01",
        ),
        ("claude-opus-5", SMALL | {"speed": "fast", "tier": "batch"}, "no fast+batch price"),
        ("gpt-5.4", SMALL | {"tier": "flex", "upstream": "https://a.openai.azure.com/v1"}, "no flex price"),
        ("claude-opus-5", SMALL | {"region": "moon"}, "no price for the region moon"),
        ("claude-opus-5", SMALL | {"steps": [Step(model="oracle", input_tokens=1)]}, "no price for oracle"),
        ("us.anthropic.claude-opus-5", {"searches": 1}, "no web_search price"),
        ("gpt-4o", SMALL | {"upstream": "https://api.githubcopilot.com/responses"}, "no input price"),
        ("claude-opus-5", {"fresh": -1}, "the reported usage is impossible"),
        ("claude-opus-5", {"out": 10**40}, "the reported usage is impossible"),
        ("claude-opus-5", {"usage": None, "status": "broken"}, "the provider reported no usage"),
    ],
)
def test_the_unknown_has_a_note_and_no_cost(prices, model, fields, note):
    priced = prices.price(call(model, **fields))
    assert (priced.cost_usd, priced.price_version) == (None, BUNDLED)
    assert priced.price_note.startswith(note)


def test_a_list_without_claudes_one_hour_rate_gets_twice_the_input_rate(prices):
    vertex = {"upstream": "https://aiplatform.googleapis.com/v1"}
    write, fresh = (
        prices.price(call("claude-3-haiku", **vertex, **{n: 1000})) for n in ("write_1h", "fresh")
    )
    assert write.cost_usd == 2 * fresh.cost_usd > 0


HOSTS = {
    "anthropic": "api.anthropic.com",
    "openai": "api.openai.com",
    "x-ai": "api.x.ai",
    "deepseek": "api.deepseek.com",
    "google": "generativelanguage.googleapis.com",
    "perplexity": "api.perplexity.ai",
    "openrouter": "openrouter.ai",
}


@pytest.mark.parametrize("provider", [p for p in providers if p.id in HOSTS], ids=lambda p: p.id)
def test_costs_equal_the_librarys(prices, provider):
    rng, compared = random.Random(provider.id), 0
    for _ in range(300):
        model = rng.choice(provider.models)
        at = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(1_100_000))
        n = {name: rng.choice([0, 1, 100_000, rng.randrange(150_000)]) for name in OPUS}
        n["write_1h"] *= provider.id == "anthropic" and bool(model.get_prices(at).cache_write_1h_mtok)
        context = rng.choice([{}, *(variant.when for variant in model.price_variants or ())])
        tier = context.get("service_tier") or context.get("processing")
        ours = call(model.id, at, upstream=f"https://{HOSTS[provider.id]}/v1", reasoning=n["out"] // 2, **n)
        priced = prices.price(ours.model_copy(update={"service_tier": tier, "speed": context.get("speed")}))
        if priced.cost_usd is None or not any(n.values()) or context.keys() & {"route", "search_type"}:
            continue
        usage = genai_prices.Usage(
            input_tokens=sum(n.values()) - n["out"],
            cache_read_tokens=n["read"],
            cache_write_tokens=n["write_5m"] + n["write_1h"],
            cache_write_1h_tokens=n["write_1h"],
            output_tokens=n["out"],
            output_reasoning_tokens=n["out"] // 2,
        )
        theirs = genai_prices.calc_price(
            usage, model.id, provider_id=provider.id, genai_request_timestamp=at, price_context=context
        )
        assert priced.cost_usd == theirs.total_price.quantize(Decimal("1e-10")), (model.id, at, context)
        compared += 1
    assert compared > 100


def test_overrides_by_date_tier_and_alias(tmp_path):
    config = f"""
        [[prices."claude-haiku-4-5"]]
        from = 2026-11-01
        {RATES.replace("input = 1", "input = 0.7")}
        [[prices."claude-haiku-4-5"]]
        from = 2026-10-01
        {RATES.replace("input = 1", "input = 0.8")}
        [prices."claude-opus-4-6"]
        tier = "fast"
        {RATES.replace("input = 1", "input = 30")}
        [prices.Local]
        web_search = 4
        {RATES}
        [prices.codex-auto-review]
        same_as = "gpt-5.3-codex"
    """
    prices = load_prices(configured(tmp_path, config))

    def cost(model, **fields):
        priced = prices.price(call(model, **MILLION | fields))
        return priced.cost_usd and float(priced.cost_usd), "config" in priced.price_version

    assert cost("claude-haiku-4-5-20251001", at="2026-09-30") == (1, False)
    assert cost("claude-haiku-4-5-20251001", at="2026-10-31") == (0.8, True)
    assert cost("claude-haiku-4-5-20251001", at="2026-11-01", searches=100) == (1.7, True)
    assert cost("claude-opus-4-6[1m]", speed="fast") == (30, True)
    assert cost("claude-opus-4-6") == (5, False)
    assert cost("local", read=1_000_000, searches=1000) == (5.1, True)
    assert cost("local", tier="flex") == (None, False)
    assert cost("codex-auto-review", tier="priority") == (3.5, True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[prices.m]\ninput = 1\noutput = 2", "lacks cache_read, cache_write_5m, cache_write_1h"),
        ("[prices]\nm = 3", "must be a table"),
        (f"[prices.gpt-5.4]\n{RATES}", "quote a model name"),
        (f"[prices.m]\n{RATES}cached = 1", "unknown key 'cached'"),
        (f"[prices.m]\n{RATES}from = '2026-01-01'", "from must be a date"),
        (f"[prices.m]\n{RATES}tier = 2", "tier must be a quoted name"),
        (f"[prices.m]\n{RATES}same_as = 'n'", "cannot have both"),
        (f"[[prices.m]]\n{RATES}[[prices.m]]\n{RATES}", "two prices"),
        *(
            (f"[prices.m]\n{RATES}web_search = {bad}", "must be a number")
            for bad in ("-1", "nan", "true", "'1'")
        ),
    ],
)
def test_a_bad_override_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        load_prices(configured(tmp_path, config))


def table(rate=3, match=None):
    model = {"id": "new", "match": match or {"equals": "new"}, "prices": {"input_mtok": rate}}
    return [
        {"id": "p", "name": "P", "api_pattern": "none", "model_match": {"equals": "new"}, "models": [model]}
    ]


@pytest.fixture
def publish():
    answer = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def publish(body, status=200):
        answer[:] = status, body
        return f"http://127.0.0.1:{server.server_port}/prices"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield publish
        server.shutdown()


@pytest.mark.parametrize("body", [table(0.1), {"units": {}, "providers": table(0.1)}])
def test_a_refreshed_table_is_preferred(tmp_path, publish, body):
    settings = Settings({"TURNLOG_HOME": str(tmp_path / "new")})
    line = refresh_prices(settings, publish(body))
    priced = load_prices(settings).price(call("new", **MILLION))
    assert priced.cost_usd == Decimal("0.1")
    assert priced.price_version in line
    assert priced.price_version != BUNDLED
    assert [(file.name, file.stat().st_mode & 0o777) for file in settings.home.iterdir()] == [
        ("prices.json", 0o600)
    ]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (table(), 503),
        *((bad, 200) for bad in (b"<html>", [], {}, [{}], table(-1), table(1, {"or": [{"regex": "("}]}))),
    ],
)
def test_a_failed_refresh_keeps_the_table(tmp_path, publish, body, status):
    settings = configured(tmp_path)
    refresh_prices(settings, publish(table(7)))
    with pytest.raises(UserError, match=r"127\.0\.0\.1"):
        refresh_prices(settings, publish(body, status))
    assert load_prices(settings).price(call("new", **MILLION)).cost_usd == 7


def test_a_bad_url_is_a_user_error(tmp_path):
    with pytest.raises(UserError, match="cannot download"):
        refresh_prices(configured(tmp_path), "no url")


def test_a_damaged_table_says_how_to_recover(tmp_path):
    (tmp_path / "prices.json").write_text("[")
    with pytest.raises(UserError, match="delete it"):
        load_prices(configured(tmp_path))


def test_the_library_is_not_imported_before_the_first_call(tmp_path):
    code = f"""
import sys
from turnlog.agents.price_table import Settings, load_prices
load_prices(Settings({{"TURNLOG_HOME": {str(tmp_path)!r}}}))
print("genai_prices.data" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
