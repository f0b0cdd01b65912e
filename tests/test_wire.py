"""The wire families: framing, damage, odd characters, sockets, request parsing and drift."""

import codecs
import contextlib
import copy
import gzip
import json
import random
import zlib
from decimal import Decimal

import brotli
import pytest
import zstandard
from dialects import URLS, ask, bill, replayed, request, result, streamed, user, whole
from fake_provider import Reply, ToolCall
from tape import CHAT_URL, RESPONSES_URL, Tape, as_bytes, fold, sse

from turnlog.agents.wire import family_of
from turnlog.agents.wire.events import events
from turnlog.agents.wire.request import read_request
from turnlog.proxy_edge.encodings import decoded
from turnlog.proxy_edge.observed import Observed
from turnlog.sinks.har import har
from turnlog.sinks.postgres import Postgres
from turnlog.topics import codec
from turnlog.topics.delta import overlap

each_family = pytest.mark.parametrize("family", URLS)
TEXT = "Naïve 日本 🙂 one\u2028two\x85three"


def rich_reply():
    return Reply(TEXT, [ToolCall("read", {"path": "é"}), ToolCall("list", {})], "Think.")


def utf8(event, **style):
    return json.dumps(event, ensure_ascii=False, **style).encode()


def parse(family, body):
    """The response, and the drift."""
    drift = []
    return family_of(URLS[family]).read_response(events(body, drift.append), drift.append), drift


def content(response):
    return [
        (b.kind, json.loads(b.text) if b.kind == "tool_call" else b.text, b.name) for b in response.blocks
    ]


# Framing


@each_family
def test_a_stream_and_a_whole_document_say_the_same(family):
    billed = bill(family)
    stream, _ = parse(family, sse(streamed(family, rich_reply(), billed)))
    document, _ = parse(family, utf8(whole(family, rich_reply(), billed), indent=2))
    calls = [("tool_call", {"path": "é"}, "read"), ("tool_call", {}, "list")]
    assert content(stream) == [("reasoning", "Think.", None), ("assistant", TEXT, None), *calls]
    assert content(document) == content(stream)
    assert vars_but_blocks(document) == vars_but_blocks(stream)


def vars_but_blocks(response):
    return {name: getattr(response, name) for name in response.__slots__ if name != "blocks"}


FRAMINGS = {
    "plain": lambda event: b"data: %b\n\n" % utf8(event),
    "no space": lambda event: b"data:%b\n\n" % utf8(event),
    "other fields": lambda event: b"id: 7\nevent: x\ndata: %b\nretry: 10\n\n" % utf8(event),
    "comments": lambda event: b': ping\n\n: data: {"a": 1}\ndata: %b\n:\n\n\n' % utf8(event),
    "empty events": lambda event: b"data:\n\ndata\n\ndata: %b\n\n" % utf8(event),
    "many lines": lambda event: b"data: %b\n\n" % utf8(event, indent=1).replace(b"\n", b"\ndata: "),
}


@each_family
@pytest.mark.parametrize("framing", FRAMINGS)
def test_every_framing_that_sse_allows_parses_alike(family, framing):
    sent = streamed(family, rich_reply())
    expected, _ = parse(family, sse(sent))
    assert expected.status == "completed"
    for ending in (b"\n", b"\r\n", b"\r"):
        for mark in (b"", codecs.BOM_UTF8):
            body = mark + b"".join(map(FRAMINGS[framing], sent)).replace(b"\n", ending)
            assert parse(family, body) == (expected, [])
            tape = Tape()  # the redactor reads the framing too
            tape.exchange(URLS[family], None, body)
            assert codec.decode(*codec.split(tape.messages[0])).response == body


@each_family
def test_a_stream_is_recorded_the_same_at_every_cut_point(family):
    body = b"".join(b"data: %b\r\n\r\n" % utf8(event) for event in streamed(family, "é🙂"))
    tape = Tape()
    for cut in range(len(body) + 1):
        seen = Observed("POST", URLS[family], [], 1, status=200, response=[(2, body[:cut]), (3, body[cut:])])
        (message,) = tape.record(seen)
        assert codec.decode(*codec.split(message)).response == body
    assert content(parse(family, body)[0]) == [("assistant", "é🙂", None)]


@each_family
def test_a_character_that_is_split_between_deltas_is_whole_again(family):
    for before in range(12):
        sent = streamed(family, "x" * before + "\ud83d\ude42!")
        if family == "responses":  # its last events repeat the whole text
            sent = sent[:-2]
        assert [block.text for block in parse(family, sse(sent))[0].blocks] == ["x" * before + "🙂!"]


# Damage


@each_family
@pytest.mark.parametrize("form", ["stream", "whole"])
def test_a_body_cut_at_any_byte_yields_only_what_was_finished(family, form):
    if form == "whole":
        body = utf8(whole(family, rich_reply()))
    else:
        body = b"".join(map(FRAMINGS["plain"], streamed(family, rich_reply())))
    full, _ = parse(family, body)
    statuses = set()
    for cut in range(len(body) + 1):
        response, drift = parse(family, body[:cut])
        finished = [block for block in response.blocks if block.kind != "partial"]
        assert finished == full.blocks[: len(finished)]
        assert all(TEXT.startswith(block.text) for block in response.blocks if block.kind == "partial")
        assert response.status == "broken" or response.blocks == full.blocks
        assert response.tokens.output_tokens <= full.tokens.output_tokens
        assert drift == []
        statuses.add(response.status)
    assert statuses == {"broken", "completed"}


def mutations(value):
    """The value with one of its parts, at any depth, replaced by each type of JSON."""
    yield from (None, True, -1.5, "x", [["x"]], {"x": {}})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for mutant in mutations(value[key]):
                changed = copy.copy(value)
                changed[key] = mutant
                yield changed


@each_family
def test_a_field_of_the_wrong_type_stops_no_parser(family):
    reply = Reply("Hi.", [ToolCall("read", {})], "Hm.")
    module, sent = family_of(URLS[family]), streamed(family, reply)
    for mutant in mutations(sent):
        response, _ = parse(family, sse(mutant if isinstance(mutant, list) else [mutant]))
        assert all(isinstance(block.text, str) for block in response.blocks)
    history = [user([{"type": "text", "text": "Go."}]), *replayed(family, reply), result(family, "c", "ok")]
    for mutant in mutations(history):
        parsed = read_request(module, as_bytes(request(family, mutant)), None, (0, 0), lambda _: None)
        assert all(isinstance(block.text, str) for message in parsed.history for block in message.blocks)


def flushed(encoding, pieces):
    """A compressed stream that was never ended."""
    if encoding == "br":
        packer = brotli.Compressor()
        return b"".join(packer.process(piece) + packer.flush() for piece in pieces)
    packer, mode = {
        "gzip": (zlib.compressobj(wbits=31), zlib.Z_SYNC_FLUSH),
        "zstd": (zstandard.ZstdCompressor().compressobj(), zstandard.COMPRESSOBJ_FLUSH_BLOCK),
    }[encoding]
    return b"".join(packer.compress(piece) + packer.flush(mode) for piece in pieces)


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd"])
def test_a_compressed_stream_that_breaks_keeps_what_arrived(encoding):
    pieces = [sse([event]) for event in streamed("anthropic", "Hello there, you.")[:4]]
    packed, plain = flushed(encoding, pieces), b"".join(pieces)
    assert all(plain.startswith(decoded(packed[:cut], encoding)) for cut in range(len(packed)))
    tape, headers = Tape(), {"content-encoding": encoding}
    tape.exchange(
        URLS["anthropic"], request("anthropic", "Hi."), packed, (), headers, ending="upstream_abort"
    )
    tables = tape.fold()
    assert tables.texts("partial") == ["Hello there"]
    assert [(call["status"], call["input_tokens"]) for call in tables.calls] == [("broken", 1000)]


def test_encodings_may_be_stacked_or_come_in_several_members():
    assert decoded(brotli.compress(gzip.compress(b"one")), "gzip, BR") == b"one"
    assert decoded(gzip.compress(b"one") + gzip.compress(b"two"), "gzip") == b"onetwo"
    assert decoded(zstandard.compress(b"one") + zstandard.compress(b"two"), "zstd") == b"onetwo"
    assert decoded(b"not gzip", "gzip") is None
    assert decoded(b"one", "lzma") is None


# Odd characters


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    if request.param == "sqlite":
        yield None
    else:
        with contextlib.closing(Postgres(request.getfixturevalue("database_url"))) as database:
            yield database


def test_odd_characters_stop_nothing(db):
    def spelled(body):
        return body.replace(b"@", rb"\u0000").replace(b"#", rb"\ud800").replace(b"~", b"\xff")

    odd, kept = "a@b#c~d\u2028e\\u0000", "a\ufffdb\ufffdc\ufffdd\u2028e\\u0000"
    tape = Tape()
    for family, url in URLS.items():
        reply = Reply(odd, [ToolCall("read@", {"path": odd})])
        history, headers = [user(odd)], {"session-id": family, "user-agent": "odd\0/1"}
        fields = {"metadata": {"cwd": odd}, "tools": [{"name": odd}], "new@": 1}
        for answer in (reply, Reply("Done.")):
            sent = streamed(family, answer)
            body = as_bytes(request(family, history, **fields))
            tape.exchange(url, spelled(body), spelled(sse([{"type": odd}, *sent])), headers)
            history = [user(odd), *replayed(family, reply), result(family, reply.tool_calls[0].id, odd)]
        tape.exchange(url, request(family, history), b"\0\xff gateway", headers, status=502)
    tables = fold([tape.messages], db=db)
    assert tables.dead_letters == []
    assert tables.texts("prompt", "assistant", "tool_result") == [kept, kept, kept, "Done."] * 3
    assert [json.loads(text) for text in tables.texts("tool_call")] == [{"path": kept}] * 3
    assert [call["status"] for call in tables.calls] == ["completed", "completed", "failed"] * 3
    assert {session["directory"] for session in tables.sessions} == {kept}
    assert "field new\ufffd" in {row["what"] for row in tables.drift}


# Other vendors


def test_the_upstream_sets_the_price_before_the_model_does():
    tape = Tape()
    hosts = ("api.x.ai", "gateway.example.com", "api.openai.com")
    for host in hosts:
        sent = whole("chat", "Hi.", bill("chat", model="grok-3"))
        # xAI counts reasoning beside the completion, and in the total.
        sent["usage"] |= {"total_tokens": 5100, "completion_tokens_details": {"reasoning_tokens": 10}}
        tape.exchange(f"https://{host}/v1/chat/completions", request("chat", host), sent)
    direct, gateway, elsewhere = tape.fold().calls
    assert (direct["output_tokens"], direct["reasoning_tokens"]) == (100, 10)
    assert direct["cost_usd"] == gateway["cost_usd"] == Decimal("0.0075")  # 3 / 0.75 / 15 per million
    assert direct["provider"] == gateway["provider"] == "x-ai"
    assert elsewhere["cost_usd"] is None


def test_chat_vendors_that_number_their_calls_from_zero_in_each_answer():
    tape, history = Tape(), [user("Go.")]
    for path in "ab":
        call = {"id": "call_0", "function": {"name": "read", "arguments": path}}
        message = {"role": "assistant", "tool_calls": [call]}
        answer = {"id": "1", "choices": [{"message": message, "finish_reason": "tool_calls"}]}
        tape.exchange(CHAT_URL, request("chat", history), answer)
        history += [message, result("chat", "call_0", f"text of {path}")]
    ask(tape, "chat", history, "Done.")
    tables = tape.fold()
    assert [item["text"] for item in tables.items] == ["Go.", "a", "text of a", "b", "text of b", "Done."]
    assert len(tables.calls) == 3


def test_a_chat_stream_without_usage_is_unpriced():
    tape = Tape()
    tape.exchange(CHAT_URL, request("chat", "Hi."), [*streamed("chat", "Hello.")[:-1], b"[DONE]"])
    (call,) = tape.fold().calls
    assert (call["status"], call["usage"], call["cost_usd"]) == ("completed", None, None)


# Sockets


def frames(tape, sent, received, socket="one", **facts):
    tape.exchange(RESPONSES_URL, sent, received, {"session-id": "s"}, socket=socket, status=101, **facts)


def turn(prompt):
    return request("responses", prompt, type="response.create")


def test_session_update_changes_the_instructions_of_its_own_socket():
    tape = Tape()
    for update in ({"instructions": "Be brief.", "tools": [{"name": "read"}]}, {"instructions": "Be kind."}):
        frames(tape, {"type": "session.update", "session": update}, [])
        frames(tape, None, [{"type": "session.updated", "session": update}])
        frames(tape, turn("Hi."), streamed("responses", "Hello."))
    frames(tape, turn("Hi."), streamed("responses", "Hello."), socket="two")
    tables = tape.fold()
    text = {row["id"]: row["text"] for row in tables.preambles}
    used = [(text.get(call["system_id"]), text.get(call["tools_id"])) for call in tables.calls]
    assert used == [("Be brief.", '[{"name":"read"}]'), ("Be kind.", '[{"name":"read"}]'), (None, None)]
    assert tables.drift == []


@pytest.mark.parametrize(
    ("ending", "status", "stop_reason", "error"),
    [
        ({}, "completed", "completed", None),
        ({"status": "completed"}, "completed", "completed", None),
        ({"status": "cancelled", "status_details": {"reason": "turn"}}, "interrupted", "turn", None),
        ({"status": "failed", "status_details": {"error": {"message": "No."}}}, "failed", None, "No."),
    ],
)
def test_response_done_ends_a_turn(ending, status, stop_reason, error):
    tape, (*progress, last) = Tape(), streamed("responses", "Hello.")
    del last["response"]["status"]
    frames(tape, turn("Hi."), [*progress, {"type": "response.done", "response": last["response"] | ending}])
    tables = tape.fold()
    (call,) = tables.calls
    assert (call["status"], call["stop_reason"], call["error"]) == (status, stop_reason, error)
    assert (call["cost_usd"], tables.texts("assistant")) == (Decimal("0.00485"), ["Hello."])


@pytest.mark.parametrize("when", ["during the turn", "after it"])
def test_codex_rate_limits_carries_quota(when):
    tape, quota = Tape(), {"plan_type": "plus", "rate_limits": {"primary": {"used_percent": 12.5}}}
    reading = [{"type": "codex.rate_limits"} | quota]
    frames(tape, turn("Hi."), reading * (when == "during the turn") + streamed("responses", "Hello."))
    if when == "after it":
        frames(tape, None, reading)
    tables = tape.fold()
    assert [call["rate_limits"] for call in tables.calls] == [quota]
    assert tables.drift == []


def test_a_binary_frame_leaves_a_record_with_no_content():
    tape = Tape()
    frames(tape, None, [], omitted="binary")
    tables = tape.fold()
    (entry,) = json.loads("".join(har(tables.db, None)))["log"]["entries"]
    assert entry["comment"] == "body omitted: binary"
    assert entry["request"]["postData"]["text"] == entry["response"]["content"]["text"] == ""
    assert tables.calls == tables.items == tables.dead_letters == []


# Requests

STYLES = ({"separators": (",", ":")}, {}, {"indent": 2}, {"indent": "\t", "separators": (" ,\r", " : ")})
WORDS = ("go", '"}],', "[0]", "0", "\\", "é🙂", "\0", "\ud800", '{"role":"user"}', "")


@each_family
@pytest.mark.parametrize("style", STYLES)
def test_the_layout_of_a_request_changes_no_row(family, style):
    def rows(**style):
        tape, history = Tape(), []
        for number, answer in enumerate(answers):
            history.append(user(f"Prompt {number}"))
            body = request(family, history, tools=[{"name": "read"}], metadata={"session_id": "s"})
            tape.exchange(URLS[family], b" \n" + utf8(body, **style), answer)
            history.append({"role": "assistant", "content": "Yes."})
        return tape.fold().all()

    answers = [streamed(family, "Yes.") for _ in range(3)]
    laid_out = rows(**style)
    assert laid_out == rows(separators=(",", ":"))
    assert [item["kind"] for item in laid_out["items"]] == ["prompt", "assistant"] * 3


@each_family
def test_parsing_against_a_base_equals_parsing_from_scratch(family):
    def message():
        text = "".join(rng.choices(WORDS, k=rng.randrange(3)))
        said = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        return rng.choice([user(text), user(text), said, result(family, text, text), {}, rng.randrange(20)])

    def view(parsed):
        return parsed.history, {name: parsed.get(name) for name in parsed.fields}

    module, reused = family_of(URLS[family]), 0
    for seed in range(300):
        rng = random.Random(seed)
        style, history, base, old = rng.choice(STYLES), [], None, b""
        names = rng.sample(["model", "tools", "metadata", module.HISTORY], 4)
        for _ in range(10):
            if rng.random() < 0.3:
                history = history[: rng.randrange(len(history) + 1)]
            history = history + [message() for _ in range(rng.randrange(3))]
            # Another field may hold the same bytes as the history.
            fields = {"model": "m", "tools": history if seed % 5 == 0 else [0], module.HISTORY: history}
            fields["metadata"] = rng.choice(WORDS) if rng.random() < 0.2 else ""
            body = json.dumps({name: fields[name] for name in names}, **style).encode()
            base = read_request(module, body, base, overlap(old, body), lambda _: None)
            assert view(base) == view(read_request(module, body, None, (0, 0), lambda _: None)), seed
            old, reused = body, reused + base.reused
    assert reused > 1000


def test_an_input_that_is_one_string_is_a_prompt():
    tape = Tape()
    tape.exchange(RESPONSES_URL, {"model": "gpt-5.4", "input": "Hi."}, whole("responses", "Hello."))
    assert tape.fold().texts("prompt", "assistant") == ["Hi.", "Hello."]


def test_an_unreadable_request_keeps_its_cost():
    tape = Tape()
    tape.exchange(RESPONSES_URL, b'{"input": [', whole("responses", "Hello."))
    tables = tape.fold()
    assert [call["cost_usd"] for call in tables.calls] == [Decimal("0.00485")]
    assert [row["cause"].partition(":")[0] for row in tables.dead_letters] == ["the request cannot be read"]


# Drift


@pytest.mark.parametrize(
    ("family", "message", "what"),
    [
        ("anthropic", {"role": "assistant", "content": [{"type": "hologram"}]}, "block hologram"),
        ("responses", {"type": "hologram"}, "item hologram"),
        ("chat", {"role": "hologram"}, "role hologram"),
    ],
)
def test_what_is_unknown_is_counted_and_the_rest_is_kept(family, message, what):
    tape, novel = Tape(), {"type": "novel", "object": "novel"}
    body = request(family, [message, user("Hi.")], mood="calm")
    tape.exchange(URLS[family], body, [novel, b"not JSON", novel, *streamed(family, "Hello.")])
    tape.exchange("https://api.openai.com/v1/novel", {}, {})
    tables = tape.fold()
    assert {row["what"]: row["count"] for row in tables.drift} == {
        what: 1,
        "field mood": 1,
        "event novel": 2,
        "event that is not JSON": 1,
        "path https://api.openai.com/v1/novel": 1,
    }
    assert tables.texts("prompt", "assistant") == ["Hi.", "Hello."]
    assert [call["status"] for call in tables.calls] == ["completed"]
