"""Both ends of the relay as blocking sockets, so that a test chooses and sees every byte, in order."""

import contextlib
import queue
import socket
import sys

import pytest

from turnlog.proxy_edge.background import BackgroundRelay
from turnlog.proxy_edge.routes import Routes

PATIENCE_S = 20


class End:
    def __init__(self, connection):
        self.socket = connection
        connection.settimeout(PATIENCE_S)
        self.file = connection.makefile("rb")
        self.read = self.file.read

    def send(self, *lines, body=b""):
        """Sends a head made of `lines`, if there are any, then `body`."""
        head = "".join(f"{line}\r\n" for line in (*lines, "")) if lines else ""
        self.socket.sendall(head.encode() + body)

    def head(self):
        lines = []
        while line := self.file.readline().rstrip(b"\r\n"):
            lines.append(line.decode())
        return lines

    def status(self):
        return int(self.head()[0].split()[1])

    def chunk(self):
        size = int(self.file.readline(), 16)
        return self.read(size + 2)[:size]

    def rest(self):
        """All that arrives until the other side closes."""
        try:
            return self.read()
        except ConnectionResetError:
            return b""

    def close(self):
        self.file.close()
        self.socket.close()


class Wire(contextlib.ExitStack):
    """A relay whose upstreams are all one listening socket. Variables may name its {upstream} port."""

    def __init__(self, **variables):
        super().__init__()
        self.upstream = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.upstream.settimeout(PATIENCE_S)
        self.upstream_port = self.upstream.getsockname()[1]
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.host = f"Host: 127.0.0.1:{self.port}"
        variables = {
            "ANTHROPIC_BASE_URL": "http://127.0.0.1:{upstream}",
            "OPENAI_BASE_URL": "http://127.0.0.1:{upstream}/v1",
        } | variables
        environ = {k: v.format(upstream=self.upstream_port, edge=self.port) for k, v in variables.items()}
        self._submitted = queue.SimpleQueue()
        self.relay = BackgroundRelay(listener, Routes(self.port, environ), environ, self._submitted.put)
        self.callback(self.relay.stop)

    def connect(self):
        return self._end(socket.create_connection(("127.0.0.1", self.port)))

    def accept(self, tls=None):
        connection = self.upstream.accept()[0]
        return self._end(tls.wrap_socket(connection, server_side=True) if tls else connection)

    def post(self, path="/v1/messages", body=b"{}", headers=()):
        client = self.connect()
        client.send(f"POST {path} HTTP/1.1", self.host, *headers, f"Content-Length: {len(body)}", body=body)
        return client

    def call(self, path="/v1/messages", body=b"{}"):
        """Returns both ends once the upstream holds the request."""
        client, server = self.post(path, body), self.accept()
        server.head()
        assert server.read(len(body)) == body
        return client, server

    def observed(self):
        return self._submitted.get(timeout=PATIENCE_S)

    def left_at_exit(self):
        self.relay.stop()
        return [self._submitted.get() for _ in range(self._submitted.qsize())]

    def _end(self, connection):
        return self.enter_context(contextlib.closing(End(connection)))


@pytest.fixture(params=["fastest loop", "asyncio"])
def wire(request, monkeypatch):
    if request.param == "asyncio":
        monkeypatch.setitem(sys.modules, "uvloop", None)
    with Wire() as wire:
        yield wire


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def pieces(observed):
    return [piece for _, piece in observed.response]
