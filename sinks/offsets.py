"""How far this database has taken in each partition, noted in the same transactions as the data.

Kafka's own commits can be ahead of it: the database may be new, restored, or a replica that lagged.
"""

from .database import Database

Offsets = dict[tuple[str, int], int]  # by topic and partition: the first one that is not in the database


def stored(db: Database) -> Offsets:
    return {(row["topic"], row["partition"]): row["next_offset"] for row in db.rows("SELECT * FROM offsets")}


def note(db: Database, offsets: Offsets) -> None:
    query = """INSERT INTO offsets VALUES (?, ?, ?) ON CONFLICT (topic, partition)
        DO UPDATE SET next_offset = excluded.next_offset WHERE excluded.next_offset > offsets.next_offset"""
    db.many(query, [(*place, offset) for place, offset in sorted(offsets.items())])
