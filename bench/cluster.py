"""Team mode on one machine: Kafka, one worker and PostgreSQL."""

import asyncio
import contextlib
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import psutil
from capture import laptop_for
from local_cluster import LocalCluster
from machine import Figure, peak_mb, percentile, serving
from player import Player
from replay import parsing_ms, raw
from tape import fold
from team import Team
from traffic import generated

from turnlog.sinks.postgres import Postgres
from turnlog.topics import codec, kafka
from turnlog.topics.settings import Settings

USERS = 20
SESSIONS = AT_ONCE = 100


class Bench:
    def __init__(self, team: Team, db: Postgres) -> None:
        self.team, self.db, self.users = team, db, 0
        self.worker = psutil.Process(team.start_worker().process.pid)

    def count(self) -> int:
        return sum(self.db.rows(f"SELECT count(*) AS n FROM {table}")[0]["n"] for table in ("calls", "items"))

    def through(self, messages: list[bytes], users: int) -> float:
        """The seconds until that many new users' copies of a session are rows."""
        names = [f"user-{self.users + number}" for number in range(users)]
        self.users += users
        copies = [
            kafka.Outgoing(
                "raw", user, head.model_copy(update={"user": user}).model_dump_json().encode() + b"\n" + rest
            )
            for first in range(0, users, AT_ONCE)
            for head, rest in map(codec.split, messages)
            for user in names[first : first + AT_ONCE]
        ]
        alone = fold([messages])
        wanted, began = self.count() + users * len(alone.calls + alone.items), time.perf_counter()

        async def publish() -> None:
            async with kafka.publishing(Settings(self.team.laptop().env)) as publisher:
                await publisher.publish(copies)

        asyncio.run(publish())
        while self.count() < wanted:
            time.sleep(0.1)
        return time.perf_counter() - began


def team(args: Namespace, folder: Path) -> Iterator[Figure]:
    with LocalCluster(folder / "cluster") as cluster, contextlib.ExitStack() as stack:
        address, url = cluster.environment.values()
        members = Team(folder / "team", address, url)
        stack.callback(members.stop)  # without printing its log
        members.env["TURNLOG_PARTITIONS"] = "12"
        bench = Bench(members, stack.enter_context(contextlib.closing(Postgres(url))))
        messages = raw(trips := args.trips())
        bench.through(messages, USERS // 4)  # warms up the broker's JVM
        calls = USERS * len(trips)
        size = "SELECT pg_database_size(current_database()) AS n"
        cpu, before = sum(bench.worker.cpu_times()[:2]), bench.db.rows(size)[0]["n"]
        mine = 1000 * bench.through(messages, USERS) / calls
        yield Figure(
            "Replay through Kafka, Faust and PostgreSQL", mine, "ms", parsing_ms(trips), "json.loads", 3 / 2
        )
        yield Figure(
            "The worker's CPU per call", 1000 * (sum(bench.worker.cpu_times()[:2]) - cpu) / calls, "ms"
        )
        yield Figure("PostgreSQL per call", (bench.db.rows(size)[0]["n"] - before) / calls / 1000, "KB")
        for length, sessions in ((10, SESSIONS), (10, 9 * SESSIONS), (args.requests, SESSIONS // 2)):
            seconds = bench.through(raw(generated("claude", length, args.seed)), sessions)
            name = f"{sessions} more sessions of {length} calls"
            yield Figure(f"{name}: per call", 1000 * seconds / length / sessions, "ms")
            yield Figure(f"{name}: the worker's peak memory", peak_mb(bench.worker), "MB", target=300)
        player = Player()
        laptop = laptop_for(folder / "laptop", player, **members.env)
        with serving(laptop, laptop.program, "edge", "--port") as edge:
            waits = asyncio.run(_until_row(bench, player, edge.url, laptop.user, args.seed))
        for share in (50, 95):
            yield Figure(f"From a response to its row, p{share}", percentile(waits, share), "ms", target=1000)


async def _until_row(bench: Bench, player: Player, edge: str, user: str, seed: int) -> list[float]:
    waits, query = [], "SELECT count(*) AS n FROM calls WHERE user_id = ?"
    async with player.playing():
        for number, trip in enumerate(generated("claude", 40, seed)):
            await player.call(trip, edge)
            began = time.perf_counter()
            while bench.db.rows(query, [user])[0]["n"] <= number:
                await asyncio.sleep(0.01)
            waits.append(1000 * (time.perf_counter() - began))
    return waits
