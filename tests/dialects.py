"""What a provider sends for one reply, in each wire family, streamed or whole."""

import json

from fake_provider import Reply, message_events, new_id, response_events
from tape import CHAT_URL, MESSAGES_URL, RESPONSES_URL

URLS = {"anthropic": MESSAGES_URL, "responses": RESPONSES_URL, "chat": CHAT_URL}
MODELS = {"anthropic": "claude-sonnet-4-6", "responses": "gpt-5.4", "chat": "gpt-5.4"}


def bill(family, **changes):
    return {
        "response_id": new_id("id_"),
        "model": MODELS[family],
        "input_tokens": 1000,
        "output_tokens": 90,
        "cache_read_tokens": 4000,
        "cache_write_5m_tokens": 0,
        "cache_write_1h_tokens": 0,
    } | changes


def chat_events(reply, bill):
    def chunk(delta, finish_reason=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def pieces(text):
        return [text[start : start + 7] for start in range(0, len(text), 7)]

    head = {
        "id": bill["response_id"],
        "object": "chat.completion.chunk",
        "model": bill["model"],
        "created": 1,
    }
    yield chunk({"role": "assistant"})
    yield from (chunk({"reasoning_content": piece}) for piece in pieces(reply.reasoning))
    yield from (chunk({"content": piece}) for piece in pieces(reply.text))
    for index, call in enumerate(reply.tool_calls):
        call.id = new_id("call_")
        opening = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}
        for part in (opening, *({"function": {"arguments": p}} for p in pieces(json.dumps(call.input)))):
            yield chunk({"tool_calls": [{"index": index} | part]})
    yield chunk({}, "tool_calls" if reply.tool_calls else "stop")
    read = bill["input_tokens"] + bill["cache_read_tokens"]
    usage = {
        "prompt_tokens": read,
        "prompt_tokens_details": {"cached_tokens": bill["cache_read_tokens"]},
        "completion_tokens": bill["output_tokens"],
        "total_tokens": read + bill["output_tokens"],
    }
    yield head | {"choices": [], "usage": usage}


def streamed(family, reply, billed=None):
    """A list of events. A string stands for a reply of that text."""
    reply = Reply(reply) if isinstance(reply, str) else reply
    events = {"anthropic": message_events, "responses": response_events, "chat": chat_events}[family]
    return list(events(reply, billed or bill(family)))


def whole(family, reply, billed=None):
    """The document that answers a request without `stream`."""
    reply = Reply(reply) if isinstance(reply, str) else reply
    events = streamed(family, reply, billed)
    if family == "responses":
        return events[-1]["response"]
    if family == "anthropic":
        thought = {"type": "thinking", "thinking": reply.reasoning, "signature": new_id("E")}
        content = [thought] * bool(reply.reasoning) + [{"type": "text", "text": reply.text}] * bool(
            reply.text
        )
        content += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.input} for c in reply.tool_calls
        ]
        start, ending = events[0]["message"], events[-2]
        return start | ending["delta"] | {"content": content, "usage": start["usage"] | ending["usage"]}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.input)},
        }
        for call in reply.tool_calls
    ]
    message = {"role": "assistant", "content": reply.text or None, "tool_calls": calls or None}
    message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    choice = {"index": 0, "message": message, "finish_reason": events[-2]["choices"][0]["finish_reason"]}
    return events[-1] | {"object": "chat.completion", "choices": [choice]}


def user(content):
    return {"role": "user", "content": content}


def request(family, history, **fields):
    """A string stands for a history of that one prompt."""
    history = [user(history)] if isinstance(history, str) else history
    return {"model": MODELS[family], "input" if family == "responses" else "messages": history} | fields


def ask(tape, family, history="Hello.", reply="Hi.", headers=(), billed=None, **fields):
    """Puts one streamed exchange on a tape."""
    tape.exchange(URLS[family], request(family, history, **fields), streamed(family, reply, billed), headers)


def replayed(family, reply):
    """The messages in which a client sends back a reply that it has received."""
    ids = [call.id for call in reply.tool_calls]
    document = json.dumps(whole(family, reply))
    for call, sent in zip(reply.tool_calls, ids, strict=True):
        document, call.id = document.replace(call.id, sent), sent
    answer = json.loads(document)
    if family == "responses":
        return [{name: value for name, value in item.items() if name != "id"} for item in answer["output"]]
    if family == "chat":
        return [answer["choices"][0]["message"]]
    return [{"role": "assistant", "content": answer["content"]}]


def result(family, call_id, output):
    if family == "anthropic":
        return user([{"type": "tool_result", "tool_use_id": call_id, "content": output}])
    if family == "responses":
        return {"type": "function_call_output", "call_id": call_id, "output": output}
    return {"role": "tool", "tool_call_id": call_id, "content": output}
