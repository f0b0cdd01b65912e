"""The views that readers outside turnlog may rely on."""

from .database import Database, SQLite

PUBLIC = tuple("sessions threads items calls events launches preambles drift dead_letters".split())
# For each view that has one, its counterpart without conversation text.
WITHOUT_TEXT = {name: f"analyst_{name}" for name in "sessions threads items calls events launches".split()}
# PostgreSQL's names for the types that the migrations declare. SQLite has none for a computed column.
_DECLARED = {"TIMESTAMP WITH TIME ZONE": "TIMESTAMPTZ", "": "TEXT"}


def columns(db: Database, view: str) -> dict[str, str]:
    """In order, each with its type: TEXT, BIGINT, BOOLEAN, TIMESTAMPTZ, JSONB or NUMERIC."""
    if isinstance(db, SQLite):
        query = "SELECT name, type FROM pragma_table_info(?) ORDER BY cid"
    else:
        query = """SELECT attname AS name, format_type(atttypid, NULL) AS type FROM pg_attribute
            WHERE attrelid = CAST(? AS regclass) ORDER BY attnum"""
    found = {row["name"]: row["type"].upper().partition("(")[0] for row in db.rows(query, [view])}
    return {name: _DECLARED.get(kind) or kind for name, kind in found.items()}
