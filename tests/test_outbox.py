"""Joining changes on their way to the topics leaves the tables as they would have been."""

import random

from tape import USER, fold

from turnlog.agents.outbox import JOINED_BYTES, joined
from turnlog.sinks import tables
from turnlog.topics.rows import Changes, Drift, Preamble


def change(revision, *rows, session="a", stamp=1):
    return Changes(generation=1, user_id=USER, session_id=session, stamp=stamp, revision=revision, rows=rows)


def counted(name, count, session="a"):
    return Drift(user_id=USER, id=name, session_id=session, what=name, count=count)


def written(*batches):
    db = fold([]).db
    for batch in batches:
        tables.write(db, batch)
    return db.rows("SELECT id, session_id, count FROM drift_rows ORDER BY id")


def test_a_run_of_records_is_one_change_with_the_last_state_of_each_row():
    batch = [change(1, counted("x", 1), counted("y", 1)), change(2), change(3, counted("x", 3))]
    assert list(joined(batch)) == [change(3, counted("x", 3), counted("y", 1))]


def test_another_fold_or_a_missing_record_ends_a_run():
    batch = [change(1), change(2, session="b"), change(3), change(4, stamp=2), change(6, stamp=2), change(5)]
    assert list(joined(batch)) == batch


def test_a_long_run_is_cut_into_small_messages():
    text = "x" * (JOINED_BYTES // 4)
    batch = [change(n, Preamble(user_id=USER, id=str(n), kind="system", text=text)) for n in range(1, 41)]
    assert [len(each.rows) for each in joined(batch)] == [4] * 10


def test_any_repeats_and_batches_give_the_same_rows():
    for seed in range(40):
        rng = random.Random(seed)
        sessions = rng.choices("ab", (5, 1), k=30)
        history = [
            change(n, counted(rng.choice("wxyz"), n, name), session=name)
            for n, name in enumerate(sessions, 1)
        ]
        cut = rng.randrange(30)
        batches = [history[:cut], history[cut:], [each for each in history if rng.random() < 0.6]]
        rng.shuffle(batches)
        assert written(*(list(joined(batch)) for batch in batches)) == written(history)
