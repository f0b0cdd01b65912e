"""Anthropic Messages."""

from collections.abc import Iterable
from typing import Any

from ...topics.jsontext import as_object, dig, dumps, objects
from ...topics.rows import Step, Tokens
from ..ids import content_key, unique
from . import injected
from .model import (
    Block,
    Drift,
    Json,
    Response,
    attachment,
    count,
    flatten,
    parts,
    sealed_size,
    string,
)

NAME: str = "anthropic"
HISTORY: str = "messages"
SYSTEM: str = "system"
FIELDS: frozenset[str] = frozenset(
    """model system tools tool_choice metadata max_tokens thinking context_management safeguards output_config
    output_format stream temperature top_k top_p stop_sequences service_tier speed inference_geo container
    mcp_servers cache_control diagnostics""".split()
)

# A delta's type: its own field, and the field of the block that it extends.
DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "partial_json"),
    "compaction_delta": ("content", "content"),
}
IGNORED = {"ping", "citations_delta"}
# Entries of usage.iterations that the top-level counts leave out.
EXTRA_ITERATIONS = {"compaction", "advisor_message"}


def read_message(message: Json, drift: Drift) -> list[Block]:
    content = parts(message.get("content"))
    if message.get("role") == "assistant":
        return [block for part in content if (block := _written(part, drift))]
    blocks: list[Block] = []
    note = Block("context", "")  # the last text that the client added
    for part in content:
        kind, text = part.get("type"), string(part.get("text"))
        if kind == "tool_result":
            blocks += _result(part)
        elif kind != "text":
            blocks.append(attachment(part))
        elif not text.strip():
            continue
        elif queued := injected.queued_prompt(text):
            blocks.append(queued)
        elif message.get("role") != "user":
            blocks.append(injected.context(text))
        else:
            block = injected.classify(text, injected.CLAUDE_CODE)
            if block.kind == "prompt" and injected.is_expansion(text, note, blocks[-1:] == [note]):
                block = injected.context(text)
            elif block.kind == "prompt":
                block = Block("prompt", injected.unpasted(text))
            else:
                if block.name == "skill" and blocks[-1:] == [note]:
                    note.skill = injected.command_name(note)
                note = block
            blocks.append(block)
    return blocks


def _result(part: Json) -> list[Block]:
    text, size = flatten(part.get("content"))
    call_id, failed = string(part.get("tool_use_id")), part.get("is_error") is True
    result = Block("tool_result", text, call_id=call_id, is_error=failed, size=size)
    return [result, *injected.prompts_after_result(text)]


def _written(part: Json, drift: Drift) -> Block | None:
    """One block of an assistant message."""
    kind, name = string(part.get("type")), string(part.get("name"))
    if kind == "text":
        return Block("assistant", text) if (text := string(part.get("text"))).strip() else None
    if kind in ("thinking", "redacted_thinking"):
        text, sealed = string(part.get("thinking")), string(part.get("data"))
        key = content_key(string(part.get("signature")) or sealed or text)
        return Block("reasoning", text, key, size=sealed_size(sealed))
    if kind == "compaction":
        return Block("summary", string(part.get("content")))
    arguments = dumps(part.get("input", {}))
    if kind == "tool_use":
        call_id = string(part.get("id"))
        return Block("tool_call", arguments, id=unique(call_id), call_id=call_id, name=name)
    if kind.endswith("_tool_use"):
        return Block("server_tool", arguments, content_key(kind, string(part.get("id"))), name=name)
    if kind.endswith("_tool_result"):
        text = dumps(_readable(part.get("content")))
        return Block("server_tool", text, content_key(kind, string(part.get("tool_use_id"))), name=kind)
    drift(f"block {kind}")
    return None


def _readable(content: Any) -> Any:
    found = [{k: v for k, v in part.items() if k != "encrypted_content"} for part in objects(content)]
    return found or content


def read_response(events: Iterable[Json], drift: Drift) -> Response:
    response, message, usage = Response(), {}, {}
    finished: list[Json] = []
    open_parts: dict[Any, tuple[Json, dict[str, list[str]]]] = {}
    for event in events:
        kind, index = string(event.get("type")), count(event.get("index"))
        if kind == "content_block_delta":
            delta = as_object(event.get("delta"))
            if (fields := DELTAS.get(string(delta.get("type")))) and index in open_parts:
                open_parts[index][1].setdefault(fields[1], []).append(string(delta.get(fields[0])))
            elif string(delta.get("type")) not in IGNORED:
                drift(f"delta {delta.get('type')}")
        elif kind == "content_block_start":
            open_parts[index] = as_object(event.get("content_block")), {}
        elif kind == "content_block_stop":
            finished += [_assembled(*open_parts.pop(index))] if index in open_parts else []
        elif kind in ("message", "message_start", "message_delta"):
            news = as_object(event.get("message") or event.get("delta") or event)
            message |= news
            finished += objects(news.get("content"))
            reported = as_object(event.get("usage") or news.get("usage"))
            usage |= {name: value for name, value in reported.items() if value is not None}
        elif "error" in event:
            response.fail(event["error"])
        elif kind not in IGNORED and kind != "message_stop":
            drift(f"event {kind}")
        if kind in ("message", "message_stop") and response.status != "failed":
            response.status = "incomplete" if message.get("stop_reason") == "max_tokens" else "completed"
    unfinished = [_assembled(*each) for each in open_parts.values()]
    response.blocks = [block for part in finished if (block := _written(part, drift))]
    response.blocks += [Block("partial", text) for part in unfinished if (text := string(part.get("text")))]
    response.id, response.model = string(message.get("id")) or None, string(message.get("model")) or None
    response.stop_reason = string(message.get("stop_reason")) or None
    if usage:
        _read_usage(response, usage)
    return response


def _assembled(part: Json, pieces: dict[str, list[str]]) -> Json:
    part = part | {name: string(part.get(name)) + "".join(texts) for name, texts in pieces.items()}
    if arguments := string(part.pop("partial_json", "")).strip():
        part["input"] = as_object(arguments) or ({} if arguments == "{}" else arguments)
    return part


def _read_usage(response: Response, usage: Json) -> None:
    response.usage, response.tokens = usage, Tokens(**_tokens(usage))
    response.steps = [
        Step(model=string(step.get("model")) or None, **_tokens(step))
        for step in objects(usage.get("iterations"))
        if string(step.get("type")) in EXTRA_ITERATIONS
    ]
    response.service_tier, response.speed, response.region = (
        string(usage.get(name)) or None for name in ("service_tier", "speed", "inference_geo")
    )


def _tokens(usage: Json) -> dict[str, int]:
    hour = count(dig(usage, "cache_creation", "ephemeral_1h_input_tokens"))
    minutes = count(dig(usage, "cache_creation", "ephemeral_5m_input_tokens"))
    return {
        "input_tokens": count(usage.get("input_tokens")),
        "output_tokens": count(usage.get("output_tokens")),
        "cache_read_tokens": count(usage.get("cache_read_input_tokens")),
        # Only the total grows in message_delta.
        "cache_write_5m_tokens": max(minutes, count(usage.get("cache_creation_input_tokens")) - hour),
        "cache_write_1h_tokens": hour,
        "reasoning_tokens": count(dig(usage, "output_tokens_details", "thinking_tokens")),
        "web_searches": count(dig(usage, "server_tool_use", "web_search_requests")),
    }
