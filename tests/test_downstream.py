"""The example consumer and DuckDB over the Parquet files equal the views, whatever happens to the rows."""

import ast
import asyncio
import contextlib
import json
import random
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from aiokafka import AIOKafkaConsumer
from crowd import busy_tape, deliver, differences, settle, stored
from dialects import ask, user
from diaries import ClaudeDiary, CodexDiary, imported
from downstream import export, in_files, in_mirror, in_mirror_file, in_views
from example import consumer
from harness import PROGRAM, wait_for
from jsonschema import Draft202012Validator
from releases import WRONG_PARSER, release
from tape import START, USER, Tape

from turnlog.cli.access import order
from turnlog.sinks import generations
from turnlog.topics import codec, kafka
from turnlog.topics.records import Forget, LaunchRecord, Signal
from turnlog.topics.schemas import schemas
from turnlog.topics.settings import Settings

SCHEMAS = Path(__file__).parents[1] / "docs" / "schemas"
DAY = 86_400
SECRET = "the launch is on Tuesday"
LONG = 'A "quoted" line, 😀.\n' * 50_000
OTHER = "other@example.com"


def talk(tape, session, *history):
    """Returns the new messages. `history` alternates prompts and answers, and ends in the new answer."""
    before = len(tape.messages)
    said = [{"role": "assistant", "content": t} if n % 2 else user(t) for n, t in enumerate(history[:-1])]
    ask(tape, "anthropic", said, history[-1], {"session-id": session}, system="Rules that all share.")
    return tape.messages[before:]


def record(session, given, body=b""):
    head = codec.Head(
        user=USER, stream=given.kind, seq=0, session=session, kind=given.kind, at=given.started_at
    )
    return list(codec.encode(head, given, body))


def beginning(tape):
    """A row for every view, and both of the columns that `sessions` takes from other tables."""
    title = {"x-codex-turn-metadata": json.dumps({"thread_source": "thread_title"}), "session-id": "titler"}
    ask(tape, "anthropic", "Make a title.\nUser prompt:\nFix it.", '{"title": "Cart repair"}', title)
    talk(tape, "public", "Fix it.", "Fixed.")
    talk(tape, "private", SECRET, "Noted.")
    tape.exchange("https://api.anthropic.com/v9/news", {}, {}, {"session-id": "private"})
    tape.exchange("https://api.anthropic.com/v1/messages", b"{broken", {}, {"session-id": "private"})
    common = {"provenance": tape.provenance, "started_at": datetime.fromtimestamp(START, UTC)}
    launch = LaunchRecord(**common, program="claude", turnlog_version="1", ended_at=common["started_at"])
    hook = Signal(**common, source="hook", client="claude-code", name="SessionStart")
    return tape.messages + record(tape.provenance.launch_id, launch) + record("private", hook, b"{}")


def eventful_history(laptop, folder, upgrade):
    """Yields after each event, with what must hold of the views if it really happened."""

    def sources(now):
        return {call["source"] for call in now["calls"].values()}

    def answers(now):
        return [it for it in now["items"].values() if it["kind"] == "assistant" and it["user_id"] == OTHER]

    tape = Tape()
    deliver(laptop, USER, beginning(tape))
    deliver(laptop, OTHER, busy_tape(OTHER, 20).messages)
    yield lambda now: all(now.values()) and now["sessions"][USER, "public"]["title"] == "Cart repair"

    upgrade()  # so that the late record also has its session folded anew
    tape.relaunch()
    tape.now = START - 3 * DAY
    deliver(laptop, USER, talk(tape, "public", "From a laptop that was offline.", "Late.", LONG, "Long."))
    yield lambda now: LONG.strip() in [item["text"].strip() for item in now["items"].values()]

    both = Tape()
    both.launches = tape.launches
    both.relaunch()
    both.now = (START // DAY + 1) * DAY - 1  # the two sources put a call on either side of midnight
    diaries = [
        CodexDiary(folder, both, old=True).turn("Sum it.", tools=1),
        ClaudeDiary(folder, both).turn("Go."),
    ]
    deliver(laptop, USER, imported(*(diary.path for diary in diaries)))
    yield lambda now: sources(now) == {"wire", "transcript"}
    deliver(laptop, USER, both.messages)
    yield lambda now: sources(now) == {"wire"}

    laptop.run("replay")
    with stored(laptop) as tables:
        assert tables.db.rows("SELECT 1 FROM calls_rows WHERE deleted")
        yield lambda now: not answers(now)
        generations.switch(tables.db, forward=True)
        yield answers
        generations.switch(tables.db, forward=False)
        yield lambda now: not answers(now)
        generations.switch(tables.db, forward=True)
        laptop.run("forget", "session", "private", "--yes")
        yield (
            lambda now: (
                SECRET not in str(now) and any("all share" in str(p) for p in now["preambles"].values())
            )
        )
        generations.discard(tables.db)
    deliver(laptop, OTHER, order(Forget(whole_user=True), OTHER, "*"))
    yield lambda now: OTHER not in str(now)


def test_the_files_follow_the_embedded_views(embedded, tmp_path):
    embedded.program = release(tmp_path, WRONG_PARSER)
    for happened in eventful_history(embedded, tmp_path, lambda: setattr(embedded, "program", PROGRAM)):
        with stored(embedded) as tables:
            export(tables.db, tmp_path / "lake")
            wanted = in_views(tables.db)
        assert happened(wanted)
        assert not differences(in_files(tmp_path / "lake"), wanted)


@contextlib.contextmanager
def consuming(team, path):
    process = subprocess.Popen([sys.executable, consumer.__file__, team.kafka, team.topic_prefix, path])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def messages_on(laptop):
    async def read():
        settings, found = Settings(laptop.env), {}
        async with kafka.inspecting(settings) as broker:
            spans = {topic: await broker.spans(topic) for topic in schemas()}
        async with AIOKafkaConsumer(bootstrap_servers=settings.kafka, auto_offset_reset="earliest") as reader:
            reader.assign([partition for each in spans.values() for partition in each])
            for topic, each in spans.items():
                found[topic] = [await reader.getone(partition) for partition in each for _ in each[partition]]
        return found

    return asyncio.run(read())


def check_schemas(messages):
    for topic, schema in schemas().items():
        Draft202012Validator.check_schema(schema)
        validator = Draft202012Validator(schema)
        assert messages[topic]
        for message in messages[topic]:
            headers = {name: value.decode() for name, value in message.headers}
            value = headers if topic == "dead" else json.loads(message.value.partition(b"\n")[0])
            validator.validate(value)
            assert topic == "dead" or message.key.decode() == value["user" if topic == "raw" else "user_id"]
            head, payload = codec.split(message.value) if topic == "raw" else (None, b"")
            if head and head.parts == 1:
                body = codec.decode(head, payload).record.model_dump(mode="json", exclude_defaults=True)
                validator.evolve(schema={"$ref": f"#/$defs/{head.kind}"}).validate(body)


def mirrored(messages):
    db = sqlite3.connect(":memory:")
    db.executescript(consumer.TABLES)
    for message in messages:
        consumer.apply(db, json.loads(message.value))
    return db


def test_the_consumer_and_the_files_follow_the_views_of_a_team(idle_team, tmp_path):
    team, laptop, mirror = idle_team, idle_team.laptop(), tmp_path / "mirror.db"
    faulty = team.start_worker(program=release(tmp_path, WRONG_PARSER))

    def upgrade():
        assert faulty.stop() == 0
        team.start_worker()

    with consuming(team, mirror), stored(laptop) as tables:
        for happened in eventful_history(laptop, tmp_path, upgrade):
            wait_for(lambda happened=happened: happened(in_views(tables.db)), "the event")
            settle(laptop)
            wanted = in_views(tables.db)

            def caught_up(wanted=wanted):
                assert not differences(in_mirror_file(mirror), wanted)
                return True

            wait_for(caught_up)
            export(tables.db, tmp_path / "lake")
            assert not differences(in_files(tmp_path / "lake"), wanted)
        assert not export(tables.db, tmp_path / "lake").total()
        with contextlib.closing(sqlite3.connect(mirror)) as db:
            count = "SELECT count(DISTINCT generation) FROM rows"
            wait_for(lambda: db.execute(count).fetchone() == (1,), "the discard")

    messages = messages_on(laptop)
    check_schemas(messages)
    items, calls = messages["items"], messages["calls"]
    assert any(json.loads(message.value)["cut"] for message in items)
    shuffles = (random.Random(seed).sample((items + calls) * 2, 2 * len(items + calls)) for seed in range(3))
    for delivery in (items + calls, calls + items, (items + calls)[::-1], *shuffles):
        db = mirrored(delivery)
        assert not differences(in_mirror(db), wanted)
        assert SECRET not in "".join(db.iterdump())


def test_the_consumer_imports_nothing_of_turnlog():
    nodes = list(ast.walk(ast.parse(Path(consumer.__file__).read_text("utf-8"))))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"aiokafka"}


@pytest.mark.parametrize("topic", kafka.Topic.__args__)
def test_the_published_schema_is_current(topic):
    published = json.loads((SCHEMAS / f"{topic}.json").read_text("utf-8"))
    assert published == schemas()[topic], "run: python -m turnlog.topics.schemas docs/schemas"
