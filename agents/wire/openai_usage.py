"""The id, model and usage of a response, which OpenAI's two families report alike under other names."""

from ...topics.jsontext import as_object
from ...topics.rows import Tokens
from .model import Json, Response, count, string


def read_usage(response: Response, whole: Json) -> None:
    response.id, response.model, response.service_tier = (
        string(whole.get(name)) or None for name in ("id", "model", "service_tier")
    )
    if not (usage := as_object(whole.get("usage"))):
        return

    def first(*names: str) -> object:
        return next(filter(None, map(usage.get, names)), None)

    read = count(first("input_tokens", "prompt_tokens"))
    reading = as_object(first("input_tokens_details", "prompt_tokens_details", "input_token_details"))
    writing = as_object(first("output_tokens_details", "completion_tokens_details"))
    cached = count(reading.get("cached_tokens") or first("prompt_cache_hit_tokens", "cached_tokens"))
    stored, reasoning = count(reading.get("cache_write_tokens")), count(writing.get("reasoning_tokens"))
    written = count(first("output_tokens", "completion_tokens"))
    response.usage = usage
    response.tokens = Tokens(
        input_tokens=max(0, read - cached - stored),
        # xAI and Gemini leave reasoning out of the output count, and bill it. The total shows it.
        output_tokens=max(written, count(usage.get("total_tokens")) - read),
        cache_read_tokens=cached,
        cache_write_5m_tokens=stored,
        reasoning_tokens=reasoning,
    )
