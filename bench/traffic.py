"""Sessions to measure with: generated in the shape that the clients send, or read from a recording."""

import base64
import io
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dialects
import zstandard
from fake_provider import Reply, ToolCall
from words import Words

SHAPES = ("claude", "codex", "websocket", "subagents", "images")
PER_HOP = {"host", "connection", "keep-alive", "content-length", "transfer-encoding"}
CALLS_PER_TURN = 10
SUBAGENTS = 8
DASH = " \u2014"  # both clients' prompts have such characters, and send them as UTF-8


class Trip(NamedTuple):
    """One request and its streamed response. On a socket, the body and each chunk are frames."""

    path: str
    headers: dict[str, str]
    body: bytes
    chunks: list[bytes]
    socket: bool = False

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.chunks))


def as_bytes(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def recorded(folder: Path) -> list[Trip]:
    """The completed HTTP calls of a recording."""
    with zstandard.open(
        folder / "exchanges.jsonl.zst", dctx=zstandard.ZstdDecompressor(max_window_size=2**27)
    ) as file:
        exchanges = [json.loads(line) for line in io.BufferedReader(file)]
    return [
        Trip(
            each["path"],
            {name: value for name, value in each["request_headers"] if name.lower() not in PER_HOP},
            base64.b64decode(each["request_body_b64"]),
            [base64.b64decode(chunk) for chunk in each["response_chunks_b64"]],
        )
        for each in exchanges
        if (each["method"], each["status"], each["ended"]) == ("POST", 200, "complete")
    ]


def generated(shape: str, requests: int, seed: int) -> Iterator[Trip]:
    words = Words(seed)
    session = str(uuid.UUID(int=words.getrandbits(128)))
    if shape in ("codex", "websocket"):
        threads = [_codex(words, session, shape == "websocket")]
    else:
        agents = [None, *(f"a{number:016x}" for number in range(SUBAGENTS * (shape == "subagents")))]
        threads = [_claude(words, session, agent, shape == "images") for agent in agents]
    return (next(words.choice(threads)) for _ in range(requests))


def reply(words: Words, number: int) -> Reply:
    """The last call of a turn answers. The others run a tool."""
    reasoning = words.prose(200) if words.random() < 0.3 else ""
    if number % CALLS_PER_TURN == CALLS_PER_TURN - 1:
        return Reply(words.prose(300), reasoning=reasoning)
    call = ToolCall("Read", {"file_path": f"/work/shop/{words.prose(20).replace(' ', '/')}.py"})
    return Reply(words.prose(60) if words.random() < 0.5 else "", [call], reasoning)


def _tools(words: Words) -> list[dict[str, Any]]:
    names = ("Agent", "Read", "Edit", "Bash", *(f"Tool{number}" for number in range(8)))
    return [{"name": name, "description": words.prose(3000), "input_schema": {}} for name in names]


def _sse(events: list[dict[str, Any]]) -> list[bytes]:
    return [b"event: %b\ndata: %b\n\n" % (event["type"].encode(), as_bytes(event)) for event in events]


def _claude(words: Words, session: str, agent: str | None, images: bool) -> Iterator[Trip]:
    """The history comes first, and its cache point moves to the last message."""
    headers = {
        "content-type": "application/json",
        "user-agent": "claude-cli/2.1.358 (external, cli)",
        "x-claude-code-session-id": session,
    } | ({"x-claude-code-agent-id": agent} if agent else {})
    fixed = {
        "system": [{"type": "text", "text": words.prose(7000) + DASH}],
        "tools": _tools(words),
        "stream": True,
    }
    tail, history, number = as_bytes(fixed)[1:], [], 0
    content: list[dict[str, Any]] = []
    while True:
        content = content or [{"type": "text", "text": words.prose(150)}]
        cached = dialects.user([*content[:-1], content[-1] | {"cache_control": {"type": "ephemeral"}}])
        messages = b",".join([*history, as_bytes(cached)])
        events = dialects.streamed("anthropic", answer := reply(words, number))
        body = b'{"model":"claude-sonnet-4-6","messages":[%b],%b' % (messages, tail)
        yield Trip("/v1/messages?beta=true", headers, body, _sse(events))
        history += map(as_bytes, [dialects.user(content), *dialects.replayed("anthropic", answer)])
        picture = images and number % 4 == 0
        source = {"type": "base64", "media_type": "image/png", "data": words.sealed(200_000 * picture)}
        output = [{"type": "image", "source": source}] if picture else words.output()
        content = [dialects.result("anthropic", call.id, output)["content"][0] for call in answer.tool_calls]
        number += 1


def _codex(words: Words, session: str, socket: bool) -> Iterator[Trip]:
    """Over a socket, a request names the last response and holds only what is new."""
    headers = {"user-agent": "codex-tui/0.177.4", "session-id": session, "thread-id": session}
    opening = [
        {"type": "additional_tools", "role": "developer", "tools": _tools(words)},
        {"type": "message", "role": "developer", "content": words.prose(20_000) + DASH},
    ]
    history, previous, number = list(map(as_bytes, opening)), b"", 0
    while True:
        if number % CALLS_PER_TURN == 0:
            history.append(as_bytes(dialects.user([{"type": "input_text", "text": words.prose(150)}])))
        events = dialects.streamed("responses", answer := reply(words, number))
        start = b'"type":"response.create",%b' % previous if socket else b'"stream":true,'
        body = b'{%b"model":"gpt-5.4","input":[%b],"store":false}' % (start, b",".join(history))
        chunks = list(map(as_bytes, events)) if socket else _sse(events)
        yield Trip("/v1/responses", headers | {"content-type": "application/json"}, body, chunks, socket)
        response = events[-1]["response"]
        previous = b'"previous_response_id":"%b",' % response["id"].encode()
        history = [] if socket else [*history, *map(as_bytes, response["output"])]
        history += (
            as_bytes(dialects.result("responses", it.id, words.output(8000))) for it in answer.tool_calls
        )
        number += 1
