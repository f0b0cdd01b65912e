"""The providers' own SDKs as clients of one real edge, in each family and content encoding."""

import contextlib
import gzip
import itertools
import json
import re
import subprocess
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import brotli
import dialects
import httpx2
import openai
import pytest
import zstandard
from fake_provider import Reply, ToolCall
from harness import Turnlog
from tape import as_bytes

ENCODERS = {"identity": bytes, "gzip": gzip.compress, "br": brotli.compress, "zstd": zstandard.compress}
FAMILIES = {"/v1/messages": "anthropic", "/v1/responses": "responses", "/v1/chat/completions": "chat"}
CASES = list(itertools.product(dialects.URLS, ("stream", "whole"), ENCODERS))
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
PROMPTS = ["Compare a and b.", "Thank you ☕"]
TRANSCRIPT = [
    ("prompt", PROMPTS[0]),
    ("reasoning", "Both files matter."),
    ("assistant", "Reading both."),
    ("tool_call", {"path": "a"}),
    ("tool_call", {"path": "b"}),
    ("tool_result", "text of a"),
    ("tool_result", "text of b"),
    ("tool_call", {"path": "c"}),
    ("tool_result", "text of c"),
    ("assistant", "They differ in naïve ways."),
    ("prompt", PROMPTS[1]),
    ("assistant", "Welcome."),
]


def script():
    a, b, c = (ToolCall("read", {"path": path}) for path in "abc")
    first = Reply("Reading both.", [a, b], "Both files matter.")
    return deque([first, Reply("", [c]), Reply("They differ in naïve ways."), Reply("Welcome.")])


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        family, session = FAMILIES[self.path], self.headers["session-id"]
        reply, bill = self.server.scripts.setdefault(session, script()).popleft(), dialects.bill(family)
        self.server.billed.setdefault(session, []).append(bill)
        _, mode, encoding, *_ = session.split("-")
        if mode == "whole":
            body = as_bytes(dialects.whole(family, reply, bill))
        else:
            body = b"".join(
                f"event: {event['type']}\n".encode() + b"data: %b\n\n" % as_bytes(event)
                if "type" in event
                else b"data: %b\n\n" % as_bytes(event)
                for event in dialects.streamed(family, reply, bill)
            ) + b"data: [DONE]\n\n" * (family == "chat")
        self.send_response(200)
        self.send_header("content-type", "application/json" if mode == "whole" else "text/event-stream")
        self.send_header("content-encoding", encoding)
        self.end_headers()
        self.wfile.write(ENCODERS[encoding](body))

    def log_message(self, *_):
        pass


def converse_anthropic(client, stream):
    history, tools = [], [{"name": "read", "input_schema": SCHEMA}]
    for prompt in PROMPTS:
        added = prompt
        while added:
            history.append(dialects.user(added))
            asked = {"model": "claude-sonnet-4-6", "max_tokens": 99, "system": "Be brief.", "tools": tools}
            if stream:
                with client.messages.stream(messages=history, **asked) as events:
                    message = events.get_final_message()
            else:
                message = client.messages.create(messages=history, **asked)
            history.append({"role": "assistant", "content": message.content})
            added = [
                {"type": "tool_result", "tool_use_id": block.id, "content": f"text of {block.input['path']}"}
                for block in message.content
                if block.type == "tool_use"
            ]


def converse_responses(client, stream, chained=False):
    history, previous = [], {}
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    for prompt in PROMPTS:
        added = [dialects.user(prompt)]
        while added:
            history = added if chained else history + added
            answer = client.responses.create(
                model="gpt-5.4",
                instructions="Be brief.",
                tools=tools,
                input=history,
                stream=stream,
                **previous,
            )
            answer = list(answer)[-1].response if stream else answer
            history, previous = (
                history + answer.output,
                {"previous_response_id": answer.id} if chained else {},
            )
            added = [
                dialects.result("responses", item.call_id, f"text of {json.loads(item.arguments)['path']}")
                for item in answer.output
                if item.type == "function_call"
            ]


def converse_chat(client, stream):
    history = [{"role": "system", "content": "Be brief."}]
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA, "strict": True}}]
    for prompt in PROMPTS:
        added = [dialects.user(prompt)]
        while added:
            history += added
            asked = {"model": "gpt-5.4", "messages": history, "tools": tools}
            if stream:
                with client.chat.completions.stream(
                    **asked, stream_options={"include_usage": True}
                ) as events:
                    message = events.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.create(**asked).choices[0].message
            history.append(message)
            added = [
                dialects.result("chat", call.id, f"text of {json.loads(call.function.arguments)['path']}")
                for call in message.tool_calls or ()
            ]


def undo_zstd(response):
    """The SDKs' HTTP library needs an extra for zstd before Python 3.14."""
    if response.headers["content-encoding"] == "zstd":
        with contextlib.closing(response.stream) as packed:
            response.stream = httpx2.ByteStream(zstandard.decompress(b"".join(packed)))
        del response.headers["content-encoding"]


def play(origin):
    http = httpx2.Client(base_url=origin, trust_env=False, event_hooks={"response": [undo_zstd]})
    options = {"api_key": "dummy", "max_retries": 0, "http_client": http}
    sdks = {
        "anthropic": anthropic.Anthropic(base_url=origin, **options),
        "openai": openai.OpenAI(base_url=f"{origin}/v1", **options),
    }

    def client(family, session):
        return sdks.get(family, sdks["openai"]).with_options(default_headers={"session-id": session})

    drivers = {"anthropic": converse_anthropic, "responses": converse_responses, "chat": converse_chat}
    for family, mode, encoding in CASES:
        drivers[family](client(family, f"{family}-{mode}-{encoding}"), mode == "stream")
    converse_responses(client("responses", "responses-stream-gzip-chained"), True, chained=True)
    with contextlib.closing(http):  # neither SDK compresses a request
        for (path, family), (encoding, encode) in itertools.product(FAMILIES.items(), ENCODERS.items()):
            headers = {"content-encoding": encoding, "session-id": f"{family}-whole-{encoding}-request"}
            body = encode(as_bytes(dialects.request(family, PROMPTS[0])))
            http.post(path, content=body, headers=headers).raise_for_status()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Gives the rows of a table for one session. The table `billed` is the provider's own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as provider:
        provider.scripts, provider.billed = {}, {}
        threading.Thread(target=provider.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{provider.server_port}"
        turnlog = Turnlog(
            tmp_path_factory.mktemp("sdks"), ANTHROPIC_BASE_URL=url, OPENAI_BASE_URL=f"{url}/v1"
        )
        with turnlog.start("edge", "--port", 0, stderr=subprocess.PIPE, text=True) as edge:
            try:
                play(re.search(r"http://\S+", edge.stderr.readline())[0])
            finally:
                edge.terminate()
                provider.shutdown()
    tables = {table: turnlog.export(table) for table in ("items", "calls", "drift")}
    return lambda table, session: (
        provider.billed[session]
        if table == "billed"
        else [row for row in tables[table] if row["session_id"] == session]
    )


def transcript(items):
    return [(i["kind"], json.loads(i["text"]) if i["kind"] == "tool_call" else i["text"]) for i in items]


@pytest.mark.parametrize("session", [*map("-".join, CASES), "responses-stream-gzip-chained"])
def test_an_sdk_session_is_stored_once_and_billed_exactly(recorded, session):
    items, calls, billed = (recorded(table, session) for table in ("items", "calls", "billed"))
    assert transcript(items) == TRANSCRIPT
    assert not any(item["recovered"] for item in items)
    assert {item["name"] for item in items if item["call_id"]} == {"read"}
    stored = {call["response_id"]: {name: call[name] for name in billed[0]} for call in calls}
    assert stored == {bill["response_id"]: bill for bill in billed}
    family = session.partition("-")[0]
    # 1,000 fresh, 4,000 cached and 90 written tokens, at 3 / 0.30 / 15 and 2.50 / 0.25 / 15 per million.
    cost, client = (0.00555, "anthropic-python") if family == "anthropic" else (0.00485, "openai-python")
    facts = {(call["family"], call["status"], call["cost_usd"], call["client"]) for call in calls}
    assert facts == {(family, "completed", cost, client)}
    (preambles,) = {(call["system_id"], call["tools_id"]) for call in calls}
    assert all(preambles)
    assert recorded("drift", session) == []


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("family", dialects.URLS)
def test_a_compressed_request_is_read(recorded, family, encoding):
    assert transcript(recorded("items", f"{family}-whole-{encoding}-request")) == TRANSCRIPT[:5]
