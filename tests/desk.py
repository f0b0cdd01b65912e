"""What the tests of a laptop share: a launch to talk through, a link to the broker, and ways to search."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading
from collections import defaultdict

import httpx
from aiokafka import AIOKafkaConsumer, TopicPartition
from dialects import request
from fake_provider import FakeProvider, Reply

from turnlog.proxy_edge.health import laptop_status
from turnlog.proxy_edge.spool import Spool
from turnlog.topics import codec
from turnlog.topics.bases import Bases
from turnlog.topics.records import Exchange
from turnlog.topics.settings import Settings

WAITING_CHILD = "import os, sys; print(os.environ['ANTHROPIC_BASE_URL'], flush=True); sys.stdin.read()"


class Launch(contextlib.ExitStack):
    """`turnlog run` before a fake provider. Its child only waits, and the test makes the calls."""

    def __init__(self, laptop, cwd=None, upstream="{url}", **variables):
        super().__init__()
        self.provider = self.enter_context(FakeProvider([]))
        url = upstream.format(url=self.provider.url, port=self.provider.port)
        self.process = laptop.start(
            *("run", "--", sys.executable, "-c", WAITING_CHILD),
            env={"ANTHROPIC_BASE_URL": url} | variables,
            cwd=cwd or laptop.folder,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.enter_context(self.process)
        self.callback(self.process.kill)
        self._client = self.enter_context(httpx.Client(trust_env=False, timeout=60))
        self._url = None

    def ask(self, history, reply="Done.", session="one", headers=(), query="", **options):
        """Asserts that the call succeeds."""
        self._url = self._url or self.process.stdout.readline().strip()
        self.provider.replies.append(Reply(reply) if isinstance(reply, str) else reply)
        answer = self._client.post(
            f"{self._url}/v1/messages{query}",
            headers={"x-claude-code-session-id": session, **dict(headers)},
            **options or {"json": request("anthropic", history)},
        )
        assert (answer.status_code, "message_stop" in answer.text) == (200, True)

    def finish(self, status=0):
        """The lines on stderr. It returns only once nothing holds the launch's pipes."""
        _, errors = self.process.communicate(timeout=60)
        assert self.process.returncode == status, errors
        return errors.splitlines()


class Link(contextlib.AbstractContextManager):
    """A way to the broker whose `state` is "up", "down" (it hangs up) or "silent" (it swallows all)."""

    def __init__(self, broker_port, state="up"):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._ports = broker_port, self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self._ports[1]}"
        self.state, self._sockets = state, []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.state = "down"
        while self._sockets:
            _hang_up(self._sockets.pop())

    def __exit__(self, *_):
        self.cut()
        _hang_up(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                if self.state == "down":
                    client.close()
                    continue
                ends = [client, socket.create_connection(("127.0.0.1", self._ports[0]))]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target):
        # The broker names itself in its metadata, and clients would go there directly.
        real, own = (b"127.0.0.1" + port.to_bytes(4) for port in self._ports)
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if self.state == "up":
                    target.sendall(data.replace(real, own))
        _hang_up(target)


def _hang_up(end):
    with contextlib.suppress(OSError), end:
        end.shutdown(socket.SHUT_RDWR)


def status(laptop):
    return laptop_status(Settings(laptop.env))


def spooled(settings):
    """The spool's messages, which stay in it."""
    with Spool(settings) as spool:
        return [each.message for each in next(spool.batches(2**40), [])]


def on_topic(env, topic):
    """Every message, in order within each partition."""

    async def read():
        async with AIOKafkaConsumer(bootstrap_servers=env["TURNLOG_KAFKA"], fetch_max_wait_ms=10) as consumer:
            name = f"{env['TURNLOG_TOPIC_PREFIX']}.{topic}"
            partitions = [TopicPartition(name, n) for n in range(int(env["TURNLOG_PARTITIONS"]))]
            consumer.assign(partitions)
            await consumer.seek_to_beginning()
            missing, values = sum((await consumer.end_offsets(partitions)).values()), []
            while len(values) < missing:
                values.append((await consumer.getone()).value or b"")
            return values

    return asyncio.run(read())


def records(messages):
    """Each record once, in the order of first arrival: its head, its record and its two bodies."""
    parts, bases = defaultdict(dict), defaultdict(Bases)
    for head, piece in map(codec.split, messages):
        parts[head.record_id][head.part] = head, piece
    for heads, pieces in (zip(*each.values(), strict=True) for each in parts.values()):
        record, response, patch = codec.decode(head := heads[0], b"".join(pieces))
        body = b""
        if isinstance(record, Exchange) and record.request:
            body = bases[head.session].restore(head, record.request, patch)[0].body
        yield head, record, body, response


def readable(messages):
    """All that raw messages hold, as text."""
    return "\n".join(
        f"{head!r} {record!r} {body.decode()} {response.decode()}"
        for head, record, body, response in records(messages)
    )
