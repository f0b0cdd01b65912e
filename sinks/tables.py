"""Writes rows. A row replaces only an older revision of itself, so any redelivery is harmless."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, get_args

from ..topics.rows import AnyRow, Changes, Tombstone, table_of
from . import folds
from .cxdb import pending
from .database import Database

KEY = ("generation", "user_id", "id")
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
        changing = ["revision", "deleted", *COLUMNS[table]]
        update = f"""({", ".join(KEY)}) DO UPDATE SET {", ".join(f"{it} = excluded.{it}" for it in changing)}
            WHERE excluded.revision > {table}_rows.revision"""
        values = [key + _values(table, *rows[key]) for key in sorted(rows)]
        db.insert(f"{table}_rows", [*KEY, *changing], values, update)
    pending.note(db, batch)


def _values(table: str, changes: Changes, row: AnyRow) -> tuple[Any, ...]:
    if type(row) is Tombstone:  # it keeps its session, and goes with it
        return changes.revision, True, *map({"session_id": changes.session_id}.get, COLUMNS[table])
    return changes.revision, False, *map(vars(row).get, COLUMNS[table])
