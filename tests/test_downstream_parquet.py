import itertools
import os
import shutil
import stat
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from crowd import deliver, differences
from dialects import ask, bill
from downstream import export, in_files, in_views
from tape import START, USER, Tape, fold

from turnlog.cli import main
from turnlog.cli.access import order
from turnlog.sinks import parquet_file, views
from turnlog.sinks.parquet_folder import Folder
from turnlog.topics.errors import UserError
from turnlog.topics.records import Forget, Retry

DAY = 86_400
SECRET = "the launch is on Tuesday"


def say(tape, session, day, text="Hello.", **options):
    before, tape.now = len(tape.messages), START + day * DAY
    ask(tape, "anthropic", text, "Hi.", {"session-id": session}, **options)
    return tape.messages[before:]


@pytest.fixture
def tape():
    tape = Tape()
    for day in range(3):
        say(tape, f"s{day}", day, SECRET if day == 1 else "Hello.")
    return tape


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"


def stats(folder, pattern="*"):
    return {
        p.relative_to(folder).as_posix(): (p.stat().st_ino, p.stat().st_mtime_ns)
        for p in folder.rglob(pattern)
    }


def test_only_changed_days_are_written(tape, lake):
    db = tape.fold().db
    export(db, lake)
    before = stats(lake)
    assert not export(db, lake).total()
    assert stats(lake) == before

    fold([say(tape, "new", 1)], db=db)
    export(db, lake)
    written = {name for name, now in stats(lake, "*.parquet").items() if before[name] != now}
    tables = ("sessions", "threads", "items", "calls")
    assert written == {f"{table}/date=2027-01-03/rows.parquet" for table in tables}
    assert not differences(in_files(lake), in_views(db))


def test_forgotten_text_leaves_the_files_even_if_like_rows_take_its_place(lake):
    db = fold([say(Tape("ada"), "s", 0, SECRET)]).db
    export(db, lake)
    assert SECRET in str(in_files(lake))
    fold([order(Forget(), "ada", "s"), say(Tape("bob"), "s", 0)], db=db)
    export(db, lake)
    assert SECRET not in str(in_files(lake))
    fold([order(Forget(), "bob", "s")], db=db)
    export(db, lake)
    assert not any(in_files(lake).values())
    assert not [path for path in lake.rglob("*") if "2027" in path.name]


def test_a_refold_with_the_same_revisions_is_noticed(tape, lake):
    db = tape.fold().db
    db.rows("UPDATE calls_rows SET cost_usd = 7")  # as an older price table had it
    export(db, lake)
    fold([order(Retry(), USER, "s1")], db=db)
    export(db, lake)
    assert not differences(in_files(lake), in_views(db))


def test_cost_is_an_exact_decimal(tape, lake):
    db = tape.fold().db
    db.rows("UPDATE calls_rows SET cost_usd = ?", [Decimal("1000.1000000001")])
    export(db, lake)
    total = duckdb.execute(
        "SELECT sum(cost_usd) FROM read_parquet(?)", [f"{lake}/calls/**/*.parquet"]
    ).fetchone()
    assert total == (Decimal("3000.3000000003"),)


class Killed(BaseException):
    pass


def test_an_export_that_dies_at_any_step_leaves_no_double_and_the_next_mends_it(tmp_path, monkeypatch):
    """Two calls swap days, so that no order of plain replacements is free of doubles."""
    tape, bills = Tape(), [bill("anthropic"), bill("anthropic")]
    db = fold([say(tape, f"s{day}", day, billed=bills[day]) for day in (0, 1)]).db
    export(db, tmp_path / "first")
    fold([say(tape, f"t{day}", day, billed=bills[1 - day]) for day in (0, 1)], db=db)
    assert len(in_views(db)["calls"]) == 2

    for fatal in itertools.count():
        lake, steps = shutil.copytree(tmp_path / "first", tmp_path / str(fatal)), itertools.count()

        def mortal(step, fatal=fatal, steps=steps):
            def run(*given, **options):
                if any("calls" in Path(path).parts for path in given) and next(steps) == fatal:
                    raise Killed
                return step(*given, **options)

            return run

        with monkeypatch.context() as dying:
            for name in ("replace", "unlink"):
                dying.setattr(Path, name, mortal(getattr(Path, name)))
            dying.setattr(Folder, "_drop_drafts", lambda _: None)  # kill -9 cleans nothing up
            try:
                export(db, lake)
                break
            except Killed:
                in_files(lake, ["calls"])
        export(db, lake)
        assert not differences(in_files(lake), in_views(db))
        assert not (lake / ".turnlog" / "drafts").exists()
    assert fatal >= 3


def test_a_deleted_or_damaged_file_is_written_again(tape, lake):
    db = tape.fold().db
    export(db, lake)
    shutil.rmtree(lake / "threads")
    next(lake.glob("calls/*/*")).write_bytes(b"half")
    assert export(db, lake)["files"] == 4
    assert not differences(in_files(lake), in_views(db))


def test_row_groups_are_bounded_by_rows_and_by_text(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_file, "GROUP_ROWS", 3)
    monkeypatch.setattr(parquet_file, "GROUP_CHARACTERS", 10)
    parquet_file.write(
        tmp_path / "f", {"text": "TEXT"}, ({"text": t} for t in ["a", None, "b", "c" * 11, "d"])
    )
    about = pq.read_metadata(tmp_path / "f")
    assert [about.row_group(n).num_rows for n in range(about.num_row_groups)] == [3, 1, 1]


def test_without_text_it_is_the_analysts_views_and_earlier_text_goes(tape, lake):
    db = tape.fold().db
    export(db, lake)
    export(db, lake, with_text=False)
    assert {path.name for path in lake.glob("[a-z]*")} == set(views.WITHOUT_TEXT)
    found = in_files(lake, views.WITHOUT_TEXT)
    assert list(found.values()) == list(in_views(db, views.WITHOUT_TEXT.values()).values())
    assert SECRET not in str(found)


def test_only_the_owner_can_read_unless_the_group_is_let_in(tape, lake):
    def modes():
        return {
            stat.S_IMODE(path.stat().st_mode)
            for path in (lake, *lake.glob("[a-z]*"), *lake.glob("[a-z]*/**/*"))
        }

    db, umask = tape.fold().db, os.umask(0)
    try:
        export(db, lake)
        assert modes() == {0o700, 0o600}
        export(db, lake, group_reads=True)
        assert modes() == {0o750, 0o640}
        export(db, lake)
        assert modes() == {0o700, 0o600}
    finally:
        os.umask(umask)


def test_a_folder_that_holds_something_else_is_refused_and_left_alone(tape, tmp_path, lake):
    db = tape.fold().db

    def refused(folder, why, source=db, **options):
        before = stats(tmp_path)
        with pytest.raises(UserError, match=why):
            export(source, folder, **options)
        assert stats(tmp_path) == before

    (tmp_path / "theirs" / "calls").mkdir(parents=True)
    refused(tmp_path / "theirs", "holds calls")
    export(db, lake)
    refused(lake, "another database", source=fold([]).db)
    refused(lake, "all users", user=USER)
    refused(lake / ".turnlog" / "lock", "not a folder")
    with Folder(lake).opened(db.rows("SELECT id FROM identity")[0]["id"], None):
        refused(lake, "another export")
    (lake / "calls" / ".DS_Store").touch()
    assert not export(db, lake).total()
    (lake / "calls" / "copy.parquet").touch()
    refused(lake, "holds calls/copy.parquet")


def test_the_command(embedded, tape):
    deliver(embedded, USER, tape.messages + say(Tape("ada"), "s", 0))
    words = "export", "parquet", "--user", "ada", "a lake"
    assert embedded.run(*words).stdout == "Wrote 5 rows in 9 files.\n"
    assert embedded.run(*words).stdout == "a lake is up to date.\n"
    assert [user for user, _ in in_files(embedded.folder / "a lake")["calls"]] == ["ada"]


def test_without_pyarrow_it_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("TURNLOG_HOME", str(tmp_path))
    monkeypatch.setattr("turnlog.cli.parquet.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"\[parquet\]"):
        main._run(["export", "parquet", str(tmp_path / "lake")])
