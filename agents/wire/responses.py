"""OpenAI Responses, over HTTP and over a WebSocket."""

import re
from collections.abc import Iterable

from ...topics.jsontext import as_object, dig, dumps, objects
from ...topics.rows import CallStatus
from ..ids import content_key, unique
from . import injected
from .model import Block, Drift, Json, Response, attachment, flatten, parts, sealed_size, string
from .openai_usage import read_usage

NAME: str = "responses"
HISTORY: str = "input"
SYSTEM: str = "instructions"
FIELDS: frozenset[str] = frozenset(
    """type model stream previous_response_id instructions tools tool_choice parallel_tool_calls
    reasoning store stream_options include prompt_cache_key prompt_cache_retention text generate
    client_metadata metadata user max_output_tokens max_tool_calls temperature top_p top_logprobs
    truncation service_tier background prompt conversation safety_identifier context_management
    session response response_id mode event_id""".split()
)

# Calls that the client runs: the field with their input, and the name of those that have none.
CALLS = {
    "function_call": ("arguments", None),
    "custom_tool_call": ("input", None),
    "tool_search_call": ("arguments", "tool_search"),
    "local_shell_call": ("action", "local_shell"),
    "shell_call": ("action", "shell"),
    "apply_patch_call": ("operation", "apply_patch"),
    "computer_call": ("action", "computer"),
}
RESULTS = {f"{call}_output" for call in CALLS} | {"tool_search_output"}
SERVER_TOOLS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
}
OPAQUE = {"id", "type", "result", "internal_chat_message_metadata_passthrough"}
ENDINGS: dict[str, CallStatus] = {
    "response.completed": "completed",
    "response.cancelled": "interrupted",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
}
# Events that only announce or repeat what `response.output_item.done` holds.
PROGRESS = re.compile(
    r"session\.(created|updated)|keepalive|response\.(created|queued|in_progress|output_item\.added"
    r"|(content_part|output_text|refusal|reasoning_\w+|\w+_call\w*|mcp_list_tools)\.[\w.]+)"
)
# A tool's output has no error flag. Failure shows in the lines before the command's own output.
FAILURE = re.compile(
    r"^(?:(?:Process exited with code|Exit code:) -?[1-9]|Script (?:failed|terminated)|aborted"
    r"|apply_patch verification failed|unsupported call:|failed to parse function arguments)",
    re.MULTILINE,
)
WALL_TIME = re.compile(r"^Wall time:? (\d{1,9}(?:\.\d+)?) seconds", re.MULTILINE)


def read_message(message: Json, drift: Drift) -> list[Block]:
    blocks = _item(message, drift)
    for block in blocks:
        block.item_id = unique(message.get("id"))
    return blocks


def _item(message: Json, drift: Drift) -> list[Block]:
    untyped = "message" if "role" in message else "item_reference"
    kind, item_id = string(message.get("type")) or untyped, unique(message.get("id"))
    call_id = string(message.get("call_id"))
    by_server = kind in SERVER_TOOLS or message.get("execution") == "server"
    if kind == "message":
        return _message(message, item_id)
    if by_server:
        text = dumps({name: value for name, value in sorted(message.items()) if name not in OPAQUE})
        action = sorted(as_object(message.get("action")).items())  # replays reorder it
        key = content_key(kind, dumps(action or item_id or text))
        return [Block("server_tool", text, key, name=kind.removesuffix("_call"))]
    if kind in CALLS:
        arguments, name = message.get(CALLS[kind][0]), string(message.get("name")) or CALLS[kind][1]
        text = arguments if isinstance(arguments, str) else dumps(arguments)
        return [Block("tool_call", text, id=unique(call_id), call_id=call_id, name=name)]
    if kind in RESULTS:
        return [_result(message.get("output", message.get("tools")), call_id)]
    sealed = string(message.get("encrypted_content"))
    if kind == "reasoning":
        text = flatten(objects(message.get("summary")) + objects(message.get("content")))[0]
        return [Block("reasoning", text, content_key(sealed or item_id or text), size=sealed_size(sealed))]
    if kind in ("compaction", "compaction_summary"):
        return [Block("summary", "", content_key(sealed), size=sealed_size(sealed))]
    if kind == "compaction_trigger":
        return [Block("aside", "", name="compaction")]
    if kind == "additional_tools":
        return [Block("tools", dumps(message.get("tools")))]
    if kind == "agent_message":
        return [_agent_message(message, item_id)]
    if kind == "item_reference":
        return [Block("reference", "")]
    if kind != "configuration_update":
        drift(f"item {kind}")
    return []


def _message(message: Json, item_id: str | None) -> list[Block]:
    role, content = message.get("role"), parts(message.get("content"))
    if role == "user":
        return _from_user(message, content, item_id)
    if role != "assistant":
        return [Block("system", flatten(content)[0])]
    text = "".join(string(part.get("text") or part.get("refusal")) for part in content)
    return [Block("assistant", text, id=item_id)] if text.strip() else []


def _from_user(message: Json, content: list[Json], item_id: str | None) -> list[Block]:
    """All that was typed in one message is one prompt."""
    labels = dig(message, "internal_chat_message_metadata_passthrough", "content_item_kinds")
    label_of = dict(enumerate(labels if isinstance(labels, list) else []))
    typed, others = [], []
    for index, part in enumerate(content):
        text, label = string(part.get("text")), label_of.get(index) or "unknown"
        if "text" not in part:
            others.append(attachment(part))
        elif text.strip():
            block = injected.classify(text, injected.CODEX_ALWAYS if label == "user.text" else injected.CODEX)
            if block.kind != "prompt":
                others.append(block)
            elif label in ("user.text", "unknown"):
                typed.append(block.text)
            else:
                others.append(injected.context(text))
    prompt = Block("prompt", "\n".join(typed), id=item_id, labelled="user.text" in label_of.values())
    return [prompt, *others] if typed else others


def _result(output: object, call_id: str) -> Block:
    is_content = isinstance(output, str) or any(
        "text" in each or "image_url" in each for each in objects(output)
    )
    text, size = flatten(output) if is_content else (dumps(output), 0)
    heading = text[:400].partition("Output:")[0]
    # Older builds wrap a command's output in JSON, and the shell tool lists an outcome for each command.
    wrapper = as_object(text) if '"exit_code"' in text else {}
    reports = [wrapper, as_object(wrapper.get("metadata"))]
    reports += [as_object(each.get("outcome")) for each in objects(output)]
    failed = bool(FAILURE.search(heading)) or any(report.get("exit_code") for report in reports)
    result = Block("tool_result", text, call_id=call_id, is_error=failed, size=size)
    seconds = float(found[1]) if (found := WALL_TIME.search(heading)) else reports[1].get("duration_seconds")
    if isinstance(seconds, int | float) and 0 <= seconds < 1e9:
        result.duration_ms = round(seconds * 1000)
    return result


def _agent_message(message: Json, item_id: str | None) -> Block:
    content = objects(message.get("content"))
    text = flatten(content)[0]
    if not text.startswith("Message Type: NEW_TASK"):
        return Block("context", text, content_key(item_id or text))
    clue = "".join(string(part.get("encrypted_content")) for part in content) or text.partition("Payload:")[2]
    return Block(
        "task", text, content_key(text, clue), item_id, name=string(message.get("recipient")), clue=clue
    )


def read_response(events: Iterable[Json], drift: Drift) -> Response:
    response, whole = Response(), {}
    items: list[Json] = []
    unfinished: dict[str, list[str]] = {}
    for event in events:
        kind = string(event.get("type"))
        if kind == "response.output_text.delta":
            unfinished.setdefault(string(event.get("item_id")), []).append(string(event.get("delta")))
        elif kind == "response.output_item.done":
            items.append(as_object(event.get("item")))
            if items[-1].get("type") == "message":
                unfinished.pop(string(items[-1].get("id")), unfinished.pop("", None))
        elif kind in ENDINGS or kind == "response.done" or (not kind and "output" in event):
            whole |= (last := as_object(event.get("response", event)))
            response.status = ENDINGS.get(kind) or ENDINGS.get(f"response.{last.get('status')}", "completed")
        elif kind == "codex.rate_limits":
            response.rate_limits = {name: value for name, value in event.items() if name != "type"}
        elif kind == "error" or "error" in event or "detail" in event:
            response.fail(event.get("error") or event.get("detail") or event)
        elif PROGRESS.fullmatch(kind):
            whole |= as_object(event.get("response"))
        else:
            drift(f"event {kind}")
    if not items and (items := objects(whole.get("output"))):
        unfinished.clear()
    details = as_object(whole.get("incomplete_details") or whole.get("status_details"))
    if error := whole.get("error") or details.get("error"):
        response.fail(error)
    # A compaction's output repeats the prompts that it kept.
    written = (item for item in items if item.get("role", "assistant") == "assistant")
    response.blocks = [block for item in written for block in read_message(item, drift)]
    response.blocks += [Block("partial", text) for texts in unfinished.values() if (text := "".join(texts))]
    response.stop_reason = string(details.get("reason")) or (
        "completed" if response.status == "completed" else None
    )
    if response.stop_reason == "interrupted":
        response.status = "interrupted"
    read_usage(response, whole)
    searches = (item for item in items if item.get("type") == "web_search_call")
    response.tokens.web_searches = sum(dig(item, "action", "type") in ("search", None) for item in searches)
    return response
