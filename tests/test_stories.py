"""Generated sessions come back exactly, whatever the client, the delivery and the cache do."""

import random
from collections import Counter

import pytest
from crowd import CLIENTS
from story import SPOKEN, Story
from tape import PRICES, Tape, fold

from turnlog.agents.pipeline import Pipeline

SEEDS = range(40)
EVENTS = {
    *("compaction", "compaction in a turn", "rewind", "resume", "fork", "model switch", "side request"),
    *("reminder", "withdrawn prompt", "retry", "interrupt", "steering", "killed in a tool", "reasoning"),
    *("subagent", "inheriting subagent", "guardian", "child ends first"),
}


def told(client, seed):
    rng, tape = random.Random(seed), Tape()
    return Story(rng, CLIENTS[client](tape, rng)).tell(turns=rng.randint(2, 12)), tape


def label(kind, text, call_id):
    return kind, call_id or ("" if kind == "task" else text.strip())


def expected_thread(thread):
    """Each event with what it follows: an index in the thread, or the text of its origin's item."""
    index_of = {entry: index for index, entry in enumerate(thread.said)}

    def follows(entry):
        parent = entry.parent
        return index_of.get(parent, parent and label(parent.kind, parent.text, parent.call_id))

    events = tuple((label(e.kind, e.text, e.call_id), follows(e)) for e in thread.said)
    # Without a result that names the agent, twins cannot be told apart. Their task can.
    return (
        thread.session,
        "subagent" if thread.parent else "main",
        (thread.depth, thread.started_by and thread.started_by.text),
        events,
    )


def stored_threads(tables):
    items = {item["id"]: item for item in tables.items}
    threads = {thread["id"]: thread for thread in tables.threads}

    def depth(thread):
        return 1 + depth(threads[thread["parent_thread_id"]]) if thread["kind"] == "subagent" else 0

    for thread in threads.values():
        said = [i for i in items.values() if i["thread_id"] == thread["id"]]
        said = [i for i in said if i["kind"] in (*SPOKEN, "reasoning", "tool_result")]
        index_of = {item["id"]: index for index, item in enumerate(said)}
        events = []
        for item in said:
            parent = items[item["parent_id"]] if item["parent_id"] and item["kind"] in SPOKEN else None
            while parent and parent["kind"] not in SPOKEN:
                parent = parent["parent_id"] and items[parent["parent_id"]]
            if parent and parent["id"] not in index_of and thread["kind"] == "subagent":
                parent = None
            follows = parent and index_of.get(
                parent["id"], label(parent["kind"], parent["text"], parent["call_id"])
            )
            events.append((label(item["kind"], item["text"], item["call_id"]), follows))
        task = None
        if thread["kind"] == "subagent":
            call = items[thread["parent_item_id"]]
            assert (call["kind"], call["thread_id"]) == ("tool_call", thread["parent_thread_id"])
            task = None if thread["agent_type"] == "guardian" else call["text"].split('"')[3]
        if thread["kind"] != "side":
            yield thread["session_id"], thread["kind"], (depth(thread), task), tuple(events)


def check(story, tables):
    assert Counter(stored_threads(tables)) == Counter(map(expected_thread, story.threads))
    billed = [(call["response_id"], call["input_tokens"]) for call in tables.calls if call["input_tokens"]]
    assert sorted(billed) == sorted(story.billed)
    assert {s["id"] for s in tables.sessions if s["forked_from"]} == {t.id for t in story.threads if t.forked}
    assert not [item for item in tables.items if item["recovered"]]
    assert tables.dead_letters == tables.drift == []


@pytest.mark.parametrize("client", CLIENTS)
def test_a_story_is_recovered_exactly(client):
    happened = set()
    for seed in SEEDS:
        print("seed", seed)
        story, tape = told(client, seed)
        check(story, tape.fold())
        happened |= story.happened
    assert happened == EVENTS - story.client.lacks


@pytest.mark.parametrize("client", CLIENTS)
def test_repeated_records_and_lost_state_change_no_row(client):
    for seed in range(1000, 1008):
        print("seed", seed)
        story, tape = told(client, seed)
        rng, tables, pipeline, done = random.Random(seed), fold([]), Pipeline(PRICES), 0
        while done < len(tape.messages):
            start = max(0, done - rng.choice([0, 0, 1, 7]))
            done += rng.randint(1, 5)
            if rng.random() < 0.3:
                pipeline = Pipeline(PRICES, cache_bytes=rng.choice([0, 2**30]))
            batch = tape.messages[start:done]
            fold([batch + rng.sample(batch, 1)], pipeline, tables.db)
        check(story, tables)
        assert tables.all() == tape.fold().all()
