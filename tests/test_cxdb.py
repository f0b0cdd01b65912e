"""The contract with CXDB. It runs against the fake, and also against a server at TEST_CXDB_URL."""

import contextlib
import json
import os
import random
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from crowd import CLIENTS
from dialects import ask, bill, replayed, request, result, user
from fake_cxdb import FakeCxdb, Link, Reader, assert_mirrors, said, titles
from fake_provider import Reply, ToolCall
from story import Story
from tape import MESSAGES_URL, PRICES, Tape, fold

from turnlog.agents import embedded, overview, threads
from turnlog.agents.pipeline import Pipeline
from turnlog.cli.access import order
from turnlog.sinks import generations, tables
from turnlog.sinks.cxdb import items, pending
from turnlog.sinks.cxdb.bundle import BUNDLE_ID, ITEM_TYPE, bundle
from turnlog.sinks.cxdb.client import Client, Outage, Refused
from turnlog.sinks.cxdb.sync import Sync
from turnlog.topics.records import Forget, LaunchRecord, Retry

REAL_URL = os.environ.get("TEST_CXDB_URL")
NOTE = {"item_type": "system", "system": {"kind": "info", "content": "A note."}}


@pytest.fixture(params=["fake", "real"] if REAL_URL else ["fake"])
def reader(request):
    with FakeCxdb() as fake:
        reader = Reader(fake.url if request.param == "fake" else REAL_URL)
        with contextlib.closing(reader.http):
            yield reader


class Rig:
    """A new user's tape, tables and sink."""

    def __init__(self, reader, link):
        self.reader, self.link, self.user = reader, link, f"{uuid.uuid4().hex}@example.com"
        self.tape, self.tables, self.pipeline = Tape(self.user), fold([]), Pipeline(PRICES)
        self.db, self.folded, self.history, self.dead = self.tables.db, 0, [], []
        self.client = Client(link.url)
        self.sink = Sync(self.client, lambda *letter: self.dead.append(letter))

    def talk(self, prompt, reply="Done.", session="one", **options):
        reply = Reply(reply) if isinstance(reply, str) else reply
        self.history += [user(prompt) if isinstance(prompt, str) else prompt]
        ask(self.tape, "anthropic", self.history, reply, {"x-claude-code-session-id": session}, **options)
        self.history += replayed("anthropic", reply)

    def end_launch(self, status):
        at = datetime.fromtimestamp(self.tape.now - 0.5, UTC)
        facts = {"program": "claude", "turnlog_version": "1", "ended_at": at, "exit_status": status}
        self.tape.messages += self.tape.capture.launch(
            LaunchRecord(provenance=self.tape.provenance, started_at=at, **facts)
        )
        self.tape.relaunch()

    def order(self, record, session="one"):
        self.tape.messages += order(record, self.user, session)

    def fold(self, count=None):
        batch = self.tape.messages[self.folded :][:count]
        self.folded += len(batch)
        fold([batch], self.pipeline, self.db)

    def sync(self, count=None):
        """Returns how many writes it took."""
        self.fold(count)
        before = len(self.link.writes)
        while self.sink.run(self.db):
            pass
        return len(self.link.writes) - before

    def replay(self):
        embedded.catch_up(self.db, PRICES, generations.start_replay(self.db, overview.PARSER_VERSION).id)
        generations.switch(self.db, forward=True)

    def check(self):
        assert pending.backlog(self.db) == 0
        return assert_mirrors(self.reader, self.tables, self.user)

    @property
    def context(self):
        return self.reader.find(user=self.user)[0]

    @property
    def items(self):
        return self.reader.items(self.context)


@pytest.fixture
def rig(reader):
    with Link(reader.url) as link:
        rig = Rig(reader, link)
        with contextlib.closing(rig.client):
            yield rig


@pytest.fixture
def client(rig):
    if not rig.client.has_types():
        rig.client.publish_types()
    return rig.client


def on_append(number, fault):
    """A fault for one append, counted from 0."""
    faults = iter([None] * number + [fault])
    return lambda _, path, __: next(faults, None) if path.endswith("/append") else None


def test_the_server_stores_a_repeat_but_shows_one_child_of_a_parent(reader, client):
    context = client.create()
    body = {"type_id": ITEM_TYPE, "type_version": 3, "data": NOTE, "idempotency_key": uuid.uuid4().hex}
    first, second = (reader.http.post(f"contexts/{context}/append", json=body).json() for _ in range(2))
    assert (first["depth"], second["depth"]) == (0, 1)
    repeats = [client.append(context, second["turn_id"], NOTE | {"id": "again"}) for _ in range(2)]
    assert client.tail(context, 9)[1:] == [(1, second["turn_id"], "None"), (2, repeats[1], "again")]
    assert [seen.turn_id for seen in client.tail(context, 1, before=repeats[1])] == [second["turn_id"]]
    rewritten = client.append(context, first["turn_id"], NOTE)
    assert [seen.turn_id for seen in client.tail(context, 9)] == [first["turn_id"], rewritten]


def test_the_server_tells_a_bad_item_from_a_missing_place(client):
    context = client.create()
    assert client.tail(context, 1) == client.tail(10**12, 1) == []
    for bad in ({"status": "complete"}, NOTE | {"timestamp": []}, NOTE | {"system": {"kind": "info"}}):
        with pytest.raises(Refused):
            client.append(context, 0, bad)
    with pytest.raises(Outage, match="409") as raised:
        client.append(context, 10**12, NOTE)
    assert not isinstance(raised.value, Refused)


def test_another_writer_can_publish_the_same_types_and_no_others(reader, client):
    theirs = bundle() | {"bundle_id": uuid.uuid4().hex}
    assert reader.http.put(f"registry/bundles/{theirs['bundle_id']}", json=theirs).status_code == 201
    theirs["bundle_id"] += "-other"
    del theirs["types"]["cxdb.HandoffInfo"]["versions"]["1"]["fields"]["5"]
    assert reader.http.put(f"registry/bundles/{theirs['bundle_id']}", json=theirs).status_code == 422


def test_the_types_are_published_first_and_only_if_missing(rig):
    was_missing = not rig.client.has_types()
    for prompt in ("One.", "Two."):
        rig.talk(prompt)
        rig.sync()
    published = [index for index, (_, path, _) in enumerate(rig.link.writes) if BUNDLE_ID in path]
    assert published == [0] * was_missing


def test_a_session_reads_back_as_canonical_items(rig):
    rig.tape.relaunch(git_remote="https://example.com/acme/shop.git", labels={"team": "payments"})
    reply, billed = Reply("Looking.", [ToolCall("Read", {"path": "a.py"})], "Hmm."), bill("anthropic")
    rig.talk("Fix it.", reply, billed=billed, system="A system prompt.")
    rig.talk(result("anthropic", reply.tool_calls[0].id, "print(1)"))
    rig.end_launch(0)
    rig.sync()
    start, prompt, turn, outcome, _, end = rig.items
    [session], calls = rig.tables.sessions, rig.tables.calls
    metadata = start["context_metadata"]
    assert (metadata["title"], metadata["custom"]["label.team"]) == ("Fix it.", "payments")
    assert metadata["provenance"]["on_behalf_of"] == rig.user
    labels = {"session": "one", "repository": session["repository"], "client": "unknown"}
    assert session["repository"] and rig.reader.find(user=rig.user, **labels) == [rig.context]
    assert prompt["user_input"] == {"text": "Fix it."}
    assert (turn["turn"]["text"], turn["turn"]["reasoning"]) == ("Looking.", "Hmm.")
    [call] = turn["turn"]["tool_calls"]
    assert (call["name"], json.loads(call["args"])) == ("Read", {"path": "a.py"})
    counts = {"input_tokens": 5000, "output_tokens": 90, "total_tokens": 5090, "cached_tokens": 4000}
    assert turn["turn"]["metrics"].items() >= (counts | {"model": billed["model"]}).items()
    assert outcome["tool_result"].items() >= {"call_id": call["id"], "content": "print(1)"}.items()
    assert titles([start, end]) == ["Session started", "Session ended"]
    evidence = [item["id"].partition("#")[0] for item in rig.items]
    assert evidence == [calls[0]["record_id"]] * 3 + [calls[1]["record_id"]] * 2 + ["launch-2"]
    assert not [body for _, _, body in rig.link.requests if b"A system prompt." in body]


def test_errors_rewinds_and_ends_keep_their_places_with_no_rewrite(rig):
    rig.talk("One.")
    writes = rig.sync()
    rig.end_launch(3)
    assert rig.sync() == 1
    body = request("anthropic", [*rig.history, user("Two.")])
    for status in (429, 500):
        rig.tape.exchange(MESSAGES_URL, body, {}, {"x-claude-code-session-id": "one"}, status=status)
        writes += rig.sync()
    rig.talk("Two.")
    del rig.history[2:]
    rig.talk("Two, better.")
    assert rig.sync() == 4
    shown = [item["system"]["kind"] if "system" in item else item["item_type"] for item in rig.items]
    exchange = ["user_input", "assistant_turn"]
    assert shown == [
        *("info", *exchange, "error", "user_input", "rate_limit", "error", "assistant_turn", "rewind"),
        *exchange,
    ]
    assert sum(path.endswith("/append") for _, path, _ in rig.link.writes) == len(shown)


@pytest.mark.parametrize("name", CLIENTS)
def test_live_writes_are_the_backfill_and_a_replay_writes_nothing(rig, name):
    rng = random.Random(name)
    for _ in range(2):
        Story(rng, CLIENTS[name](rig.tape, rng)).tell(turns=8)
        rig.end_launch(0)
    while rig.folded < len(rig.tape.messages):
        rig.sync(rng.randint(1, 3))
    histories = rig.check()
    assert sum(path.endswith("/append") for _, path, _ in rig.link.writes) == sum(
        map(len, histories.values())
    )
    rig.replay()
    assert pending.backlog(rig.db) == len(rig.tables.sessions)
    assert rig.sync() == 0


def test_subagents_and_forks_are_linked_children(rig):
    rng = random.Random(1)
    for name in ("claude", "codex"):
        Story(rng, CLIENTS[name](rig.tape, rng)).tell(turns=15)
    rig.sync()
    histories, contexts = rig.check(), {}
    for context in rig.reader.find(user=rig.user):
        contexts[rig.reader.items(context)[0]["context_metadata"]["custom"]["thread"]] = context
    reasons = set()
    for thread in rig.tables.threads:
        if parent := thread["parent_thread_id"]:
            assert contexts[thread["id"]] in rig.reader.children(contexts[parent])
            reasons.add(
                (thread["kind"], histories[thread["id"]][0]["context_metadata"]["provenance"]["spawn_reason"])
            )
    assert reasons == {("main", "fork"), ("subagent", "sub_agent")}
    assert {"Compaction", "Rewind"} <= {title for each in histories.values() for title in titles(each)}


def test_a_correction_rewrites_from_its_first_changed_turn(rig):
    for number in range(4):
        rig.talk(f"Prompt {number}.", f"Answer {number}.")
    rig.sync()
    context, before = rig.context, rig.reader.turns(rig.context)
    call = rig.tables.calls[2]

    def correct(change, revision):
        rig.db.rows(f"UPDATE calls_rows SET {change}, revision = ? WHERE id = ?", [revision, call["id"]])
        pending.mark(rig.db, rig.user, "one", revision)
        return rig.sync()

    assert correct("cost_usd = 9, branch = 'other'", 50) == 0
    assert correct("output_tokens = 7", 51) == 3
    after = rig.reader.turns(context)
    assert after[:6] == before[:6] and after[6]["data"]["turn"]["metrics"]["output_tokens"] == 7
    assert [turn["data"] for turn in after[7:]] == [turn["data"] for turn in before[7:]]
    assert rig.reader.find(user=rig.user) == [context]


def test_a_promotion_can_shorten_a_history_and_an_undo_restores_it(rig, monkeypatch):
    rig.talk("One.")
    rig.sync()
    before = rig.items
    monkeypatch.setitem(threads.STORED_AS, "prompt", "context")
    rig.replay()
    assert rig.sync() == 1 and list(said(rig.items)) == [("assistant", "Done.")]
    generations.switch(rig.db, forward=False)
    assert rig.sync() == 2 and rig.items == before


def test_an_answer_waits_for_its_token_counts(rig):
    """In a team, a call is stored apart from its items, and later."""
    rig.sync()
    rig.talk("One.")
    with rig.db.transaction():
        [changes] = rig.pipeline.process(rig.db, rig.tape.messages).changes
    rig.folded = len(rig.tape.messages)
    for is_call, length in ((False, 2), (True, 3)):
        rows = [row for row in changes.rows if (row.table == "calls") == is_call]
        tables.write(rig.db, [changes.model_copy(update={"rows": rows})])
        writes = rig.sync()
        assert len(rig.items) == length
    assert writes == 1 and rig.check()


@pytest.mark.parametrize("fault", ["lose reply", "lose request", "delay", 500])
@pytest.mark.parametrize("number", [0, 1, 4])
def test_a_fault_at_any_append_leaves_each_turn_once(rig, number, fault):
    rig.talk("One.")
    rig.talk("Two.")
    rig.link.fault = on_append(number, fault)
    with pytest.raises(Outage):
        rig.sync()
    assert pending.backlog(rig.db) == 1
    assert rig.sync() <= 5 - number + (number == 0)  # an empty context is given up
    assert len(rig.items) == 5 and rig.check()


def test_sessions_that_always_fail_hold_up_no_other(rig):
    for session, answer in zip("abcd", ["Poison."] * 3 + ["Fine."], strict=True):
        rig.history = []
        rig.talk(f"Question {session}.", answer, session=session)
    rig.link.fault = lambda _, __, body: 500 if b"Poison." in body else None
    for _ in range(3):
        with pytest.raises(Outage):
            rig.sync()
    assert pending.backlog(rig.db) == 3 and rig.reader.find(user=rig.user, session="d")


def test_nothing_more_is_sent_once_a_session_is_forgotten(rig, monkeypatch):
    for number in range(10):
        rig.talk(f"Secret {number}.")
    append = rig.client.append

    def forgetting(context, parent, item):
        if item.get("user_input") == {"text": "Secret 1."}:
            rig.order(Forget())
            rig.fold()
        return append(context, parent, item)

    monkeypatch.setattr(rig.client, "append", forgetting)
    assert rig.sync() < 10
    assert not any(b"Secret 2." in body for *_, body in rig.link.writes)
    assert titles(rig.items)[1:] == ["Withdrawn"]


def test_a_request_that_arrives_after_forgetting_is_hidden_by_the_recheck(rig):
    rig.talk("One.")
    rig.talk("Two.")
    rig.link.fault = on_append(4, "delay")
    with pytest.raises(Outage):
        rig.sync()
    rig.order(Forget())
    rig.sync()
    rig.link.release()
    rig.db.rows("UPDATE cxdb_pending SET recheck_at = ?", [datetime.now(UTC) - timedelta(seconds=1)])
    rig.sync()
    assert titles(rig.items)[1:] == ["Withdrawn"]
    assert rig.db.rows("SELECT * FROM cxdb_contexts") == []


def test_one_lost_context_has_every_session_checked(rig):
    rig.talk("One.", session="a")
    rig.history = []
    rig.talk("Two.", session="b")
    rig.sync()
    rig.db.rows("UPDATE cxdb_contexts SET context_id = context_id + 1000000000")
    rig.talk("Three.", session="b")
    rig.sync()
    assert rig.db.rows("SELECT * FROM cxdb_contexts WHERE context_id > 1000000000") == []


def test_a_request_that_arrives_late_moves_the_head_only_until_the_recheck(rig):
    rig.talk("One.")
    rig.talk("Two.")
    rig.link.fault = on_append(2, "delay")
    with pytest.raises(Outage):
        rig.sync()
    rig.sync()
    rig.link.release()
    assert len(rig.items) == 3
    assert pending.due(rig.db, datetime.now(UTC) + pending.RECHECK_AFTER) == [(rig.user, "one")]
    rig.db.rows("UPDATE cxdb_pending SET recheck_at = ?", [datetime.now(UTC) - timedelta(seconds=1)])
    assert rig.sync() == 2 and rig.check()
    assert rig.db.rows("SELECT * FROM cxdb_pending") == []


def test_a_writer_that_dies_before_saving_its_cursor_repeats_nothing(rig):
    for number in range(20):
        rig.talk(f"Prompt {number}.")
    rig.sync()
    rig.db.rows("DELETE FROM cxdb_turns")
    pending.mark(rig.db, rig.user, "one")
    assert rig.sync() == 0 and rig.check()


def test_faults_at_random_leave_each_turn_once(rig):
    rng = random.Random(6)
    for name in ("claude", "codex on a socket"):
        Story(rng, CLIENTS[name](rig.tape, rng)).tell(turns=12)
    rig.link.fault = lambda *_: rng.choice(["lose reply", "lose reply", "lose request", 503, *[None] * 20])
    while rig.folded < len(rig.tape.messages) or pending.backlog(rig.db):
        with contextlib.suppress(Outage):
            rig.sync(rng.randint(1, 6))
    assert rig.link.faults > 30 and rig.check()


def test_a_refused_item_is_dead_lettered_and_can_be_retried(rig):
    for prompt in ("One.", "Poison.", "Three."):
        rig.talk(prompt)
    rig.link.fault = lambda _, __, body: 422 if b"Poison." in body else None
    rig.sync()
    assert titles(rig.items) == ["Session started", "Item left out"] and len(rig.items) == 7
    [letter] = rig.tables.dead_letters
    assert rig.dead == [(rig.user, rig.tables.calls[1]["record_id"], letter["cause"])]
    assert letter["session_id"] == "one" and "422" in letter["cause"]
    turns = rig.reader.turns(rig.context)
    rig.order(Retry())
    assert rig.sync() == 1 and rig.reader.turns(rig.context) == turns
    assert rig.tables.dead_letters == [letter] and len(rig.dead) == 1
    rig.link.fault = lambda *_: None
    rig.order(Retry())
    assert rig.sync() == 4 and rig.check() and rig.tables.dead_letters == []


def test_a_refused_title_does_not_block_its_session(rig):
    rig.talk("Poison.")
    rig.link.fault = lambda _, __, body: 422 if b"Poison." in body else None
    rig.sync()
    assert list(said(rig.items)) == [("assistant", "Done.")] and len(rig.dead) == 1


def test_a_server_that_refuses_everything_is_an_outage(rig):
    rig.talk("One.")
    rig.sync()
    rig.talk("Two.")
    for status in (422, 404):  # a proxy's 404 does not mean that the context is gone
        rig.link.fault = lambda method, path, _, status=status: (
            status if "contexts" in path and (method == "POST") == (status == 422) else None
        )
        with pytest.raises(Outage, match=str(status)):
            rig.sync()
    rig.link.fault = lambda *_: None
    assert rig.sync() == 2 and rig.check() and rig.dead == []


def test_a_session_that_always_fails_holds_up_no_other(rig):
    for session, prompt in (("one", "Poison."), ("two", "Fine.")):
        rig.history = []
        rig.talk(prompt, session=session)
    rig.link.fault = lambda _, __, body: 500 if b"Poison." in body else None
    with pytest.raises(Outage):
        rig.sync()
    [context] = rig.reader.find(user=rig.user, session="two")
    assert len(rig.reader.items(context)) == 3 and pending.backlog(rig.db) == 1


def test_oversized_content_is_cut_with_a_marker(rig):
    long = "é " * items.TEXT_LIMIT
    reply = Reply("", [ToolCall("Write", {})])
    rig.talk(long, reply)
    rig.talk(result("anthropic", reply.tool_calls[0].id, long))
    rig.sync()
    _, prompt, _, outcome, _ = rig.items
    kept = long[: items.TEXT_LIMIT] + items.CUT_MARK
    assert prompt["user_input"]["text"] == outcome["tool_result"]["content"] == kept
    assert outcome["tool_result"]["output_truncated"]


def test_a_forgotten_session_is_withdrawn_and_its_fork_stays(rig):
    rig.talk("Secret.", "Answer.")
    rig.talk("More.", session="fork")
    rig.sync()
    origin, fork = rig.reader.find(user=rig.user)
    assert rig.reader.children(origin) == [fork]
    rig.order(Forget())
    rig.sync()
    assert titles(rig.reader.items(origin)) == ["Session started", "Withdrawn"]
    assert len(rig.reader.items(origin)) == 2
    assert [text for _, text in said(rig.reader.items(fork))] == ["Secret.", "Answer.", "More.", "Done."]
    for table in ("pending", "contexts", "launches"):
        assert not rig.db.rows(f"SELECT 1 FROM cxdb_{table} WHERE session_id = 'one'")
    assert len(rig.db.rows("SELECT DISTINCT thread_id FROM cxdb_turns")) == 1


def test_a_context_of_another_writer_is_never_written_to(rig, client):
    """As after the server has lost its data, and has given the id to someone else."""
    rig.talk("One.")
    rig.sync()
    client.append(theirs := client.create(), 0, NOTE)
    rig.db.rows("UPDATE cxdb_contexts SET context_id = ?", [theirs])
    rig.talk("Two.")
    rig.sync()
    assert rig.reader.items(theirs) == [NOTE]
    assert len(rig.reader.items(rig.reader.find(user=rig.user)[-1])) == 5


def test_a_turn_costs_the_same_however_long_the_session_is(rig):
    def cost_of_a_turn():
        rig.talk("Go on.")
        rig.fold()
        steps, requests = [], len(rig.link.requests)
        rig.db._db.set_progress_handler(lambda: steps.append(1), 1)
        rig.sync()
        rig.db._db.set_progress_handler(None, 1)
        return len(steps), len(rig.link.requests) - requests

    costs = []
    for turns in (5, 100):
        for _ in range(turns):
            rig.talk("Go on.")
        rig.sync()
        costs.append(cost_of_a_turn())
    assert costs[0] == costs[1]


def test_nothing_is_marked_until_the_sink_is_first_on(rig):
    rig.talk("One.")
    rig.fold()
    rig.replay()
    assert rig.db.rows("SELECT * FROM cxdb_pending") == []
    assert rig.sync() and rig.check()
