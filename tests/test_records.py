"""The raw format: deltas, chains, parts, and the headers that a record keeps."""

import json
import random
from datetime import UTC, datetime

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from turnlog.proxy_edge import chains
from turnlog.proxy_edge.headers import by_name, kept_headers, kept_url
from turnlog.proxy_edge.redact import Redactor
from turnlog.topics import codec, delta
from turnlog.topics.bases import Bases
from turnlog.topics.errors import BadRecord, TooNew
from turnlog.topics.records import LOGIN_HEADER, LaunchRecord, Provenance

NOW = datetime(2027, 1, 2, tzinfo=UTC)
HEAD = codec.Head(user="me", stream="s", seq=0, session="one", kind="launch", at=NOW)
RECORD = LaunchRecord(
    provenance=Provenance(launch_id="s", host="box", directory="/shop"),
    started_at=NOW,
    program="test",
    turnlog_version="0",
)
alike = st.text("ab", max_size=40).map(str.encode)


def noise(size, seed):
    return random.Random(seed).randbytes(size // 2).hex()


@given(alike, alike)
def test_a_delta_restores_its_body_and_shares_all_that_it_can(base, body):
    change, patch = delta.encode(body, base, 0, 0)
    assert delta.decode(change, patch, base) == body
    old, new = (each[change.prefix : len(each) - change.suffix] for each in (base, body))
    assert change.prefix + change.suffix <= min(len(base), len(body))
    assert not (old and new) or (old[0] != new[0] and old[-1] != new[-1])


def test_text_that_only_moved_is_cheap():
    text = noise(50_000, 1).encode()
    assert len(delta.encode(b"new start" + text + b"new end", b"<" + text + b">", 0, 0)[1]) < 200


def test_a_wrong_base_or_patch_is_refused():
    change, patch = delta.encode(b"one two three", b"one three", 0, 0)
    for wrong in ((patch, b"ONE three"), (patch[:-2], b"one three"), (b"", b"one three")):
        with pytest.raises(BadRecord):
            delta.decode(change, *wrong)


def test_unpacking_is_bounded(monkeypatch):
    monkeypatch.setattr(delta, "MAX_UNPACKED_BYTES", 100)
    undeclared = zstandard.ZstdCompressor(write_content_size=False).compress(b"x")
    assert delta.unpack(zstandard.compress(bytes(100))) == bytes(100)
    for packed in (zstandard.compress(bytes(101)), undeclared):
        with pytest.raises(BadRecord, match="at most 100 bytes"):
            delta.unpack(packed)


def test_a_large_record_travels_in_parts_that_a_default_broker_takes():
    response, patch = random.Random(1).randbytes(1_500_000), random.Random(2).randbytes(500_000)
    messages = list(codec.encode(HEAD, RECORD, response, patch))
    heads, pieces = zip(*map(codec.split, messages), strict=True)
    assert [(head.part, head.parts, head.record_id) for head in heads] == [(n, 3, "s:0") for n in range(3)]
    assert max(map(len, messages)) < 1_000_000
    assert codec.decode(heads[0], b"".join(pieces)) == (RECORD, response, patch)


def opened(message):
    return codec.decode(*codec.split(message))


def test_a_later_format_asks_for_an_upgrade_whatever_its_fields():
    (later,) = codec.encode(HEAD.model_copy(update={"version": codec.VERSION + 1}), RECORD)
    for message in (later, b'{"version":99}\n?'):
        with pytest.raises(TooNew, match="upgrade turnlog"):
            opened(message)


@pytest.mark.parametrize(
    "damage",
    [
        lambda message: b"",
        lambda message: message[5:],
        lambda message: message[:-5],
        lambda message: message.replace(b'"seq":0', b'"seq":-1'),
        lambda message: message.replace(b'"launch"', b'"exchange"', 1),
        lambda message: message.partition(b"\n")[0],
    ],
)
def test_a_corrupt_message_is_a_bad_record(damage):
    (message,) = codec.encode(HEAD, RECORD)
    with pytest.raises(BadRecord):
        opened(damage(message))


class Chained:
    """Encodes bodies as a writer does, and checks that a reader restores each."""

    def __init__(self):
        self.chains, self.bases, self.seq = chains.Chains(Redactor()), {}, 0

    def send(self, texts, thread=None, now=0, session="one"):
        body = json.dumps({"messages": texts}).encode()
        self.seq += 1
        change, patch = self.chains.encode(session, thread, self.seq, body, now)
        head = HEAD.model_copy(update={"seq": self.seq})
        assert self.bases.setdefault(session, Bases()).restore(head, change, patch)[0].body == body
        return change.base, len(patch)


@pytest.mark.parametrize("labelled", [True, False])
def test_interleaved_subagents_and_side_requests_do_not_defeat_the_base(labelled):
    chained, histories = Chained(), {name: [noise(20_000, name)] for name in ("main", "a", "b", "c")}
    for turn in range(2 * delta.SLOTS):
        for name, history in histories.items():
            history.append(noise(400, f"{name}{turn}"))
            _, size = chained.send(history, name if labelled else None)
            assert turn == 0 or size < 600
        chained.send([noise(2000, turn)])  # a title, or a check of a command
        assert chained.send([*histories["main"], "Suggest a prompt."], "main" if labelled else None)[1] < 100


def test_a_chain_restarts_hourly_and_after_a_drop_and_stays_in_its_session():
    chained = Chained()
    assert [chained.send(["a"], now=now)[0] for now in (0, 3600, 3601, 3602)] == [None, 1, None, 3]
    assert chained.send(["a"], now=3603, session="two")[0] is None
    chained.chains.restart()
    assert chained.send(["a"], now=3604)[0] is None


def test_the_bases_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(chains, "MEMORY_BYTES", 25_000)
    chained, body = Chained(), [noise(10_000, 1)]
    assert [chained.send(body, session=name)[0] for name in "abcba"] == [None, None, None, 2, None]


def test_only_listed_headers_are_kept_and_a_login_leaves_only_its_kind():
    dropped = "Authorization X-Api-Key Cookie Proxy-Authorization Api-Key X-Gateway-Token X-Request-Id-Token"
    headers = [(name, "Bearer sk-ant-" + "oat01") for name in dropped.split()]
    headers += [("Anthropic-Beta", "a"), ("anthropic-beta", "b"), ("X-Request-Id", "r")]
    assert kept_headers(by_name(headers), str.upper) == {
        "anthropic-beta": "A, B",
        "x-request-id": "R",
        LOGIN_HEADER: "subscription",
    }
    assert kept_headers({"authorization": "Bearer key"}, str) == {}


def test_a_url_keeps_no_login_fragment_or_unlisted_parameter():
    url = "https://me:p@ss@gateway.test:8443/v1/messages?key=k&beta=true#part"
    assert kept_url(url) == "https://gateway.test:8443/v1/messages?beta=true"
