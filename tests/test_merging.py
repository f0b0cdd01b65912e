"""In whatever order the sources are delivered, a session comes out the same and nothing doubles."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from diaries import DIARIES, ClaudeDiary, CodexDiary, imported, spoken
from fake_provider import Reply, ToolCall
from hypothesis import given, settings
from hypothesis import strategies as st
from tape import PRICES, USER, as_bytes, fold

from turnlog.agents.facets import FACET_OF, FACETS, Facets, Witness
from turnlog.agents.pipeline import Pipeline
from turnlog.agents.surfaces import surface_of
from turnlog.topics import codec, liveness
from turnlog.topics.records import Signal

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)
SOURCES = ("wire", "transcript", "hook", "app_server")


def tell(diary, rng, gaps):
    """Few words, so that equal text is common. With `gaps`, some turns run without the proxy."""
    for _ in range(rng.randint(2, 9)):
        diary.captured = not gaps or rng.random() < (0.8 if diary.captured else 0.4)
        action = rng.random()
        if action < 0.15 and diary.turns:
            diary.rewind(rng.randint(1, len(diary.turns)))
        elif action < 0.3 and diary.turns:
            diary.compact()
        words = ("go on", "go on", "fix it") if not gaps else (f"step {len(diary.said)}", "go on")
        diary.turn(rng.choice(words), rng.choice(("Done.", "Fixed.")), tools=rng.randint(0, 2))


def shuffled(rng, *streams):
    """Each source keeps its own order."""
    turns = [number for number, stream in enumerate(streams) for _ in stream]
    rng.shuffle(turns)
    rest = list(map(iter, streams))
    return [next(rest[number]) for number in turns]


def assert_linked(tables):
    by_id, calls = {item["id"]: item for item in tables.items}, {call["id"] for call in tables.calls}
    for item in by_id.values():
        parent = item["parent_id"] and by_id[item["parent_id"]]
        assert not parent or parent["thread_id"] != item["thread_id"] or parent["position"] < item["position"]
        assert item["model_call_id"] in {None, *calls}
    assert tables.dead_letters == tables.drift == []


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("client", DIARIES)
def test_each_turn_and_call_is_one_row_in_any_order(client, gaps, tmp_path):
    for seed in range(8):
        rng = random.Random(seed)
        tell(diary := DIARIES[client](tmp_path / str(seed)), rng, gaps)
        wire, lines = diary.tape.messages, imported(diary.home, record_bytes=rng.choice((0, 2000)))
        again = imported(diary.home)  # the same lines in other records
        for messages in (lines, wire + lines, lines + wire + again, shuffled(rng, wire, lines)):
            tables = fold([messages])
            assert spoken(tables) == diary.said, seed
            assert sorted(call["input_tokens"] for call in tables.calls) == diary.billed, seed
            from_wire = sum(call["source"] == "wire" for call in tables.calls)
            assert from_wire == (0 if messages is lines else len(wire)), seed
            assert not any(item["recovered"] for item in tables.items), seed
            assert_linked(tables)


@pytest.mark.parametrize("client", DIARIES)
def test_the_wire_wins_and_a_cold_cache_changes_nothing(client, tmp_path):
    rng = random.Random(1)
    tell(diary := DIARIES[client](tmp_path), rng, gaps=False)
    wire = diary.tape.messages
    messages = shuffled(rng, wire, imported(tmp_path, record_bytes=1500))
    merged, alone = fold([messages]), fold([wire])
    cold = fold([], Pipeline(PRICES))
    for message in messages:
        fold([[message]], db=cold.db)
    assert cold.all() == merged.all()
    assert merged.calls == alone.calls
    assert [item | {"position": 0} for item in merged.items] == [
        item | {"position": 0} for item in alone.items
    ]
    [session] = merged.sessions
    assert session["sources"] == ["transcript", "wire"]
    assert session["refused"]["conversation"] > 0


@pytest.mark.parametrize("order", ["files", "wire first", "files first"])
@pytest.mark.parametrize("client", DIARIES)
def test_what_a_fork_copied_stays_with_its_origin(client, order, tmp_path):
    origin = DIARIES[client](tmp_path).turn("one", tools=1).turn("two")
    fork = origin.fork().turn("two", "Otherwise.")
    origin.turn("three")
    wire, lines = origin.tape.messages, imported(tmp_path, record_bytes=0)
    tables = fold([{"files": lines, "wire first": wire + lines, "files first": lines + wire}[order]])
    assert (spoken(tables, origin.session), spoken(tables, fork.session)) == (origin.said, fork.said)
    assert len(tables.calls) == len(origin.billed) + len(fork.billed)
    assert [session["forked_from"] for session in tables.sessions] == [None, origin.session]
    left = next(item for item in tables.items if item["id"] == tables.threads[1]["parent_item_id"])
    assert (left["text"], left["session_id"]) == ("Done.", origin.session)
    assert_linked(tables)


def test_a_fork_continues_from_the_last_block_of_a_response(tmp_path):
    origin = ClaudeDiary(tmp_path)
    origin.prompt("one")
    origin.answer(Reply("Done.", [], "Let me think."))
    origin.fork().turn("two", "Otherwise.")
    items = {item["text"]: item for item in fold([imported(tmp_path)]).items}
    assert items["Done."]["parent_id"] == items["Let me think."]["id"]
    assert items["two"]["parent_id"] == items["Done."]["id"]


def test_a_fork_that_is_imported_before_its_origin_doubles_nothing(tmp_path):
    origin = ClaudeDiary(tmp_path).turn("one", tools=1)
    fork = origin.fork().turn("two")
    tables = fold([imported(fork.path), imported(origin.turn("three").path)])
    assert sorted(tables.texts("prompt")) == ["one", "three", "two"]
    assert len(tables.calls) == 4


@pytest.mark.parametrize("seed", range(4))
def test_twin_subagents_meet_their_own_transcripts(seed, tmp_path):
    diary = ClaudeDiary(tmp_path)
    diary.prompt("Ask twice.")
    diary.delegate("Count."), diary.delegate("Count.")
    diary.answer(Reply("Both agree."))
    tables = fold([shuffled(random.Random(seed), diary.tape.messages, imported(tmp_path, record_bytes=0))])
    starts = [thread["parent_item_id"] for thread in tables.threads if thread["kind"] == "subagent"]
    assert starts == [item["id"] for item in tables.items if item["kind"] == "tool_call"]
    assert tables.texts("task") == ["Count.", "Count."]
    assert len(tables.sessions) == 1


def test_a_rewind_branches(tmp_path):
    diary = CodexDiary(tmp_path).turn("one", "First.").turn("two", "Second.")
    diary.rewind(1)
    tables = fold([imported(diary.turn("three").path)])
    items = {item["text"]: item for item in tables.items}
    assert items["three"]["parent_id"] == items["two"]["parent_id"] == items["First."]["id"]
    assert [event["type"] for event in tables.events] == ["turn.rolled_back"]


# The table of facets.

VALUES = {
    "state": ("running", "idle", "compacting", "ended"),
    "subagent": (True, False),
    "approval": ({"tool": "Edit", "path": "cart.py"}, {"tool": "unknown"}),
    "settled": (True,),
    "archived": (True, False),
    "vanished": (True,),
    "directory": ("/shop", "/depot", None),
    "title": ("A", "B"),
    "terminal": ({"program": "tmux"},),
}


@st.composite
def observations(draw):
    field = draw(st.sampled_from(list(VALUES)))
    at = NOON + timedelta(minutes=draw(st.sampled_from((0, 1, 2, 3, 50))))
    thread = draw(st.sampled_from((None, "a", "b"))) if field in ("subagent", "approval", "settled") else None
    return Witness(at, 0, draw(st.sampled_from(SOURCES))), field, draw(st.sampled_from(VALUES[field])), thread


def merged(*seen):
    facets = Facets()
    for each in seen:
        facets.observe(*each)
    return facets


def outcome(facets):
    return facets.lifecycle() | {field: facets.get(field) for field in ("directory", "title", "terminal")}


def said(source, minute, field, value, thread=None):
    return Witness(NOON + timedelta(minutes=minute), 0, source), field, value, thread


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(observations(), max_size=12), st.randoms(use_true_random=False))
def test_the_invariants_of_the_table_hold_in_any_order(seen, rng):
    allowed = [each for each in seen if each[0].source in FACETS[FACET_OF[each[1]]].writers]
    facets = merged(*seen)
    result = outcome(facets)
    assert result == outcome(merged(*rng.sample(seen + seen, 2 * len(seen))))
    assert result == outcome(merged(*allowed))
    assert facets.refused.total() >= len(seen) - len(allowed)
    # A transcript yields to a live source, and late delivery rewinds nothing.
    if titles := [each for each in allowed if each[1] == "title" and each[0].source != "transcript"]:
        assert result["title"] == merged(*titles).get("title")
    live = [each[0].at for each in allowed if each[1] == "state" and each[0].source != "transcript"]
    if live and result["state"] != "waiting":
        assert result["state_at"] >= max(live)
    assert (result["state"] == "waiting") == bool(result["approval"])
    assert result["state"] == outcome(merged(*(it for it in seen if it[1] != "archived")))["state"]


RUNNING, EDIT = said("hook", 0, "state", "running"), {"tool": "Edit", "path": "cart.py"}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([said("hook", 1, "approval", EDIT), said("app_server", 2, "approval", {})], {"approval": EDIT}),
        ([said("hook", 2, "approval", EDIT), said("app_server", 1, "approval", {})], {"approval": EDIT}),
        (
            [RUNNING, said("hook", 1, "approval", EDIT), said("app_server", 2, "settled", True)],
            {"state": "running"},
        ),
        ([said("hook", 1, "approval", EDIT), said("hook", 2, "settled", True, "a")], {"state": "waiting"}),
        ([said("hook", 1, "approval", EDIT), said("hook", 2, "state", "idle")], {"state": "idle"}),
        ([RUNNING, said("wire", 1, "approval", EDIT)], {"state": "running"}),
        ([said("hook", 1, "approval", EDIT), said("transcript", 2, "settled", True)], {"state": "waiting"}),
        (
            [said("app_server", 1, "archived", False), said("transcript", 2, "archived", True)],
            {"archived": True},
        ),
        ([said("hook", 1, "state", "ended"), said("transcript", 2, "state", "running")], {"state": "ended"}),
        (
            [said("hook", 1, "state", "ended"), said("transcript", 40, "state", "running")],
            {"state": "running"},
        ),
        ([said("hook", 1, "state", "ended"), said("hook", 2, "state", "idle")], {"state": "idle"}),
        ([RUNNING, said("transcript", 1, "vanished", True)], {"state": "inactive"}),
        ([said("transcript", -1, "vanished", True), RUNNING], {"state": "running"}),
        ([RUNNING, said("app_server", 1, "archived", True)], {"state": "running", "archived": True}),
        (
            [said("hook", 1, "subagent", True, "a"), said("wire", 1, "subagent", True, "a")],
            {"live_subagents": 1},
        ),
        ([said("hook", 1, "subagent", True, "a"), said("hook", 2, "subagent", False)], {"live_subagents": 0}),
    ],
)
def test_the_state_that_sources_agree_on(seen, expected, reverse):
    state = merged(*seen[:: -1 if reverse else 1]).lifecycle()
    assert {name: state[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("state", "minutes", "now"),
    [
        ("waiting", 30, "waiting"),
        ("waiting", 31, "inactive"),
        ("idle", 31, "inactive"),
        ("ended", 99, "ended"),
    ],
)
def test_a_silent_session_is_no_longer_running(state, minutes, now):
    row = {"state": state, "last_at": NOON, "approval": EDIT, "live_subagents": 2, "title": "Kept"}
    seen = liveness.as_of(NOON + timedelta(minutes=minutes), row)
    assert (seen["state"], seen["title"]) == (now, "Kept")
    assert bool(seen["approval"]) == bool(seen["live_subagents"]) == (now == "waiting")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("in_subagent", [False, True])
def test_only_a_later_request_of_the_same_thread_settles_an_approval(in_subagent, reverse, tmp_path):
    asker, other = ClaudeDiary(tmp_path), ClaudeDiary(tmp_path)
    other.tape, other.session = asker.tape, asker.session
    (asker if in_subagent else other).agent = "a1"
    asker.prompt("Push.")
    asker.answer(Reply(tool_calls=[call := ToolCall("Bash", {"command": "git push"})]))
    at = datetime.fromtimestamp(asker.tape.now - 1.5, UTC)  # while that response still streams
    facts = {"source": "hook", "client": "claude-code", "name": "PermissionRequest"}
    head = codec.Head(user=USER, stream="hook", seq=1, session=asker.session, kind="signal", at=at)
    record = Signal(provenance=asker.tape.provenance, started_at=at, **facts)
    asked = list(codec.encode(head, record, as_bytes({"tool_name": "Bash", "agent_id": asker.agent})))

    def approval():
        [session] = fold([asked, asker.tape.messages][:: -1 if reverse else 1]).sessions
        return session["approval"]

    other.prompt("Look.")
    other.answer(Reply(tool_calls=[ToolCall("Read", {})]))
    assert approval() == {"tool": "Bash"}
    asker.result(call.id, "Refused.")
    asker.answer(Reply(tool_calls=[ToolCall("Read", {})]))
    assert approval() is None


def test_an_unknown_originator_is_reported(tmp_path):
    assert surface_of("Codex Desktop") == surface_of("codex_work_desktop") == "desktop"
    tables = fold([imported(CodexDiary(tmp_path, originator="codex_toaster").turn("one").turn("two").path)])
    assert [session["surface"] for session in tables.sessions] == ["unknown"]
    assert [(each["what"], each["count"]) for each in tables.drift] == [("originator codex_toaster", 1)]
