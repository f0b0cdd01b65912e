"""Writes rows. A row replaces only an older revision of itself, so any redelivery is harmless."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any, get_args

from pydantic_core import to_json

from ..topics.rows import AnyRow, Changes, Tombstone, table_of
from . import folds
from .cxdb import pending
from .database import Database

COLUMNS = {
    model.model_fields["table"].default: [
        name for name in model.model_fields if name not in ("table", "user_id", "id")
    ]
    for model in get_args(AnyRow)
}


def still_current(db: Database, batch: list[Changes]) -> list[Changes]:
    """Leaves out the changes of a fold that was replaced or erased since."""
    keys = [folds.Key(changes.generation, changes.user_id, changes.session_id) for changes in batch]
    folds.hold(db, {key.user for key in keys})
    stamps = {key: fold.stamp for key in set(keys) if (fold := folds.current(db, key))}
    return [changes for key, changes in zip(keys, batch, strict=True) if stamps.get(key) == changes.stamp]


def write(db: Database, batch: Iterable[Changes]) -> None:
    """Inside a transaction."""
    newest: dict[str, dict[tuple[int, str, str], tuple[Changes, AnyRow]]] = defaultdict(dict)
    batch = sorted(batch, key=lambda changes: changes.revision)
    for changes in batch:
        for row in changes.rows:
            newest[table_of(row)][changes.generation, row.user_id, row.id] = changes, row
    # Sorted, so that two sinks lock rows in one order.
    for table, rows in sorted(newest.items()):
        db.many(_upsert(table), [(*key, *_values(table, *rows[key])) for key in sorted(rows)])
    pending.note(db, batch)


def _values(table: str, changes: Changes, row: AnyRow) -> list[Any]:
    if isinstance(row, Tombstone):  # it keeps its session, and goes with it
        return [changes.revision, True, *map({"session_id": changes.session_id}.get, COLUMNS[table])]
    values = map(vars(row).get, COLUMNS[table])
    return [
        changes.revision,
        False,
        *[to_json(it).decode() if type(it) in (dict, list) else it for it in values],
    ]


@cache
def _upsert(table: str) -> str:
    changing = ["revision", "deleted", *COLUMNS[table]]
    names = ["generation", "user_id", "id", *changing]
    return f"""INSERT INTO {table}_rows ({", ".join(names)}) VALUES ({", ".join("?" * len(names))})
        ON CONFLICT (generation, user_id, id)
        DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in changing)}
        WHERE excluded.revision > {table}_rows.revision"""
