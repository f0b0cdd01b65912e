"""Cache misses: a session for each cause, and some that must not count."""

import pytest
from dialects import ask, bill, user
from reporting import KINDS, store_of
from tape import Tape, fold

SUMMARY = user("This session is being continued from a previous conversation. It was short.")
WRITTEN = {"input_tokens": 10, "cache_read_tokens": 0, "cache_write_5m_tokens": 10_000}
LONG = WRITTEN | {"cache_write_5m_tokens": 0, "cache_write_1h_tokens": 10_000}
HIT = WRITTEN | {"cache_read_tokens": 10_000, "cache_write_5m_tokens": 5_000}
COLD = {"input_tokens": 10_000, "cache_read_tokens": 0}
REWRITE = 10_000 * (3.75 - 0.3) / 1e6  # Sonnet's rates for a write and a read
# What differs in the second call, then the cause and the extra cost.
CASES = {
    "expiry": ({"wait": 301}, "expiry", REWRITE),
    "expiry of an hour": ({"wait": 3601, "first": LONG, "second": LONG}, "expiry", 10_000 * (6 - 0.3) / 1e6),
    "expiry hides a change": ({"wait": 9000, "system": "New."}, "expiry", REWRITE),
    "expiry at OpenAI": (
        {"wait": 900, "family": "responses", "first": COLD, "second": COLD},
        "expiry",
        0.0225,
    ),
    "model": ({"second": WRITTEN | {"model": "claude-opus-4-6"}}, "model", 10_000 * (6.25 - 0.5) / 1e6),
    "unpriced model": ({"second": WRITTEN | {"model": "unheard-of"}}, "model", None),
    "tools": ({"tools": [{"name": "Edit"}], "system": "New."}, "tools", REWRITE),
    "system": ({"system": "New."}, "system", REWRITE),
    "compaction": (
        {
            "history": [SUMMARY],
            "second": WRITTEN | {"cache_read_tokens": 4000, "cache_write_5m_tokens": 2000},
        },
        "compaction",
        0.006927,
    ),
    "within the hour": ({"wait": 600, "first": LONG}, "unknown", REWRITE),
    "a hit with much new text": ({"second": HIT, "wait": 400}, None, None),
    "nothing was cached": ({"first": COLD, "second": COLD}, None, None),
    "a subagent starts cold": ({"headers": {"x-claude-code-agent-id": "a"}}, None, None),
}


def play(
    tape, name, family="anthropic", first=WRITTEN, second=WRITTEN, wait=0, history=None, headers=(), **changed
):
    marks, fields = {"session-id": name}, {"system": "Old.", "tools": [{"name": "Read"}]}
    ask(tape, family, name, "Hi.", marks, bill(family, **first), **fields)
    tape.now += wait
    history = [*(history or [user(name), {"role": "assistant", "content": "Hi."}]), user("More.")]
    ask(tape, family, history, "Yes.", marks | dict(headers), bill(family, **second), **fields | changed)


@pytest.fixture(scope="module", params=KINDS)
def store(request, tmp_path_factory):
    tape = Tape()
    for name, (changes, *_) in CASES.items():
        play(tape, name.replace(" ", "-"), **changes)
    with store_of(request, tmp_path_factory.mktemp("home")) as store:
        fold([tape.messages], db=store.db)
        yield store


@pytest.fixture(scope="module")
def misses(store):
    return store("cache", "--json").rows


@pytest.mark.parametrize("name", CASES)
def test_each_cause_and_its_cost(misses, name):
    _, cause, extra = CASES[name]
    found = [
        (miss["cause"], miss["extra_usd"]) for miss in misses if miss["session_id"] == name.replace(" ", "-")
    ]
    assert found == ([(cause, pytest.approx(extra))] if cause else [])


def test_the_report_totals_by_cause_and_leads_to_the_change(store):
    lines = store("cache").lines
    assert lines[:2] == ["CAUSE MISSES LOST TOKENS EXTRA COST UNPRICED", "expiry 4 40,000 $0.1485 0"]
    assert lines[-1].startswith("The cost lacks 1 unpriced call")
    assert [row["misses"] for row in store("cache", "--totals", "--json", "--model", "gpt-5.4").rows] == [1]
    hint = store("cache", "--cause", "system").lines[-1].split()[-4:]
    assert store(*hint).lines[-2:] == ["-Old.", "+New."]
    assert store("cache", "--until", "2027-01-01").lines == ["No cache miss."]
    assert store("cache", "--team", "none").refuses("people.toml names no team")
