import itertools
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire_ends import pieces, wire  # noqa: F401

from turnlog.proxy_edge import plain, turns
from turnlog.proxy_edge.frames import Frames, Message
from turnlog.proxy_edge.observed import Observed

# ruff: noqa: F811

UPGRADE = ["Connection: Upgrade", "Upgrade: websocket"]
OFFER = [*UPGRADE, "Sec-WebSocket-Key: a2V5", "Sec-WebSocket-Extensions: permessage-deflate"]
ACCEPT = ["HTTP/1.1 101 Switching Protocols", *UPGRADE, "x-codex-turn-state: sticky"]
CREATE, INTERRUPT, DELTA, DONE, LIMITS = (
    json.dumps({"type": kind}).encode()
    for kind in ("response.create", "response.interrupt", "response.delta", "response.completed", "limits")
)
TEXT, BINARY, CLOSE, PING, DEFLATED = 0x81, 0x82, 0x88, 0x89, 0xC1


def frame(payload, first=TEXT, mask=b""):
    size = len(payload)
    code, width = (size, 0) if size < 126 else (126, 2) if size < 2**16 else (127, 8)
    if mask:
        payload = bytes(byte ^ key for byte, key in zip(payload, itertools.cycle(mask)))
    return bytes([first, code | (0x80 if mask else 0)]) + size.to_bytes(8)[8 - width :] + mask + payload


def masked(payload, first=TEXT):
    return frame(payload, first, b"\x01\x80\xfe\x37")


def open_socket(wire, path="/v1/responses", greeting=b""):
    client = wire.connect()
    client.send(f"GET {path} HTTP/1.1", wire.host, *OFFER)
    server = wire.accept()
    assert [line.lower() for line in server.head()[2:]] == [line.lower() for line in OFFER]
    server.send(*ACCEPT, body=greeting)
    assert client.head() == ACCEPT
    return client, server


def carry(sender, receiver, data):
    sender.send(body=data)
    assert receiver.read(len(data)) == data


def test_each_turn_is_submitted_while_the_socket_stays_open(wire):
    client, server = open_socket(wire)
    seen = []
    for _ in range(2):
        carry(client, server, masked(CREATE))
        carry(server, client, frame(DELTA) + frame(b"alive?", PING) + frame(DONE))
        seen.append(wire.observed())
    for turn in seen:
        assert (turn.request, pieces(turn), turn.ending) == ([CREATE], [DELTA, DONE], "complete")
        assert (turn.status, turn.response_headers[-1]) == (101, ("x-codex-turn-state", "sticky"))
    assert seen[0].socket and seen[0].socket == seen[1].socket
    assert wire.left_at_exit() == []


def test_frames_right_behind_the_handshake_are_not_lost(wire):
    client, _ = open_socket(wire, greeting=frame(LIMITS))
    assert client.read(len(frame(LIMITS))) == frame(LIMITS)
    assert pieces(wire.observed()) == [LIMITS]


@pytest.mark.parametrize("goodbye", [b"", frame((4001).to_bytes(2) + b"why", CLOSE)])
@pytest.mark.parametrize("ending", ["client_abort", "upstream_abort"])
def test_a_close_in_mid_turn_is_passed_on_as_it_came(wire, goodbye, ending):
    client, server = open_socket(wire)
    carry(client, server, masked(CREATE))
    carry(server, client, frame(DELTA))
    closer, other = (client, server) if ending == "client_abort" else (server, client)
    closer.send(body=goodbye)
    closer.close()
    assert other.rest() == goodbye
    turn = wire.observed()
    assert (turn.ending, pieces(turn)) == (ending, [DELTA])


def test_a_turn_that_is_open_at_exit_is_submitted(wire):
    carry(*open_socket(wire), masked(CREATE))
    assert [turn.ending for turn in wire.left_at_exit()] == ["client_abort"]


def test_a_refused_upgrade_keeps_its_status_headers_and_body(wire):
    client = wire.connect()
    client.send("GET /v1/responses HTTP/1.1", wire.host, *OFFER)
    server = wire.accept()
    server.head()
    refusal = ["HTTP/1.1 426 Upgrade Required", "x-why: policy", "Content-Length: 7"]
    server.send(*refusal, body=b"use SSE")
    assert (client.head(), client.read(7)) == (refusal, b"use SSE")
    assert wire.left_at_exit() == []


def test_other_sockets_are_relayed_at_any_size_and_not_recorded(wire):
    client, server = open_socket(wire, "/v1/other")
    large = frame(bytes(range(256)) * 100_000, BINARY)
    with ThreadPoolExecutor() as pool:
        for sender, receiver in ((client, server), (server, client)):
            pool.submit(sender.send, body=large)
            assert receiver.read(len(large)) == large
    assert wire.left_at_exit() == []


def test_a_frame_that_cannot_be_read_does_not_break_the_socket(wire):
    client, server = open_socket(wire)
    carry(client, server, masked(b"\xff not deflate", DEFLATED))
    carry(server, client, frame(DONE))
    assert [turn.omitted for turn in wire.left_at_exit()] == ["binary"]


def cut(*traffic):
    submitted = []
    cutter = turns.Turns(Observed("GET", "/responses", [], 0.0), submitted.append)
    for side, data in traffic:
        cutter.feed(side, data)
    cutter.close("client")
    return [(turn.request, pieces(turn), turn.omitted or turn.ending) for turn in submitted]


def test_other_frames_stand_alone_and_leave_the_turn_open():
    assert cut(
        ("server", frame(LIMITS)),
        ("client", masked(CREATE) + masked(INTERRUPT) + masked(b"audio", BINARY)),
        ("server", frame(DONE)),
    ) == [
        ([], [LIMITS], "complete"),
        ([INTERRUPT], [], "complete"),
        ([], [], "binary"),
        ([CREATE], [DONE], "complete"),
    ]


def test_queued_turns_are_answered_in_order():
    second = b'{"type":"response.create","n":2}'
    assert cut(("client", masked(CREATE) + masked(second)), ("server", frame(DONE) + frame(DELTA))) == [
        ([CREATE], [DONE], "complete"),
        ([second], [DELTA], "client_abort"),
    ]


def test_the_first_close_frame_names_the_closer():
    traffic = ("client", masked(CREATE)), ("server", frame(b"", CLOSE)), ("client", masked(b"", CLOSE))
    assert cut(*traffic) == [([CREATE], [], "upstream_abort")]


def test_a_turn_over_the_limit_loses_only_its_large_side(monkeypatch):
    monkeypatch.setattr(turns, "MAX_BODY_BYTES", 500)
    assert cut(
        ("client", masked(CREATE + b" " * 500)),
        ("server", frame(DONE)),
        ("client", masked(CREATE)),
        ("server", frame(DELTA) * 50 + frame(DONE)),
        ("client", masked(CREATE)),
        ("server", frame(DONE)),
    ) == [([], [DONE], "too_large"), ([CREATE], [], "too_large"), ([CREATE], [DONE], "complete")]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (rb' { "type" : "error"}', "error"),
        (rb'{"item":{"type":"error"},"text":"\ud83d","type":"response.delta"}', "response.delta"),
        (rb'{"type":"\u0065rror"}', "error"),
        (rb'{"item":{"type":"error"}}', None),
        (b'["type"]', None),
        (b"\xff", None),
        pytest.param(b"[" * 100_000, None, id="deep"),
    ],
)
def test_only_the_top_level_type_counts(text, kind):
    assert turns.frame_type(text) == kind


@pytest.mark.parametrize("step", [1, 7, 10**9])
def test_messages_are_read_however_they_are_cut_masked_and_compressed(step):
    deflater = zlib.compressobj(wbits=-15)

    def deflated(text):
        return (deflater.compress(text) + deflater.flush(zlib.Z_SYNC_FLUSH))[:-4]

    long, huge = b"0123456789" * 7000, b"again " * 1_000_000
    first = deflated(b"hello")
    stream = b"".join(
        [
            masked(b"frag", 0x01) + masked(b"", PING) + masked(b"men", 0x00) + masked(b"ts", 0x80),
            masked(b"") + masked(long[:300]) + masked(long),
            masked(first[:3], 0x41) + masked(first[3:], 0x80),
            frame(deflated(huge), DEFLATED) + frame(deflated(b"again again"), DEFLATED),
        ]
    )
    frames = Frames(limit=100_000)
    assert [m for at in range(0, len(stream), step) for m in frames.feed(stream[at : at + step])] == [
        *(Message(1, text) for text in (b"fragments", b"", long[:300], long, b"hello")),
        Message(1, huge[:256], too_large=True),
        Message(1, b"again again"),
    ]


def test_a_socket_stays_in_the_session_that_it_last_named(monkeypatch):
    def session(socket, name=None):
        sent = json.dumps({"client_metadata": {"session_id": name}}).encode()
        return reader.read(Observed("GET", "/responses", [], 0, [sent], socket=socket)).session

    monkeypatch.setattr(plain, "MAX_SOCKETS", 2)
    reader = plain.Reader("launch")
    assert [session("a"), session("a", "one"), session("b", "two")] == ["launch", "one", "two"]
    assert [session("b"), session("a"), session(None)] == ["two", "one", "launch"]
    assert [session("c", "three"), session("a"), session("b")] == ["three", "one", "launch"]
