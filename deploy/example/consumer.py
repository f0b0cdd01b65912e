"""Mirrors turnlog's rows in a SQLite file, from the topics alone. It needs only aiokafka[zstd].

    python consumer.py localhost:9092 turnlog mirror.db [LOGIN_FILE]
    sqlite3 mirror.db "SELECT user, sum(row ->> 'cost_usd') FROM live WHERE tbl = 'calls' GROUP BY 1"

Messages may come in any order and any number of times. docs/analytics.md has the rules.
"""

import asyncio
import contextlib
import json
import os
import sqlite3
import ssl
import sys
from typing import Any

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError

TABLES = """
PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS reader AS SELECT 'mirror-' || hex(randomblob(8)) AS consumer_group;
CREATE TABLE IF NOT EXISTS notice AS SELECT 0 AS serial, 0 AS live, '[]' AS kept, 0 AS newest;
CREATE TABLE IF NOT EXISTS stamps (generation, user, session, stamp, PRIMARY KEY (generation, user, session));
CREATE TABLE IF NOT EXISTS pieces (generation, user, session, digest, revision, n, text,
    PRIMARY KEY (generation, user, session, digest, revision, n));
CREATE TABLE IF NOT EXISTS rows (generation, user, session, tbl, id, sharer, revision, row,
    PRIMARY KEY (generation, user, tbl, id, sharer));
CREATE INDEX IF NOT EXISTS by_session ON rows (generation, user, session);
CREATE VIEW IF NOT EXISTS sent AS SELECT tbl, user, id, row FROM rows
    WHERE generation = (SELECT live FROM notice) AND row IS NOT NULL GROUP BY user, tbl, id;
CREATE VIEW IF NOT EXISTS live AS SELECT tbl, user, id, row FROM sent WHERE tbl NOT IN ('sessions', 'titles')
    UNION ALL SELECT s.tbl, s.user, s.id, json_set(json_remove(s.row, '$.title_id'),
        '$.title', coalesce(t.row ->> 'text', s.row ->> 'title'),
        '$.title_session_id', t.row ->> 'session_id',
        '$.state', iif(l.row ->> 'ended_at' IS NULL, s.row ->> 'state', 'ended'))
    FROM sent s
    LEFT JOIN sent t ON (t.tbl, t.user, t.id) = ('titles', s.user, s.row ->> 'title_id')
    LEFT JOIN sent l ON (l.tbl, l.user, l.id) = ('launches', s.user, s.row ->> 'state_launch_id')
    WHERE s.tbl = 'sessions';
"""
GONE = "EXISTS (SELECT 1 FROM notice WHERE {0} <= newest AND {0} NOT IN (SELECT value FROM json_each(kept)))"
SESSION = "generation = ? AND user = ? AND session = ?"
UPSERT = """INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET (session, revision, row) = (excluded.session, excluded.revision, excluded.row)
    WHERE excluded.revision > revision"""


def apply(db: sqlite3.Connection, message: dict[str, Any]) -> None:
    if message["version"] > 2:
        sys.exit("the topics have a later format: upgrade this consumer")
    if notice := message.get("generations"):
        query = "UPDATE notice SET (serial, live, kept, newest) = (:serial, :live, :kept, :newest)"
        if db.execute(f"{query} WHERE serial < :serial", notice | {"kept": str(notice["kept"])}).rowcount:
            for table in ("rows", "pieces", "stamps"):
                db.execute(f"DELETE FROM {table} WHERE {GONE.format('generation')}")
        return
    key, stamp = (message["generation"], message["user_id"], message["session_id"]), message["stamp"]
    [known] = db.execute(f"SELECT coalesce(max(stamp), 0) FROM stamps WHERE {SESSION}", key).fetchone()
    [gone] = db.execute(f"SELECT {GONE.format(':n')}", {"n": key[0]}).fetchone()
    if gone or stamp < known or message.get("cut"):
        return
    if stamp > known:  # the session was erased or folded anew
        db.execute("REPLACE INTO stamps VALUES (?, ?, ?, ?)", (*key, stamp))
        for table in ("rows", "pieces"):
            db.execute(f"DELETE FROM {table} WHERE {SESSION}", key)
    rows, revision = message["rows"], message["revision"]
    if piece := message.get("piece"):
        which, its = (
            (*key, piece["row"], revision),
            f"FROM pieces WHERE {SESSION} AND digest = ? AND revision = ?",
        )
        db.execute(
            "REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?)", (*which, piece["index"], piece["text"])
        )
        if db.execute(f"SELECT count(*) {its}", which).fetchone() == (piece["count"],):
            rows = [
                json.loads("".join(text for [text] in db.execute(f"SELECT text {its} ORDER BY n", which)))
            ]
            db.execute(f"DELETE {its}", which)
    for row in rows:
        table = row.pop("table")
        table, value = (row["of"], None) if table == "tombstones" else (table, json.dumps(row))
        sharer = key[2] if table == "preambles" else ""  # one lasts as long as any session that sent it
        db.execute(UPSERT, (*key, table, row["id"], sharer, revision, value))


def security(login_file: str) -> dict[str, Any]:
    with open(login_file, "rb") as file:
        login = json.load(file)
    return {
        "security_protocol": "SASL_SSL",
        "ssl_context": ssl.create_default_context(cadata=login.get("ca")),
        "sasl_mechanism": login["mechanism"],
        "sasl_plain_username": login["user"],
        "sasl_plain_password": login["password"],
    }


async def follow(servers: str, prefix: str, path: str, login_file: str = "") -> None:
    os.umask(0o077)  # the file holds conversations
    db = sqlite3.connect(path)
    db.executescript(TABLES)
    async with AIOKafkaConsumer(
        f"{prefix}.items",
        f"{prefix}.calls",
        bootstrap_servers=servers,
        group_id=db.execute("SELECT consumer_group FROM reader").fetchone()[0],
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        **(security(login_file) if login_file else {}),
    ) as consumer:
        while True:
            if batches := await consumer.getmany(timeout_ms=1000, max_records=500):
                with db:
                    for records in batches.values():
                        for record in records:
                            apply(db, json.loads(record.value or ""))
                with contextlib.suppress(CommitFailedError):
                    await consumer.commit()  # after the file, so that a crash only repeats messages


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit("usage: consumer.py SERVERS TOPIC_PREFIX FILE [LOGIN_FILE]")
    asyncio.run(follow(*sys.argv[1:]))
