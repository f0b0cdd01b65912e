"""Versions of system prompts and of tool sets."""

import difflib
import json
import re
from itertools import pairwise

from ...topics.errors import UserError
from ..database import Database
from . import sums
from .filters import Filter, Row, storable

HEADING = re.compile(r"^(?:```(?s:.*?)^```|#{1,6} +(\S.*?)\s*$)", re.MULTILINE)
OPENING = "(opening)"


def prompts(db: Database, only: Filter, kind: str = "system", limit: int = 50) -> list[Row]:
    """The versions of `system` or `tools` that calls used, latest first. Restrict it with `only.user_ids`.

    Each has user_id, id, kind, size in characters, opening, client, client_version, model, calls, sessions,
    first_at and last_at. A version belongs to one user.
    """
    column = {"system": "system_id", "tools": "tools_id"}[kind]
    source, values = sums.spending(db, only)
    query = f"""SELECT user_id, {column} AS id, CAST(sum(calls) AS BIGINT) AS calls,
            count(DISTINCT session_id) AS sessions, min(first_at) AS first_at, max(last_at) AS last_at,
            max(client) AS client, max(client_version) AS client_version, max(model) AS model
        FROM ({source}) f WHERE {column} IS NOT NULL GROUP BY 1, 2 ORDER BY last_at DESC, 2 LIMIT ?"""
    about = """SELECT kind, length(text) AS size, substr(text, 1, 200) AS opening
        FROM preambles WHERE user_id = ? AND id = ?"""
    return [
        row | found | {name: db.moment(row[name]) for name in ("first_at", "last_at")}
        for row in db.rows(query, [*values, limit])
        for found in db.rows(about, [row["user_id"], row["id"]])
    ]


def find_prompt(db: Database, name: str, only: Filter) -> Row:
    """The user_id, id, kind and text of the version whose id begins with `name`, among `only`'s users."""
    where, values = only.whose()
    query = f"SELECT * FROM preambles WHERE {where} AND substr(id, 1, ?) = ? LIMIT 2"
    rows = db.rows(query, [*values, len(name), storable(name)])
    if len(rows) != 1:
        trouble = "several prompts have ids that begin" if rows else "no prompt has an id that begins"
        raise UserError(f"{trouble} with {name!r}; `turnlog prompts` lists them")
    return rows[0]


def prompt_sections(prompt: Row) -> list[Row]:
    """The `title` and `text` of each part under a Markdown heading, or of each tool."""
    text = prompt["text"]
    if prompt["kind"] == "tools":
        return [{"title": _tool_name(tool), "text": _tool_text(tool)} for tool in json.loads(text)]
    starts = [(found.start(), found[1]) for found in HEADING.finditer(text) if found[1]]
    return [
        {"title": title, "text": text[start:end].strip("\n")}
        for (start, title), (end, _) in pairwise([(0, OPENING), *starts, (len(text), "")])
        if text[start:end].strip()
    ]


def prompt_diff(old: Row, new: Row) -> list[Row]:
    """The sections that differ: `title`, `change` (added, removed, changed or moved), and `lines`.

    The lines are a unified diff's: each begins with +, -, a space or @@.
    """
    before, after = _by_title(old), _by_title(new)
    places = dict(
        zip((key for key in before if key in after), (key for key in after if key in before), strict=True)
    )
    changes = []
    for key in after | before:
        was, now = (side[key].split("\n") if key in side else [] for side in (before, after))
        if lines := list(difflib.unified_diff(was, now, n=2, lineterm=""))[2:]:
            change = "changed" if was and now else "added" if now else "removed"
            changes.append({"title": key[0], "change": change, "lines": lines})
        elif places[key] != key:  # order matters to a cache
            changes.append({"title": key[0], "change": "moved", "lines": []})
    return changes


def _by_title(prompt: Row) -> dict[tuple[str, int], str]:
    found: dict[tuple[str, int], str] = {}
    for section in prompt_sections(prompt):
        found[section["title"], sum(title == section["title"] for title, _ in found)] = section["text"]
    return found


def _tool_name(tool: Row) -> str:
    inner = tool.get("function")
    return str(tool.get("name") or (isinstance(inner, dict) and inner.get("name")) or tool.get("type"))


def _tool_text(tool: Row) -> str:
    """The description first, on its own lines, so that it reads and diffs like prose."""
    prose = tool.get("description")
    rest = {key: value for key, value in tool.items() if key != "description" or not isinstance(value, str)}
    return (f"{prose}\n" if isinstance(prose, str) else "") + json.dumps(rest, indent=2, ensure_ascii=False)
