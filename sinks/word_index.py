"""SQLite's index of the words in items. It holds no text, and only a search makes it or adds to it.

Rows up to `reach` are in it. Triggers take out at once what is erased or rewritten, but FTS5 does that
by noting the words a second time. `purge` merges those notes away.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .database import SQLite

BATCH = 20_000  # rows in a transaction, so that capture never waits long


def _indexed(text: str) -> str:
    """A tool's input is JSON, where the first word of a line is stuck to an escape."""
    unescaped = rf"replace(replace({text}, '\n', ' '), '\t', ' ')"
    return rf"CASE WHEN instr({text}, '\') THEN {text} || ' ' || {unescaped} ELSE {text} END"


_IS_IN = "old.rowid <= (SELECT reach FROM words_state)"
_REMOVE = f"""INSERT INTO words (words, rowid, text) VALUES ('delete', old.rowid, {_indexed("old.text")});
    UPDATE words_state SET stained = TRUE"""
SCHEMA = (
    """CREATE VIRTUAL TABLE words USING fts5(text, content = '', detail = none, columnsize = 0,
        tokenize = "unicode61 remove_diacritics 0 categories 'Lu Ll Nd'")""",
    "CREATE TABLE words_state (reach INTEGER NOT NULL, stained BOOLEAN NOT NULL)",
    "INSERT INTO words_state VALUES (0, FALSE)",
    # The highest rowids are used again after a deletion.
    f"""CREATE TRIGGER words_erased AFTER DELETE ON items_rows WHEN {_IS_IN} BEGIN
        {_REMOVE}, reach = min(reach, (SELECT coalesce(max(rowid), 0) FROM items_rows)); END""",
    f"""CREATE TRIGGER words_rewritten AFTER UPDATE OF text ON items_rows
        WHEN {_IS_IN} AND old.text IS NOT new.text BEGIN
        {_REMOVE}; INSERT INTO words (rowid, text) VALUES (new.rowid, {_indexed("new.text")}); END""",
)
_NEXT = f"""SELECT reach, (SELECT max(rowid) FROM (
    SELECT rowid FROM items_rows WHERE rowid > reach ORDER BY rowid LIMIT {BATCH})) AS goal
    FROM words_state"""


def update(db: "SQLite") -> None:
    while not db.has_table("words") or db.rows(_NEXT)[0]["goal"]:
        with db.transaction():
            for statement in () if db.has_table("words") else SCHEMA:
                db.rows(statement)
            [span] = db.rows(_NEXT)
            add = f"""INSERT INTO words (rowid, text)
                SELECT rowid, {_indexed("text")} FROM items_rows WHERE rowid > ? AND rowid <= ?"""
            db.rows(add, [span["reach"], span["goal"]])
            db.rows("UPDATE words_state SET reach = coalesce(?, reach)", [span["goal"]])


def purge(db: "SQLite") -> None:
    if db.has_table("words") and db.rows("SELECT 1 FROM words_state WHERE stained"):
        with db.transaction():
            db.rows("INSERT INTO words (words) VALUES ('optimize')")
            db.rows("UPDATE words_state SET stained = FALSE")
