"""A scripted model provider on loopback: Anthropic Messages and OpenAI Responses, SSE and WebSocket."""

import asyncio
import json
import random
import secrets
import socket
import string
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from aiohttp import WSMsgType, web

MAX_REQUEST_BYTES = 64 << 20


def new_id(prefix, length=24):
    return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


@dataclass
class ToolCall:
    name: str
    input: dict | str  # a string makes it one of OpenAI's custom tool calls
    id: str | None = None  # set when it is sent
    namespace: str | None = None


@dataclass
class Reply:
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""


@dataclass
class Request:
    transport: str  # "sse", "websocket", or "refused" for an upgrade that got 426
    path: str
    headers: dict[str, str]
    body: dict


class FakeProvider:
    """A context manager that answers each model request with the next of `replies`.

    `requests` holds what arrived, and `billed` what was charged, named as in the calls table.
    It serves below `prefix` only. Without `websocket` it refuses an upgrade with 426.
    """

    def __init__(self, replies, prefix="", websocket=True):
        self.replies = deque(replies)
        self.requests = []
        self.billed = []
        self._websocket = websocket
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}{prefix}"
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post(f"{prefix}/v1/messages", self._messages)
        app.router.add_post(f"{prefix}/v1/responses", self._responses)
        app.router.add_get(f"{prefix}/v1/responses", self._responses_socket)
        self._runner = web.AppRunner(app, shutdown_timeout=1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.SockSite(self._runner, self._listener).start())
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _messages(self, request):
        body = self._note("sse", request, await request.json())
        reply = self._next_reply()
        bill = self._bill(new_id("msg_01", 22), body["model"], writes_cache=True)
        return await _stream(request, message_events(reply, bill), {"request-id": new_id("req_01", 22)})

    async def _responses(self, request):
        events = self._respond(self._note("sse", request, await request.json()))
        return await _stream(request, events, {"x-request-id": f"req_{secrets.token_hex(16)}"})

    async def _responses_socket(self, request):
        if not self._websocket:
            self._note("refused", request, {})
            raise web.HTTPUpgradeRequired
        connection = web.WebSocketResponse(max_msg_size=MAX_REQUEST_BYTES)
        await connection.prepare(request)
        async for frame in connection:
            if frame.type is WSMsgType.TEXT and (body := frame.json())["type"] == "response.create":
                for event in self._respond(self._note("websocket", request, body)):
                    await connection.send_str(_compact(event))
        return connection

    def _respond(self, body):
        response_id = f"resp_{secrets.token_hex(25)}"
        if body.get("generate") is False:  # a warm-up
            events = response_events(Reply(), _free_bill(response_id, body["model"]))
        else:
            reply = self._next_reply()
            events = response_events(reply, self._bill(response_id, body["model"], writes_cache=False))
        return [event | {"sequence_number": number} for number, event in enumerate(events)]

    def _note(self, transport, request, body):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append(Request(transport, request.path, headers, body))
        return body

    def _next_reply(self):
        if not self.replies:
            raise web.HTTPBadRequest(text="the fake provider's script has no reply left")
        return self.replies.popleft()

    def _bill(self, response_id, model, writes_cache):
        bill = _free_bill(response_id, model) | {
            "input_tokens": random.randint(200, 4000),
            "output_tokens": random.randint(40, 600),
            "cache_read_tokens": random.randint(8000, 14000) if self.billed else 0,
        }
        if writes_cache:
            bill["cache_write_5m_tokens"] = random.randint(100, 3000)
            bill["cache_write_1h_tokens"] = random.randint(100, 3000)
        self.billed.append(bill)
        return bill


def _free_bill(response_id, model):
    kinds = ("input", "output", "cache_read", "cache_write_5m", "cache_write_1h")
    return {"response_id": response_id, "model": model} | {f"{kind}_tokens": 0 for kind in kinds}


def _compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _pieces(text):
    return [text[start : start + 11] for start in range(0, len(text), 11)]


async def _stream(request, events, headers):
    response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"} | headers)
    await response.prepare(request)
    for event in events:
        await response.write(f"event: {event['type']}\ndata: {_compact(event)}\n\n".encode())
    return response


def message_events(reply, bill):
    usage = {
        "input_tokens": bill["input_tokens"],
        "cache_creation_input_tokens": bill["cache_write_5m_tokens"] + bill["cache_write_1h_tokens"],
        "cache_read_input_tokens": bill["cache_read_tokens"],
        "cache_creation": {
            "ephemeral_5m_input_tokens": bill["cache_write_5m_tokens"],
            "ephemeral_1h_input_tokens": bill["cache_write_1h_tokens"],
        },
        "output_tokens": 1,
        "service_tier": "standard",
    }
    message = {"id": bill["response_id"], "type": "message", "role": "assistant", "model": bill["model"]}
    unfinished = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield {"type": "message_start", "message": message | unfinished}
    yield {"type": "ping"}
    for index, (block, deltas) in enumerate(_blocks(reply)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": "tool_use" if reply.tool_calls else "end_turn", "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": bill["output_tokens"]}}
    yield {"type": "message_stop"}


def _blocks(reply):
    """Each content block as it opens, with its deltas."""
    if reply.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(reply.reasoning)]
        deltas.append({"type": "signature_delta", "signature": new_id("E", 199)})
        yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(reply.text)]
        yield {"type": "text", "text": ""}, deltas
    for call in reply.tool_calls:
        call.id = new_id("toolu_01", 22)
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in _pieces(json.dumps(call.input))]
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, deltas


def response_events(reply, bill):
    response = {
        "id": bill["response_id"],
        "object": "response",
        "created_at": int(time.time()),
        "model": bill["model"],
        "status": "in_progress",
        "output": [],
    }
    yield {"type": "response.created", "response": response}
    output = []
    for index, (item, blank, deltas) in enumerate(_output_items(reply)):
        yield {"type": "response.output_item.added", "output_index": index, "item": item | blank}
        for delta in deltas:
            yield delta | {"item_id": item["id"], "output_index": index}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
        output.append(item)
    read = bill["input_tokens"] + bill["cache_read_tokens"]
    usage = {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": bill["cache_read_tokens"]},
        "output_tokens": bill["output_tokens"],
        "output_tokens_details": {"reasoning_tokens": bill["output_tokens"] // 3 if reply.reasoning else 0},
        "total_tokens": read + bill["output_tokens"],
    }
    ending = {"status": "completed", "output": output, "usage": usage}
    yield {"type": "response.completed", "response": response | ending}


def _output_items(reply):
    """Each finished output item, the fields that are still blank when it opens, and its deltas."""

    def item(kind, prefix, **fields):
        return {"id": f"{prefix}_{secrets.token_hex(25)}", "type": kind, **fields}

    def deltas(kind, text, **fields):
        return [{"type": f"response.{kind}.delta", "delta": piece, **fields} for piece in _pieces(text)]

    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        thought = item("reasoning", "rs", summary=summary, encrypted_content=new_id("gAAAAA", 194))
        yield thought, {"summary": []}, deltas("reasoning_summary_text", reply.reasoning, summary_index=0)
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        message = item("message", "msg", role="assistant", status="completed", content=content)
        blank = {"status": "in_progress", "content": []}
        yield message, blank, deltas("output_text", reply.text, content_index=0)
    for call in reply.tool_calls:
        call.id = new_id("call_")
        if isinstance(call.input, str):
            kind, prefix, key, text = "custom_tool_call", "ctc", "input", call.input
        else:
            kind, prefix, key, text = "function_call", "fc", "arguments", json.dumps(call.input)
        made = item(kind, prefix, status="completed", call_id=call.id, name=call.name, **{key: text})
        made |= {"namespace": call.namespace} if call.namespace else {}
        yield made, {"status": "in_progress", key: ""}, deltas(f"{kind}_{key}", text)
