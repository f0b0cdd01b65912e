"""Reads turnlog's data as a data team would, in the shape of `crowd.rows_of`."""

import contextlib
import json
import sqlite3
from datetime import datetime
from decimal import Decimal

import duckdb

from turnlog.sinks import parquet, views
from turnlog.sinks.parquet_folder import Folder


def export(db, folder, user=None, with_text=True, **options):
    return parquet.export(db, Folder(folder, **options), user, with_text)


def keyed(rows):
    found = {(row["user_id"], row["id"]): row for row in rows}
    assert len(found) == len(rows), "a row is doubled"
    return found


def in_views(db, names=views.PUBLIC):
    return {name: keyed(db.rows(f"SELECT * FROM {name}")) for name in names}


def in_files(folder, names=views.PUBLIC):
    tables = {}
    with duckdb.connect() as duck:
        for name in names:
            query = "SELECT * FROM read_parquet(?, hive_partitioning=true)"
            found = duck.execute(query, [f"{folder}/{name}/**/*.parquet"])
            columns = [(column, str(kind) == "JSON") for column, kind, *_ in found.description]
            rows = [
                {
                    c: json.loads(v) if is_json and v else v
                    for (c, is_json), v in zip(columns, row, strict=True)
                }
                for row in found.fetchall()
            ]
            for row in rows:
                day, time = row.pop("date"), row.get("started_at") or row.get("at")
                assert not time or day == datetime(*time.utctimetuple()[:3]).date()
            tables[name] = keyed(rows)
    return tables


def in_mirror(db):
    """The example consumer's rows. It has `faults` where the views have `dead_letters`."""
    tables = {name: [] for name in views.PUBLIC}
    for table, text in db.execute("SELECT tbl, row FROM live"):
        row = json.loads(text)
        for name, value in row.items():
            if value and (name == "at" or name.endswith("_at")):
                row[name] = datetime.fromisoformat(value)
            elif value and name == "cost_usd":
                row[name] = Decimal(value)
        tables[{"faults": "dead_letters"}.get(table, table)].append(row)
    return {name: keyed(rows) for name, rows in tables.items()}


def in_mirror_file(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT 1 FROM sqlite_master WHERE name = 'live'").fetchall()
        return in_mirror(db)
