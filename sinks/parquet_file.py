"""Writes one Parquet file, in row groups of bounded size. The only module that imports pyarrow."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from .queries import Row

GROUP_ROWS = 10_000
GROUP_CHARACTERS = 16 * 2**20
TYPES = {
    "TEXT": pa.string(),
    "BIGINT": pa.int64(),
    "BOOLEAN": pa.bool_(),
    "TIMESTAMPTZ": pa.timestamp("us", "UTC"),
    "JSONB": pa.json_(),
    "NUMERIC": pa.decimal128(30, 10),
}
LONG = ("text", "payload", "usage", "error", "approval")  # the columns that can be of any length


def write(path: Path, columns: dict[str, str], rows: Iterable[Row]) -> int:
    """Returns how many rows it wrote."""
    schema, count = pa.schema({name: TYPES[kind] for name, kind in columns.items()}), 0
    with path.open("wb") as file:
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for group in _groups(rows, [name for name in LONG if name in columns]):
                writer.write_table(pa.Table.from_pylist(group, schema))
                count += len(group)
        file.flush()
        os.fsync(file.fileno())
    return count


def _groups(rows: Iterable[Row], long: list[str]) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        for name in long:
            size += len(row[name] or "")
        if len(group) == GROUP_ROWS or size > GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
