import asyncio
import json
import signal
import subprocess
import threading

import pytest
from aiokafka.admin import RecordsToDelete
from crowd import busy_tape, deliver, differences, read, rows_of, settle, spool, stored
from harness import PROGRAM, wait_for
from releases import WRONG_PARSER, release
from tape import PRICES, fold

from turnlog.agents import embedded as runner
from turnlog.agents import overview
from turnlog.agents.pipeline import Pipeline
from turnlog.cli.access import order
from turnlog.sinks import generations
from turnlog.topics import kafka
from turnlog.topics.errors import UserError
from turnlog.topics.records import Retry
from turnlog.topics.settings import Settings

USERS = [f"dev{number}@example.com" for number in range(4)]


@pytest.fixture(scope="module")
def tapes():
    return [busy_tape(user, 120) for user in USERS]


@pytest.fixture(scope="module")
def clean(tapes):
    return rows_of(fold([tape.messages for tape in tapes]))


def send(laptop, tapes, part):
    for tape in tapes:
        spool(laptop, tape.user, tape.messages[part])
    laptop.run("flush")


def delete_oldest(laptop, count):
    async def delete():
        async with kafka.inspecting(Settings(laptop.env)) as broker:
            spans = {partition: span for partition, span in (await broker.spans("raw")).items() if span}
            await broker.admin.delete_records(
                {tp: RecordsToDelete(span.start + count) for tp, span in spans.items()}
            )
            return [span.start for span in (await broker.spans("raw")).values()]

    assert count in asyncio.run(delete())


def lines(laptop, *words):
    return [json.loads(line) for line in laptop.run(*words, "--json").stdout.splitlines()]


def refusal(laptop, *words):
    done = laptop.run(*words, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def test_a_replay_under_live_traffic_gives_the_rows_of_a_clean_run(idle_team, tmp_path, tapes, clean):
    team, laptop = idle_team, idle_team.laptop()
    faulty = team.start_worker(program=release(tmp_path, WRONG_PARSER))
    send(laptop, tapes, slice(80))
    settle(laptop)
    assert faulty.stop() == 0
    assert not [item for item in read(laptop)["items"].values() if item["kind"] == "assistant"]
    for worker in [team.start_worker(wait=False) for _ in range(2)]:
        worker.wait_until_ready()
    delete_oldest(laptop, 40)

    trickle = [slice(start, start + 4) for start in range(80, 100, 4)]
    traffic = threading.Thread(target=lambda: [send(laptop, tapes, part) for part in trickle])
    traffic.start()
    assert "100%" in laptop.run("replay").stderr
    assert lines(laptop, "usage")
    traffic.join()
    settle(laptop)
    changed = lines(laptop, "replay", "diff")
    assert sum(row["items_changed"] for row in changed) > 50
    assert sum(row["cost_after_usd"] for row in changed) > sum(row["cost_before_usd"] for row in changed)

    traffic = threading.Thread(target=send, args=(laptop, tapes, slice(100, None)))
    traffic.start()
    laptop.run("replay", "promote")
    traffic.join()
    settle(laptop)
    assert not differences(read(laptop), clean)

    laptop.run("replay", "undo")
    earlier = read(laptop)
    assert differences(earlier, clean)
    assert len(earlier["calls"]) == len(clean["calls"])  # it went on being filled
    laptop.run("replay", "promote")
    laptop.run("replay", "discard")
    assert not differences(read(laptop), clean)
    with stored(laptop) as tables:
        assert tables.db.rows("SELECT count(*) AS n FROM items_rows") == [{"n": len(clean["items"])}]


def test_a_rolling_upgrade_without_a_replay_doubles_nothing(idle_team, tmp_path, tapes, clean):
    team, laptop = idle_team, idle_team.laptop()
    old = team.start_worker(program=release(tmp_path, WRONG_PARSER))
    send(laptop, tapes, slice(50))
    team.start_worker()
    send(laptop, tapes, slice(50, 80))
    assert old.stop() == 0
    send(laptop, tapes, slice(80, None))
    settle(laptop)
    got = read(laptop)
    assert {table: len(rows) for table, rows in got.items()} == {
        table: len(rows) for table, rows in clean.items()
    }
    versions = {key: row["parser_version"] for key, row in got["sessions"].items()}
    assert set(versions.values()) == {overview.PARSER_VERSION - 1, overview.PARSER_VERSION}
    # Each session is wholly one parser's.
    for table in ("items", "calls"):
        for key, row in got[table].items():
            is_new = versions[row["user_id"], row["session_id"]] == overview.PARSER_VERSION
            assert (key in clean[table]) == is_new


def test_an_empty_database_is_rebuilt_from_the_raw_topic(team, postgres, tapes):
    laptop = team.laptop()
    send(laptop, tapes, slice(None))
    settle(laptop)
    laptop.run("forget", "user", USERS[0], "--yes")
    assert team.workers[0].stop() == 0
    name = team.database_url.rpartition("/")[2]
    postgres.drop_database(name)
    postgres.create_database(name)
    team.start_worker()
    laptop.run("replay")  # it waits for the topic
    wanted = rows_of(fold([tape.messages for tape in tapes[1:]]))
    wait_for(lambda: not differences(read(laptop), wanted), "the live rows")
    laptop.run("replay", "promote")
    assert not differences(read(laptop), wanted)


def test_a_replay_that_was_interrupted_resumes_and_cannot_be_promoted_before(team, tapes, clean):
    laptop = team.laptop()
    send(laptop, tapes, slice(None))
    settle(laptop)
    assert team.workers[0].stop() == 0
    replay = laptop.start("replay", stderr=subprocess.PIPE, text=True)
    assert "record" in replay.stderr.read(40)
    replay.send_signal(signal.SIGINT)
    assert "paused" in replay.communicate(timeout=30)[1]
    assert lines(laptop, "status")[0]["replay"]["state"] == "paused"
    assert "unfinished" in refusal(laptop, "replay", "promote")
    assert "unfinished" in refusal(laptop, "replay", "diff")
    team.start_worker()
    laptop.run("replay")
    assert "changes nothing" in laptop.run("replay", "diff").stdout
    laptop.run("replay", "promote")
    assert not differences(read(laptop), clean)


def test_an_embedded_replay_applies_a_new_parser_and_new_prices(embedded, tmp_path, tapes, clean):
    embedded.program = release(tmp_path, WRONG_PARSER)
    send(embedded, tapes, slice(None))
    embedded.program = PROGRAM
    assert "only the live generation" in refusal(embedded, "replay", "promote")
    embedded.run("replay")
    assert "no promotion" in refusal(embedded, "replay", "undo")
    assert "unpriced calls from" in embedded.run("replay", "diff").stdout
    embedded.run("replay", "promote")
    assert not differences(read(embedded), clean)
    assert "discard" in refusal(embedded, "replay")
    embedded.run("replay", "discard")
    assert "only the live generation" in refusal(embedded, "replay", "discard")

    rates = ("input", "output", "cache_read", "cache_write_5m", "cache_write_1h")
    (embedded.home / "config.toml").write_text(
        '[prices."gpt-5.5"]\n' + "".join(f"{name} = 0\n" for name in rates)
    )
    embedded.run("replay")
    changed = lines(embedded, "replay", "diff")
    assert {tuple(row["differs_in"]) for row in changed} == {("calls",)}
    assert all(row["cost_after_usd"] < row["cost_before_usd"] for row in changed)


def test_a_replay_continues_from_its_cursor_in_a_new_process(embedded):
    tape = busy_tape(USERS[0], 450)
    deliver(embedded, tape.user, tape.messages)
    with stored(embedded) as tables:
        generation = generations.start_replay(tables.db, overview.PARSER_VERSION).id
        with tables.db.transaction():
            assert Pipeline(PRICES).catch_up(tables.db, generation, tape.user)
        done, total = generations.progress(tables.db, generation)
        assert 0 < done < total
    embedded.run("replay")
    embedded.run("replay", "promote")
    assert not differences(read(embedded), rows_of(tape.fold()))


def test_the_diff_ignores_ids(embedded, tmp_path, tapes):
    other_ids = "from turnlog.agents import calls, conversation, threads\n"
    other_ids += "for m in (calls, conversation, threads): m.row_id = lambda *p, f=m.row_id: f(0, *p)"
    embedded.program = release(tmp_path, other_ids)
    send(embedded, tapes[:1], slice(None))
    embedded.program = PROGRAM
    embedded.run("replay")
    assert lines(embedded, "replay", "diff") == []


def test_a_replay_that_an_older_worker_changed_is_not_promoted(monkeypatch):
    tape = busy_tape(USERS[0], 10)
    tables = tape.fold()
    with monkeypatch.context() as upgraded:
        upgraded.setattr(overview, "PARSER_VERSION", overview.PARSER_VERSION + 1)
        runner.catch_up(tables.db, PRICES, generations.start_replay(tables.db, overview.PARSER_VERSION).id)
    fold([order(Retry(), tape.user, tables.sessions[0]["id"])], db=tables.db)
    with pytest.raises(UserError, match="an older worker"):
        generations.switch(tables.db, forward=True)
