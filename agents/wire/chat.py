"""OpenAI Chat Completions, which most other vendors speak too."""

from collections import defaultdict
from collections.abc import Iterable

from ...topics.jsontext import as_object, dumps, objects
from ..ids import unique
from . import injected
from .model import Block, Drift, Json, Response, attachment, count, flatten, parts, string
from .openai_usage import read_usage

NAME: str = "chat"
HISTORY: str = "messages"
SYSTEM: str = "system"
FIELDS: frozenset[str] = frozenset(
    """model stream stream_options tools tool_choice parallel_tool_calls functions function_call metadata
    user n max_tokens max_completion_tokens temperature top_p stop seed logprobs top_logprobs logit_bias
    store frequency_penalty presence_penalty response_format reasoning reasoning_effort verbosity service_tier
    modalities audio prediction prompt_cache_key prompt_cache_retention safety_identifier
    web_search_options search_parameters""".split()
)
TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")


def read_message(message: Json, drift: Drift) -> list[Block]:
    role, content = message.get("role"), message.get("content")
    if role == "assistant":
        return _written(message)
    if role in ("system", "developer"):
        return [Block("system", flatten(content)[0])]
    if role in ("tool", "function"):
        text, size = flatten(content)
        call_id = string(message.get("tool_call_id") or message.get("name"))
        return [Block("tool_result", text, call_id=call_id, size=size)]
    if role != "user":
        drift(f"role {role}")
        return []
    # Both clients reach this family through translating gateways.
    rules = injected.CLAUDE_CODE + injected.CODEX
    blocks = [
        injected.classify(string(part["text"]), rules) if "text" in part else attachment(part)
        for part in parts(content)
    ]
    typed = "\n".join(block.text for block in blocks if block.kind == "prompt").strip()
    return [Block("prompt", typed)] * bool(typed) + [block for block in blocks if block.kind != "prompt"]


def _written(message: Json) -> list[Block]:
    thought = string(message.get("reasoning_content") or message.get("reasoning"))
    said = flatten(message.get("content"))[0] or string(message.get("refusal"))
    blocks = [
        block for block in (Block("reasoning", thought), Block("assistant", said)) if block.text.strip()
    ]
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    for call in objects(message.get("tool_calls")) + legacy:
        tool = as_object(call.get("function") or call.get("custom"))
        name, arguments = string(tool.get("name")), tool.get("arguments", tool.get("input", ""))
        text, call_id = arguments if isinstance(arguments, str) else dumps(arguments), string(call.get("id"))
        blocks.append(Block("tool_call", text, id=unique(call_id), call_id=call_id or name, name=name))
    return blocks


class _Choice:
    """Gathers one choice from its deltas."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = defaultdict(list)
        self.calls: list[tuple[Json, list[str]]] = []
        self.open_calls: dict[int, tuple[Json, list[str]]] = {}
        self.finish_reason: str | None = None

    def extend(self, delta: Json) -> None:
        for name in TEXT_FIELDS:
            if value := delta.get(name):
                self.texts[name].append(value if isinstance(value, str) else flatten(value)[0])
        legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for piece in objects(delta.get("tool_calls")) + legacy:
            index, call_id = count(piece.get("index")), string(piece.get("id"))
            tool = as_object(piece.get("function") or piece.get("custom"))
            # Some vendors give every call the index 0, or none.
            if index not in self.open_calls or call_id not in ("", self.open_calls[index][0]["id"]):
                self.open_calls[index] = {"id": call_id}, []
                self.calls.append(self.open_calls[index])
            call, arguments = self.open_calls[index]
            call["name"] = call.get("name") or tool.get("name")
            more = tool.get("arguments") or tool.get("input") or ""
            arguments.append(more if isinstance(more, str) else dumps(more))

    def blocks(self) -> list[Block]:
        message: Json = {name: "".join(texts) for name, texts in self.texts.items()}
        if not self.finish_reason:
            return [Block("partial", message["content"])] if message.get("content") else []
        calls = [
            {"id": call["id"], "function": call | {"arguments": "".join(text)}} for call, text in self.calls
        ]
        return _written(message | {"tool_calls": calls})


def read_response(events: Iterable[Json], drift: Drift) -> Response:
    response, whole = Response(), {}
    choices: dict[int, _Choice] = defaultdict(_Choice)
    for event in events:
        if event.get("error"):
            response.fail(event["error"])
        elif "choices" not in event and "usage" not in event:
            drift(f"event {event.get('object')}")
        whole |= {name: value for name, value in event.items() if value}
        for each in objects(event.get("choices")):
            choice = choices[count(each.get("index"))]
            choice.extend(as_object(each.get("delta") or each.get("message")))
            ending = string(each.get("finish_reason")) or ("stop" if "delta" not in each else None)
            choice.finish_reason = choice.finish_reason or ending
    response.stop_reason = choices[0].finish_reason
    if response.stop_reason and response.status != "failed":
        response.status = "incomplete" if response.stop_reason == "length" else "completed"
    response.blocks = choices.pop(0).blocks()
    others = (block for _, choice in sorted(choices.items()) for block in choice.blocks())
    response.blocks += [Block("side_answer", block.text) for block in others]
    read_usage(response, whole)
    return response
