"""Finds items by their text. An index of words gives the candidates, and their text decides."""

import re
from collections.abc import Iterator

from .. import word_index
from ..database import Database, SQLite
from ..word_index import LETTER
from .filters import Filter, Row, Sql, joined, storable

WORD = re.compile(f"[{LETTER}]+")
TERM = re.compile(r'(?<!\S)"([^"]*[^"\s][^"]*)"(?!\S)|(\S+)')
# How a character of a term can stand in an item, where a tool's input is JSON.
SPELLINGS = {" ": r"(?:\s|\\[nrt])+", "\\": r"\\\\?", '"': r'\\?"'}
HUGE = "turnloghugeitem"  # in PostgreSQL's index, in place of the words of such an item
MOST_CLUES, CLUE_LENGTH = 16, 100  # that the database is given
RECENT = 5_000  # items that are read without the index
LIVE = "generation = (SELECT id FROM generations WHERE live) AND NOT deleted"
AROUND = 80  # characters of a snippet on each side
COLUMNS = "user_id, id, session_id, thread_id, kind, name, at"


def search(db: Database, text: str, only: Filter, limit: int = 20) -> list[Row]:
    """The latest items that hold every term of `text`, in any case. Restrict it with `only.user_ids`.

    A term is found as typed, from the start of a word. Double quotes make one term of several words.
    A hit has the item's user_id, id, session_id, thread_id, kind, name and at, its session's title, and
    a `snippet` of three plain strings: what comes before the match, the match, and what follows.
    """
    found = (" ".join((quoted or bare).split()) for quoted, bare in TERM.findall(storable(text)))
    if not (terms := list(dict.fromkeys(found))):
        return []
    patterns, hits = [_pattern(term) for term in terms], []
    about = """SELECT text, (SELECT title FROM sessions s WHERE s.user_id = i.user_id AND s.id = session_id)
        AS title FROM items i WHERE user_id = ? AND id = ?"""
    for item in _candidates(db, terms, only, limit):
        for row in db.rows(about, [item["user_id"], item["id"]]):
            if (match := patterns[0].search(row["text"])) and all(p.search(row["text"]) for p in patterns):
                hits.append(item | {"title": row["title"], "snippet": _snippet(match)})
        if len(hits) == limit:
            break
    return hits


def _pattern(term: str) -> re.Pattern[str]:
    start = rf"(?:(?<![{LETTER}])|(?<=\\[nt]))" if WORD.match(term) else ""
    return re.compile(start + "".join(SPELLINGS.get(each) or re.escape(each) for each in term), re.IGNORECASE)


def _snippet(match: re.Match[str]) -> list[str]:
    text, (start, end) = match.string, match.span()
    before = "..." * (start > AROUND) + text[max(0, start - AROUND) : start]
    after = text[end : end + AROUND] + "..." * (end + AROUND < len(text))
    return [re.sub(r"\s+", " ", part) for part in (before, match[0], after)]


def _candidates(db: Database, terms: list[str], only: Filter, limit: int) -> Iterator[Row]:
    """The latest first. A common word is soon found among the latest items, and a rare one by the index."""
    if isinstance(db, SQLite):
        word_index.update(db)
    clues = [term[:CLUE_LENGTH] for term in terms[:MOST_CLUES]]
    when = Filter(None, only.since, only.until).sql("at")
    tests = [(LIVE, []), when, *_scope(only), *(_like(db, clue) for clue in clues)]
    border = f"SELECT at FROM items_rows WHERE {LIVE} AND {when[0]} ORDER BY at DESC LIMIT 1 OFFSET {RECENT}"
    borders = [row["at"] for row in db.rows(border, when[1])]
    yield from _latest(db, "items_rows", joined([*tests, *(("at > ?", [at]) for at in borders)]), limit)
    for at in borders:
        source, indexed = _index(db, clues)
        yield from _latest(db, source, joined([indexed, *tests, ("at <= ?", [at])]), limit)


def _latest(db: Database, source: str, condition: Sql, limit: int) -> Iterator[Row]:
    where, values = condition
    query = f"""WITH found AS MATERIALIZED (SELECT {COLUMNS}, position FROM {source} WHERE {where})
        SELECT {COLUMNS} FROM found ORDER BY at DESC, position DESC, id LIMIT ?"""
    seen, page = set(), 4 * limit
    while True:
        rows = db.rows(query, [*values, page])
        yield from (row for row in rows if (row["user_id"], row["id"]) not in seen)
        if len(rows) < page:
            return
        seen, page = {(row["user_id"], row["id"]) for row in rows}, page * 30


def _index(db: Database, clues: list[str]) -> tuple[str, Sql]:
    """What to read from, and the condition on the index. A word that ends a term may go on in the item."""
    words = [(word[0], word.end() == len(clue)) for clue in clues for word in WORD.finditer(clue)]
    if not words:
        return "items_rows", ("TRUE", [])
    if isinstance(db, SQLite):
        match = " AND ".join(f'"{word}"' + "*" * is_open for word, is_open in words)
        source = "(SELECT rowid AS hit FROM words WHERE words MATCH ?) CROSS JOIN items_rows"
        return source, ("items_rows.rowid = hit", [match])
    match = " & ".join(word + ":*" * is_open for word, is_open in words)
    return "items_rows", ("search_words(text) @@ to_tsquery('simple', ?)", [f"({match}) | {HUGE}"])


def _like(db: Database, clue: str) -> Sql:
    """It lets through all that `_pattern` finds. The databases agree on the case of ASCII only."""
    loose = (each in SPELLINGS or (not each.isascii() and each.lower() != each.upper()) for each in clue)
    parts = ("%" if wild else "!" * (each in "!%_") + each for each, wild in zip(clue, loose, strict=True))
    return f"{db.folded('text')} LIKE ? ESCAPE '!'", [f"%{''.join(parts).lower()}%"]


def _scope(only: Filter) -> Iterator[Sql]:
    yield only.whose()
    place = Filter(
        **{name: getattr(only, name) for name in ("repository", "branch", "label", "model", "client")}
    )
    if place != Filter():
        where, values = place.of_sessions()
        yield (
            f"(user_id || ' ' || session_id) IN (SELECT user_id || ' ' || id FROM sessions WHERE {where})",
            values,
        )
