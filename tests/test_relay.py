import contextlib
import gzip
import select
import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire_ends import Wire, chunked, pieces, wire  # noqa: F401

from turnlog.proxy_edge import relay

# ruff: noqa: F811

STREAM = ("HTTP/1.1 200 OK", "Content-Type: text/event-stream", "Transfer-Encoding: chunked")
EMPTY = ("HTTP/1.1 200 OK", "Content-Length: 0")


def test_both_directions_arrive_unchanged(wire):
    body, answer = gzip.compress(b"question"), gzip.compress(b"answer")
    target = "/v1/messages?beta=true&a=%2f+%7E&a"
    headers = ["X-Twice: 1", "X-Twice: 2", "Content-Encoding: gzip", f"X-Long: {'x' * 50_000}"]
    client, server = wire.post(target, body, headers), wire.accept()
    host, length = f"Host: 127.0.0.1:{wire.upstream_port}", f"Content-Length: {len(body)}"
    assert server.head() == [f"POST {target} HTTP/1.1", host, *headers, length]
    assert server.read(len(body)) == body
    head = ["HTTP/1.1 429 Slow Down", "Set-Cookie: a=1", "Set-Cookie: b=2", "Content-Encoding: gzip"]
    head.append(f"Content-Length: {len(answer)}")
    server.send(*head, body=answer)
    assert (client.head(), client.read(len(answer))) == (head, answer)
    seen = wire.observed()
    assert (seen.url, seen.status) == (f"http://127.0.0.1:{wire.upstream_port}{target}", 429)
    assert (b"".join(seen.request), b"".join(pieces(seen)), seen.ending) == (body, answer, "complete")

    client.send("GET /v1/models/a%2Fb/../c HTTP/1.1", wire.host, "X-A: 1", "x-a: 2")
    assert server.head() == ["GET /v1/models/a%2Fb/../c HTTP/1.1", host, "X-A: 1", "X-A: 2"]  # no cookie


def test_each_piece_is_passed_on_before_the_next_exists(wire):
    client = wire.connect()
    client.send("POST /v1/responses HTTP/1.1", wire.host, "Transfer-Encoding: chunked", body=chunked(b"{"))
    server = wire.accept()
    assert (server.head()[-1], server.chunk()) == ("Transfer-Encoding: chunked", b"{")
    client.send(body=chunked(b"}") + chunked(b""))
    assert (server.chunk(), server.chunk()) == (b"}", b"")
    server.send(*STREAM)
    assert client.head() == list(STREAM)
    for event in (b"data: 1\n\n", b"data: 2\n\n", b""):
        server.send(body=chunked(event))
        assert client.chunk() == event
    assert pieces(wire.observed()) == [b"data: 1\n\n", b"data: 2\n\n"]


@pytest.mark.parametrize(
    ("request_line", "answer"),
    [
        ("POST /v1/messages/count_tokens", EMPTY),
        (
            "GET /v1/responses",
            ("HTTP/1.1 307 Elsewhere", "Location: http://a.test/next", "Content-Length: 0"),
        ),
        ("HEAD /", ("HTTP/1.1 200 OK", "Content-Length: 12")),
        ("DELETE /v1/files/1", ("HTTP/1.1 204 No Content",)),
    ],
)
def test_noise_is_relayed_and_not_recorded(wire, request_line, answer):
    client = wire.connect()
    client.send(f"{request_line} HTTP/1.1", wire.host)
    server = wire.accept()
    assert server.head()[0] == f"{request_line} HTTP/1.1"
    server.send(*answer)
    assert client.head() == list(answer)
    assert wire.left_at_exit() == []


def test_a_redirect_comes_back_through_the_edge(wire):
    client, server = wire.call("/openai/v1/responses")
    moved = f"Location: http://127.0.0.1:{wire.upstream_port}/v1/eu/responses"
    server.send("HTTP/1.1 307 Elsewhere", moved, "Content-Length: 0")
    assert client.head()[1] == "Location: /openai/v1/eu/responses"


def test_a_client_that_expects_100_continue_gets_it(wire):
    client = wire.connect()
    client.send("POST /v1/messages HTTP/1.1", wire.host, "Expect: 100-continue", "Content-Length: 2")
    assert client.status() == 100
    client.send(body=b"{}")
    server = wire.accept()
    assert (server.head()[2:], server.read(2)) == (["Content-Length: 2"], b"{}")
    server.close()
    assert client.status() == 502


def test_a_broken_stream_stays_broken(wire):
    client, server = wire.call()
    server.send(*STREAM, body=chunked(b"half"))
    server.close()
    assert (client.status(), client.rest()) == (200, chunked(b"half"))
    seen = wire.observed()
    assert (seen.ending, pieces(seen)) == ("upstream_abort", [b"half"])


@pytest.mark.parametrize("status", [0, 200])
def test_a_client_that_leaves_ends_the_upstream_call(wire, status):
    client, server = wire.call()
    if status:
        server.send(*STREAM)
        client.head()
    client.close()
    assert server.rest() == b""
    seen = wire.observed()
    assert (seen.status, seen.ending, seen.request) == (status, "client_abort", [b"{}"])


def test_an_unreachable_upstream_gives_502_and_a_whole_record(wire):
    wire.upstream.close()
    body = b"x" * 5_000_000
    assert wire.post(body=body).status() == 502
    seen = wire.observed()
    assert (seen.status, seen.ending, b"".join(seen.request)) == (0, "upstream_abort", body)


def test_an_early_answer_still_records_the_whole_request(wire):
    client = wire.connect()
    client.send("POST /v1/messages HTTP/1.1", wire.host, "Content-Length: 4", body=b"ab")
    server = wire.accept()
    server.head()
    server.send("HTTP/1.1 401 Unauthorized", "Content-Length: 0")
    assert client.status() == 401
    client.send(body=b"cd")
    seen = wire.observed()
    assert (seen.status, seen.ending, b"".join(seen.request)) == (401, "complete", b"abcd")


def test_an_upstream_that_speaks_nonsense_gives_502_not_400(wire):
    client, server = wire.call()
    server.send("nonsense")
    assert client.status() == 502


def test_many_calls_are_open_at_once_and_all_are_submitted_at_exit(wire):
    calls = [wire.call() for _ in range(101)]
    assert [seen.ending for seen in wire.left_at_exit()] == ["client_abort"] * len(calls)


def test_a_body_over_the_limit_is_relayed_and_not_kept(wire, monkeypatch):
    monkeypatch.setattr(relay, "MAX_BODY_BYTES", 1000)
    body = bytes(range(256)) * 40_000
    with ThreadPoolExecutor() as pool:
        sending, server = pool.submit(wire.post, body=body), wire.accept()
        server.head()
        assert server.read(len(body)) == body
    server.send("HTTP/1.1 200 OK", "Content-Length: 5", body=b"usage")
    assert sending.result().status() == 200
    seen = wire.observed()
    assert (seen.omitted, seen.request, pieces(seen)) == ("too_large", [], [b"usage"])


@pytest.mark.parametrize(
    "headers",
    [
        ["Host: 127.0.0.1", "Origin: https://site.test"],
        ["Host: 127.0.0.1", "Sec-Fetch-Site: cross-site"],
        ["Host: 127.0.0.1.site.test"],
        ["Host: ["],
    ],
)
def test_browsers_and_foreign_hosts_are_refused(wire, headers):
    client = wire.connect()
    client.send("POST /v1/messages HTTP/1.1", *headers)
    assert client.status() == 403
    assert wire.left_at_exit() == []


def test_nodes_fetch_is_not_taken_for_a_browser(wire):
    wire.post(headers=["Sec-Fetch-Mode: cors"])
    assert "Sec-Fetch-Mode: cors" in wire.accept().head()


def test_a_loop_that_only_name_lookup_reveals_is_refused(monkeypatch):
    monkeypatch.setattr("turnlog.proxy_edge.routes.LOOPBACK_NAMES", ())  # blinds the check at start
    with Wire(ANTHROPIC_BASE_URL="http://127.0.0.1:{edge}") as wire:
        client = wire.post(headers=["Connection: close"])
        assert (client.status(), b"the edge itself" in client.rest()) == (502, True)


def test_a_login_in_the_upstream_url_is_sent_and_not_recorded():
    with Wire(ANTHROPIC_BASE_URL="http://me:secret@127.0.0.1:{upstream}") as wire:
        wire.post()
        assert "Authorization: Basic bWU6c2VjcmV0" in wire.accept().head()
        assert "secret" not in wire.left_at_exit()[0].url


def test_https_goes_through_the_users_proxy():
    variables = {"HTTPS_PROXY": "http://me:secret@127.0.0.1:{upstream}"}
    with Wire(ANTHROPIC_BASE_URL="https://gateway.test", **variables) as wire:
        client, proxy = wire.post(headers=["Connection: close"]), wire.accept()
        head = proxy.head()
        assert head[0] == "CONNECT gateway.test:443 HTTP/1.1"
        assert "Proxy-Authorization: Basic bWU6c2VjcmV0" in head
        proxy.send("HTTP/1.1 407 Who", "Content-Length: 0")
        assert (client.status(), b"secret" in client.rest()) == (502, False)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    key = path.with_name("key.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", path], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key)
    return str(path), context


@pytest.mark.parametrize("variable", ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "CODEX_CA_CERTIFICATE"])
def test_extra_roots_are_trusted(certificate, variable):
    path, context = certificate
    with Wire(ANTHROPIC_BASE_URL="https://127.0.0.1:{upstream}", **{variable: path}) as wire:
        client, server = wire.post(), wire.accept(context)
        server.head()
        server.send(*EMPTY)
        assert client.status() == 200


def test_an_unknown_root_is_not_trusted(certificate):
    with Wire(ANTHROPIC_BASE_URL="https://127.0.0.1:{upstream}") as wire:
        client = wire.post()
        with contextlib.suppress(OSError):  # where the system verifies, it does so after the handshake
            wire.accept(certificate[1])
        assert client.status() == 502


def test_a_socket_works_over_tls(certificate):
    path, context = certificate
    with Wire(OPENAI_BASE_URL="https://127.0.0.1:{upstream}/v1", SSL_CERT_FILE=path) as wire:
        upgrade, ping = ("Connection: Upgrade", "Upgrade: websocket"), b"\x89\x00"
        client = wire.connect()
        client.send("GET /v1/responses HTTP/1.1", wire.host, *upgrade)
        server = wire.accept(context)
        server.head()
        server.send("HTTP/1.1 101 Switching Protocols", *upgrade)
        assert client.status() == 101
        for sender, receiver in ((client, server), (server, client)):
            sender.send(body=ping)
            assert receiver.read(2) == ping
        server.close()
        assert client.rest() == b""


@pytest.mark.parametrize("request_line", ["POST http://{other}/v1/messages", "CONNECT {other}"])
def test_the_edge_is_no_proxy_to_other_addresses(wire, request_line):
    with socket.create_server(("127.0.0.1", 0)) as other:
        line = request_line.format(other=f"127.0.0.1:{other.getsockname()[1]}")
        client = wire.connect()
        client.send(f"{line} HTTP/1.1", wire.host)
        assert client.status() == 403
        assert select.select([other, wire.upstream], [], [], 0)[0] == []


@pytest.mark.parametrize("path", ["//127.0.0.1:{port}/v1/messages", "/@127.0.0.1:{port}/v1/messages"])
def test_neither_a_path_nor_a_host_header_chooses_the_upstream(wire, path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        wire.connect().send(f"GET {path.format(port=port)} HTTP/1.1", f"Host: 127.0.0.1:{port}")
        assert f"Host: 127.0.0.1:{wire.upstream_port}" in wire.accept().head()
        assert select.select([other], [], [], 0)[0] == []
