"""`turnlog import`, as a user runs it on the files that clients leave."""

import codecs
import json
import os
import shutil
import sys
import time
from datetime import UTC, datetime

import dialects
import pytest
import zstandard
from diaries import ClaudeDiary, CodexDiary, imported, spoken
from fake_provider import Reply, ToolCall
from harness import Turnlog, wait_for
from tape import PRICES, USER, Tape, fold

from turnlog.agents.pipeline import Pipeline
from turnlog.cli.importing import LARGE_BYTES
from turnlog.proxy_edge.privacy import Privacy
from turnlog.proxy_edge.spool import Spool, waiting
from turnlog.sources import transcript_files
from turnlog.sources.importer import Importer, Report, import_paths
from turnlog.topics import codec
from turnlog.topics.settings import Settings

SECRET = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6"


def today(seconds=0):
    tape = Tape()
    tape.now = time.time() + seconds
    return tape


class Home:
    """Imports in this process, and keeps the tables."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self.settings = Settings({"TURNLOG_HOME": str(folder / "turnlog"), "TURNLOG_USER": USER, **variables})
        self.tables, self.pipeline, self.raw = fold([]), Pipeline(PRICES), b""

    def take(self):
        roots = [self.folder / ".claude", self.folder / ".codex"]
        importer, report = Importer(self.settings, self.deliver), Report()
        found = transcript_files.find(roots, report.problems)
        importer.take(importer.changed(found.values()), report)
        importer.note_missing(roots, found)
        importer.close()
        assert report.problems == []
        return self.tables

    def deliver(self, _):
        with Spool(self.settings) as spool:
            for batch in spool.batches():
                fold([[each.message for each in batch]], self.pipeline, self.tables.db)
                self.raw += b"".join(codec.decode(*codec.split(each.message)).response for each in batch)


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def test_it_finds_both_clients_and_a_second_import_changes_nothing(laptop):
    claude = ClaudeDiary(laptop.folder).turn(f"My token is {SECRET}", tools=1)
    codex = CodexDiary(laptop.folder).turn("Hello.", tools=2)
    assert laptop.run("import").stdout == "Imported 2 sessions from 2 files.\n"
    calls, items = laptop.wait_for_rows("calls", 5), laptop.wait_for_rows("items", 13)
    assert sorted(call["input_tokens"] for call in calls) == sorted(claude.billed + codex.billed)
    assert all(call["source"] == "transcript" and call["cost_usd"] > 0 for call in calls)
    assert "My token is [REDACTED:github-token]" in [item["text"] for item in items]
    assert laptop.run("import").stdout == "Nothing new in 2 files.\n"
    laptop.run("import", "--again")
    claude.turn("More.")
    laptop.run("import", claude.path)
    assert [call for call in laptop.wait_for_rows("calls", 6) if call in calls] == calls
    assert [item for item in laptop.wait_for_rows("items", 15) if item in items] == items
    assert len(laptop.export("items")) == 15
    assert not any(SECRET.encode() in path.read_bytes() for path in laptop.home.rglob("*") if path.is_file())


def test_bad_paths_are_named_and_the_rest_is_imported(embedded):
    assert "there is no file or folder 'nowhere'" in embedded.run("import", "nowhere", check=False).stderr
    (embedded.folder / "notes.jsonl").write_text('{"display": "hi", "sessionId": "s"}\n')
    done = embedded.run("import", ".", check=False)
    assert (done.returncode, "holds no transcript" in done.stderr) == (1, True)
    good, bad = (ClaudeDiary(embedded.folder).turn(text) for text in ("Good.", "Bad."))
    bad.path.write_text(bad.path.read_text(), "utf-16")
    done = embedded.run("import", ".", check=False)
    assert (done.returncode, f"{bad.path.name}: it is saved as UTF-16" in done.stderr) == (1, True)
    assert [session["id"] for session in embedded.export("sessions")] == [good.session]


def test_with_the_broker_down_it_stops_after_one_batch(tmp_path):
    laptop = Turnlog(tmp_path, TURNLOG_KAFKA="127.0.0.1:1", TURNLOG_SPOOL_CAP_MB="1")
    for _ in range(4):
        ClaudeDiary(tmp_path).turn(" ".join(os.urandom(4).hex() for _ in range(60_000)))
    done = laptop.run("import", check=False)
    assert (done.returncode, "run the import again" in done.stderr) == (1, True)
    assert waiting(Settings(laptop.env), "team") == 1


def test_a_watcher_follows_new_lines_and_a_new_exclusion(embedded):
    watcher = embedded.start("import", "--watch")
    try:
        diary = ClaudeDiary(embedded.folder, today())
        diary.prompt("First.")
        assert embedded.wait_for_rows("sessions", 1)[0]["state"] == "running"
        assert "is watching these files" in embedded.run("import", "--watch", check=False).stderr
        (embedded.home / "config.toml").write_text('exclude = ["/private"]')
        diary.answer(Reply("Done."))
        wait_for(lambda: embedded.export("sessions")[0]["state"] == "idle")
        ClaudeDiary(embedded.folder, diary.tape, "/private/a").turn("Hidden.")
        diary.turn("Second.")
        assert [item["text"] for item in embedded.wait_for_rows("items", 4)][::2] == ["First.", "Second."]
        assert len(embedded.export("sessions")) == 1
    finally:
        watcher.kill()
        watcher.wait()


@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_a_file_that_grows_by_any_number_of_bytes_gives_the_same_rows(client, home):
    diary = client(home.folder).turn("Café ☕", tools=1).turn("Again.")
    whole, expected = diary.path.read_bytes(), fold([imported(diary.path)])
    for size in [*range(1, len(whole), 701), len(whole) - 1, len(whole)]:
        diary.path.write_bytes(whole[:size])
        home.take()
    for table in ("items", "calls"):
        ours, theirs = (
            [row | {"record_id": 0} for row in getattr(it, table)] for it in (home.tables, expected)
        )
        assert ours == theirs
    assert home.tables.drift == []


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        bytes.rstrip,
    ],
)
@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_how_a_file_was_saved_does_not_matter(client, saved, home):
    diary = client(home.folder).turn("One.", tools=1)
    diary.path.write_bytes(saved(diary.path.read_bytes()))
    assert (spoken(home.take()), home.tables.drift) == (diary.said, [])


def test_odd_lines_are_counted_and_cost_no_other(home, monkeypatch):
    monkeypatch.setattr(transcript_files, "MAX_LINE_BYTES", 2**20)
    diary = CodexDiary(home.folder, base_instructions={"text": "Long. " * 150_000}).turn("One.")
    diary.event("brand_new", deep=json.loads("[" * 500 + "]" * 500))
    diary.event("task_complete", padding=" " * 2**21)
    with diary.path.open("a") as file:
        file.write('{"timestamp":"2027-01-02T10:00:00.000Z","type":"resp')  # the client crashed here
    tables = home.take()
    assert spoken(tables) == diary.said
    diary.turn("Two.")
    assert spoken(home.take()) == diary.said
    assert {each["what"] for each in tables.drift} == {
        f"rollout line {what}" for what in ("brand_new", "longer than 1 MiB", "that is not JSON")
    }


@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_no_type_of_any_field_makes_a_record_fail(client, tmp_path):
    def paths(value, path=()):
        for key in value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0):
            yield (*path, key)
            yield from paths(value[key], (*path, key))

    diary = client(tmp_path / "whole").turn("One.", tools=1)
    diary.compact()
    lines = diary.path.read_text().splitlines()
    changed = []
    for line in lines:
        for path in paths(json.loads(line)):
            for odd in (None, [{"a": 1}], {"a": []}, -7, "x"):
                holder = row = json.loads(line)
                for key in path[:-1]:
                    holder = holder[key]
                holder[path[-1]] = odd
                changed.append(
                    row | ({"uuid": f"{len(changed)}"} if row.get("uuid") and path != ("uuid",) else {})
                )
    diary.path.write_text("\n".join([*lines, *map(json.dumps, changed)]))
    assert fold([imported(diary.path)]).dead_letters == []


@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_a_file_that_was_rewritten_doubles_nothing(client, home):
    diary = client(home.folder).turn("One.", tools=1)
    home.take()
    rows = [json.loads(line) for line in diary.path.read_text().splitlines()]
    for row in rows[1:]:
        row.get("payload", row)["added"] = "by a migration"
    diary.path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    diary.turn("One.")
    assert spoken(home.take()) == diary.said
    assert len(home.tables.calls) == 3


def test_archiving_is_not_ending_and_a_vanished_file_loses_nothing(home):
    diary = CodexDiary(home.folder, today()).turn("One.")
    diary.prompt("Two.")
    first, items = diary.path, home.take().items

    def status():
        [session] = home.take().sessions
        assert home.tables.items == items
        return session["state"], session["archived"]

    diary.tape.now, diary.folder = 0, "archived_sessions"
    diary.path.parent.mkdir()
    packed = diary.path.with_suffix(".jsonl.zst")
    packed.write_bytes(zstandard.compress(first.read_bytes()))
    plain = shutil.move(first, home.folder / "aside")
    assert status() == ("running", True)
    packed.unlink()
    shutil.move(plain, first)
    assert status() == ("running", False)
    wait_for(lambda: time.time() > home.tables.sessions[0]["last_at"].timestamp())
    first.unlink()
    assert status() == ("inactive", False)


@pytest.mark.parametrize(
    ("source", "agent_type"),
    [
        ({"subagent": "review"}, "review"),
        ({"subagent": {"other": "guardian"}}, "guardian"),
        ({"subagent": {"thread_spawn": {"agent_role": "explorer"}}}, "explorer"),
    ],
)
def test_spawned_threads_and_title_threads_are_no_sessions(source, agent_type, home):
    root = CodexDiary(home.folder).turn("One.")
    kin = {"session_id": root.session, "parent_thread_id": root.session}
    CodexDiary(home.folder, root.tape, source=source, **kin).turn("Check.")
    CodexDiary(home.folder, root.tape, source=source).turn("Check an unknown root.")
    CodexDiary(home.folder, root.tape, thread_source="thread_title").turn("Make a title.")
    tables = home.take()
    assert [session["id"] for session in tables.sessions] == [root.session]
    assert [it["agent_type"] for it in tables.threads] == [None, agent_type, agent_type, "title"]
    assert (tables.texts("prompt"), len(tables.calls)) == (["One."], 4)


def test_an_old_review_finds_its_root_by_the_turn_that_they_share(home):
    root = CodexDiary(home.folder, old=True).turn("One.")
    review = CodexDiary(home.folder, root.tape, old=True, source={"subagent": "review"}).turn("Review.")
    root.event("entered_review_mode", target={"type": "uncommittedChanges"})
    root.event("task_started", turn_id=review.turn_id)
    root.item({"type": "message", "role": "user", "content": "<user_action>A review.</user_action>"})
    root.event("exited_review_mode", review_output={"findings": []})
    root.item({"type": "message", "role": "assistant", "content": "Invented."})
    root.event("thread_goal_updated", goal={"objective": "Ship it.", "status": "active"})
    root.item({"type": "image_generation_call", "revised_prompt": "A cart.", "result": "aGk="})
    tables = home.take()
    assert {thread["session_id"] for thread in tables.threads} == {root.session}
    assert spoken(tables) == root.said
    assert [event["type"] for event in tables.events] == [
        "review.started",
        "review.completed",
        "goal.updated",
    ]
    assert tables.events[-1]["payload"]["goal"]["objective"] == "Ship it."
    [image] = [item for item in tables.items if item["kind"] == "server_tool"]
    assert (image["name"], "A cart." in image["text"]) == ("image_generation", True)


def test_the_answer_to_a_local_compaction_is_taken_back(home):
    diary = CodexDiary(home.folder).turn("One.")
    diary.answer(Reply("All so far."), ends_turn=False)
    assert home.take().texts("assistant") == ["Done.", "All so far."]
    diary.write(type="compacted", payload={"message": "A summary:\nAll so far."})
    tables = home.take()
    assert (tables.texts("assistant"), tables.texts("summary")) == (["Done."], ["A summary:\nAll so far."])
    assert [call["purpose"] for call in tables.calls] == ["turn", "compaction"]


def test_what_claude_code_queues_invents_and_cuts_off(home):
    diary = ClaudeDiary(home.folder)
    diary.prompt("One.")
    diary.answer(Reply(tool_calls=[call := ToolCall("Bash", {})]))
    diary.write(type="queue-operation", operation="enqueue", content="Only in the queue.")
    diary.write(type="queue-operation", operation="remove")
    diary.result(call.id, "ok")
    diary.answer(Reply("Noted."))
    diary.row("attachment", attachment={"type": "queued_command", "prompt": "Attached."})
    diary.user(dialects.user("A command's text."), isMeta=True)
    cut = dialects.whole("anthropic", "Once upon")
    diary.row("assistant", message=cut, isAbortedMidStream=True)
    diary.row("assistant", message=cut | {"id": "x", "model": "<synthetic>"})
    diary.write(type="custom-title", customTitle="Mine")
    diary.write(type="ai-title", aiTitle="Generated")
    tables = home.take()
    assert tables.texts("prompt") == ["One.", "Only in the queue.", "Attached."]
    assert (tables.texts("assistant"), tables.texts("partial")) == (["Noted."], ["Once upon"])
    assert [call["status"] for call in tables.calls] == ["completed", "completed", "interrupted"]
    assert tables.sessions[0]["title"] == "Mine"
    assert b"unseen" not in home.raw


@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_a_pause_holds_for_transcripts_and_their_forks(client, home):
    diary = client(home.folder, today(-100))
    diary.turn("Before.", "Public.")
    Privacy(home.settings).pause()
    diary.tape.now = time.time()
    diary.turn("During.", "Private.")
    wait_for(lambda: time.time() > diary.tape.now)
    Privacy(home.settings).resume()
    diary.tape.now = time.time()
    fork = diary.turn("After.", "Private too.").fork().turn("Forked.", "Private again.")
    tables = home.take()
    assert tables.texts("prompt", "assistant") == ["Before.", "Public."]
    assert not any(word in home.raw for word in (b"During", b"After", b"Forked", b"Private"))
    assert [call["input_tokens"] for call in tables.calls] == [1000, 1002, *fork.billed]


@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_usage_only_exclusion_and_forget_hold_for_transcripts(client, tmp_path):
    diary = client(tmp_path).turn("Private.", tools=1)
    full, bare = fold([imported(diary.path)]), Home(tmp_path, TURNLOG_USAGE_ONLY="true")
    assert [call["cost_usd"] for call in bare.take().calls] == [call["cost_usd"] for call in full.calls]
    assert (bare.tables.items, len(bare.tables.sessions)) == ([], 1)
    assert not any(word in bare.raw for word in (b"Private", b"cart.py", b"Looking", b"helpful"))
    assert imported(diary.path, TURNLOG_EXCLUDE="/shop") == []
    settings = Settings({"TURNLOG_HOME": str(tmp_path / "other"), "TURNLOG_USER": USER})
    Privacy(settings).withhold(diary.session)
    assert not import_paths(settings, [diary.path]).sessions


def paused(home, diary, work):
    """The diary's clock is the real one from here on."""
    Privacy(home.settings).pause()
    diary.tape.now = time.time()
    work()
    wait_for(lambda: time.time() > diary.tape.now)
    Privacy(home.settings).resume()
    diary.tape.now = time.time()


@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_a_pause_in_which_only_a_subagent_worked_holds_for_its_parent(client, home):
    parent = client(home.folder, today(-100)).turn("Before.", "Public.")
    parent.prompt("Ask.")
    parent.answer(Reply(tool_calls=[call := ToolCall("Agent", {"prompt": "Look."})]))
    if client is ClaudeDiary:
        child = ClaudeDiary(home.folder, parent.tape)
        child.session, child.agent = parent.session, "a1"
    else:
        child = CodexDiary(home.folder, parent.tape, parent_thread_id=parent.session)
    child.prompt("Look.")
    paused(home, child, lambda: child.answer(Reply("Private.")))
    parent.result(call.id, "Private.")
    parent.answer(Reply("It says: Private."))
    assert home.take().texts("prompt", "assistant") == ["Before.", "Public.", "Ask."]
    assert (b"Private" in home.raw, len(home.tables.calls)) == (False, 3)


@pytest.mark.parametrize("public", [False, True])
def test_what_a_private_fork_notes_before_its_copy_is_private(public, home):
    origin = ClaudeDiary(home.folder, today(-100))
    if public:
        origin.turn("Before.")
    paused(home, origin, lambda: origin.turn("Private."))
    fork = ClaudeDiary(home.folder, origin.tape)
    fork.write(type="queue-operation", operation="enqueue", content="Private too.")
    title = "" if public else '{"type":"ai-title","aiTitle":"Private matters"}\n'
    copy = origin.path.read_text().replace(origin.session, fork.session)
    fork.path.write_text(title + fork.path.read_text() + copy)
    fork.turn("Private too.")
    assert home.take().texts("prompt") == ["Before."] * public
    assert b"Private" not in home.raw


@pytest.mark.parametrize("client", [ClaudeDiary, CodexDiary])
def test_a_short_answer_that_a_private_session_also_gave_hides_nothing(client, tmp_path):
    home = Home(tmp_path, TURNLOG_EXCLUDE="/private")
    for diary in (client(tmp_path, directory="/private"), public := client(tmp_path)):
        diary.prompt(f"Tidy {diary.directory}.")
        home.take()
        diary.answer(Reply("Done."))  # a watcher reads it apart from its prompt
        home.take()
    assert spoken(home.tables) == public.said


def test_searches_are_billed_in_a_usage_only_rollout(tmp_path):
    diary = CodexDiary(tmp_path)
    diary.prompt("Private.")
    for kind in ("search", "open_page", "search"):
        diary.item({"type": "web_search_call", "action": {"type": kind, "query": "Private"}})
    diary.answer(Reply("Found."))
    diary.turn("More.")
    full, bare = fold([imported(diary.path)]), Home(tmp_path, TURNLOG_USAGE_ONLY="true")
    assert [call["web_searches"] for call in bare.take().calls] == [2, 0]
    assert [call["cost_usd"] for call in bare.tables.calls] == [call["cost_usd"] for call in full.calls]
    assert (bare.tables.items, b"Private" in bare.raw) == ([], False)


def test_a_transcript_is_found_behind_any_number_of_notes(home):
    diary = ClaudeDiary(home.folder)
    for _ in range(transcript_files.OPENING_LINES):
        diary.write(type="file-history-snapshot", snapshot={})
    diary.turn("One.")
    assert spoken(home.take()) == diary.said


@pytest.mark.parametrize(("sign", "begun"), [("snapshots", False), ("forkedFrom", False), (None, True)])
def test_a_fork_in_the_terminal_does_not_take_what_its_origin_said(sign, begun, home):
    """Its first dated row is a copy, and its origin was written to last."""
    origin = ClaudeDiary(home.folder).turn("One.")
    if begun:
        home.take()
    rows = [json.loads(line) for line in origin.turn("Two.").path.read_text().splitlines()]
    fork = ClaudeDiary(home.folder, origin.tape)
    if sign == "forkedFrom":
        rows = [row | {"forkedFrom": {"sessionId": origin.session}} for row in rows]
    elif sign == "snapshots":
        times = rows[0]["timestamp"], datetime.fromtimestamp(fork.tape.now, UTC).isoformat()
        rows[:0] = [{"type": "file-history-snapshot", "snapshot": {"timestamp": at}} for at in times]
    fork.path.write_text("".join(json.dumps(row | {"sessionId": fork.session}) + "\n" for row in rows))
    fork.turn("Forked."), origin.turn("Three.")
    os.utime(fork.path, (fork.tape.now, origin.path.stat().st_mtime - 1))
    tables = home.take()
    assert (spoken(tables, origin.session), spoken(tables, fork.session)) == (origin.said, fork.said)
    assert [call["session_id"] == fork.session for call in tables.calls] == [False, False, True, False]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal")
def test_a_large_import_shows_its_progress_and_reports_a_broken_database(embedded):
    import pty
    import termios

    diary = ClaudeDiary(embedded.folder)
    for _ in range(3):
        diary.turn("Go on.", tools=1).write(type="file-history-snapshot", padding="." * (LARGE_BYTES // 2))
    (database := embedded.home / "turnlog.db").parent.mkdir()
    database.write_text("Not a database.")
    done = embedded.run("import", check=False)
    assert (done.returncode, "not a database" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    database.unlink()
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    assert embedded.start("import", "--again", stderr=terminal).wait(120) == 0
    assert b"B/s" in os.read(screen, 1000)
    os.close(terminal), os.close(screen)
    assert waiting(Settings(embedded.env), "embedded") == 0
    assert sorted(call["input_tokens"] for call in embedded.export("calls")) == diary.billed
