"""SQLite's index of the words in items. It holds no text, and only a search makes it or adds to it.

Rows up to `reach` are in it. Triggers take out at once what is erased or rewritten, but FTS5 does that
by noting the words a second time. `purge` merges those notes away.
"""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .database import SQLite

BATCH = 20_000  # rows in a transaction, so that capture never waits long
# Letters of the scripts that put spaces between words. Terms in other scripts are found without the index.
LETTER = (
    "0-9A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u0388-\u03ce\u0400-\u0481\u048a-\u052f\u1e00-\u1eff"
)
_FOREIGN = re.compile(f"[^\0-\x7f{LETTER}]+")


def words_of(text: str | None) -> str | None:
    """What is indexed. Taking a row out needs the same result, so a change here needs a new index."""
    if text and "\\" in text:  # a tool's input is JSON, where a line's first word is stuck to an escape
        text += " " + text.replace("\\n", " ").replace("\\t", " ")
    return text if not text or text.isascii() else _FOREIGN.sub(" ", text)


_IS_IN = "old.rowid <= (SELECT reach FROM words_state)"
_REMOVE = """INSERT INTO words (words, rowid, text) VALUES ('delete', old.rowid, words_of(old.text));
    UPDATE words_state SET stained = TRUE"""
SCHEMA = (
    """CREATE VIRTUAL TABLE words USING fts5(text, content = '', detail = none, columnsize = 0,
        tokenize = 'unicode61 remove_diacritics 0')""",
    "CREATE INDEX items_by_time ON items_rows (generation, at)",
    "CREATE TABLE words_state (reach INTEGER NOT NULL, stained BOOLEAN NOT NULL)",
    "INSERT INTO words_state VALUES (0, FALSE)",
    # The highest rowids are used again after a deletion.
    f"""CREATE TRIGGER words_erased AFTER DELETE ON items_rows WHEN {_IS_IN} BEGIN
        {_REMOVE}, reach = min(reach, (SELECT coalesce(max(rowid), 0) FROM items_rows)); END""",
    f"""CREATE TRIGGER words_rewritten AFTER UPDATE OF text ON items_rows
        WHEN {_IS_IN} AND old.text IS NOT new.text BEGIN
        {_REMOVE}; INSERT INTO words (rowid, text) VALUES (new.rowid, words_of(new.text)); END""",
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
            add = """INSERT INTO words (rowid, text)
                SELECT rowid, words_of(text) FROM items_rows WHERE rowid > ? AND rowid <= ?"""
            db.rows(add, [span["reach"], span["goal"]])
            db.rows("UPDATE words_state SET reach = coalesce(?, reach)", [span["goal"]])


def purge(db: "SQLite") -> None:
    if db.has_table("words") and db.rows("SELECT 1 FROM words_state WHERE stained"):
        with db.transaction():
            db.rows("INSERT INTO words (words) VALUES ('optimize')")
            db.rows("UPDATE words_state SET stained = FALSE")
