"""Ships generated sessions through real servers while killing things, and compares the rows.

    PYTHONPATH=deploy .venv/bin/python tests/chaos.py [--exchanges N] [--edges N] [--faults N] [--seed N]

Each edge is a home with its own user, filled by the real capture and emptied by real shippers.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from crowd import busy_tape, differences, read, rows_of, settle, spool, stored
from local_cluster import LocalCluster
from tape import fold
from team import Team

FAULTS = ("kill a worker", "kill a shipper", "add a worker", "restart the broker", "restart the database")
WEIGHTS = (8, 6, 4, 1, 2)
MOST_WORKERS = 3


class Chaos:
    def __init__(self, team, kafka, postgres, exchanges, edges, seed):
        self.team, self.servers = team, {"restart the broker": kafka, "restart the database": postgres}
        self.rng = random.Random(seed)
        self.edges = [
            (team.laptop(), busy_tape(f"dev{n}@example.com", exchanges / edges, seed)) for n in range(edges)
        ]
        self.shippers = {}
        self.happened = Counter()

    def run(self, faults):
        """Returns how the rows differ from those of an undisturbed run."""
        self.team.start_worker()
        plan = [*FAULTS, *self.rng.choices(FAULTS, WEIGHTS, k=faults - len(FAULTS))]
        self.rng.shuffle(plan)
        for number, fault in enumerate(plan):
            for laptop, tape in self.edges:
                share = slice(*(len(tape.messages) * each // faults for each in (number, number + 1)))
                spool(laptop, tape.user, tape.messages[share])
            for laptop, _ in self.rng.sample(self.edges, min(3, len(self.edges))):
                self.ship(laptop)
            self.wait_for_traffic()
            self.strike(fault)
            self.happened[fault] += 1
            if not self.workers():
                self.team.start_worker(wait=False)
        for laptop, _ in self.edges:
            if laptop in self.shippers:
                self.shippers[laptop].wait(120)
            laptop.run("flush")
        if not self.workers():
            self.team.start_worker()
        settle(laptop, seconds=600)
        crashed = [worker.log for worker in self.team.workers if worker.process.poll() not in (None, -9)]
        assert not crashed, crashed[0]
        return differences(read(laptop), rows_of(fold([tape.messages for _, tape in self.edges])))

    def workers(self):
        return [worker for worker in self.team.workers if worker.process.poll() is None]

    def ship(self, laptop):
        if laptop not in self.shippers or self.shippers[laptop].poll() is not None:
            self.shippers[laptop] = laptop.start("flush", "--timeout", 600, stderr=subprocess.DEVNULL)

    def wait_for_traffic(self):
        """Faults must hit work in progress: one shipper is done, and the rest and the workers are not."""
        running = [shipper for shipper in self.shippers.values() if shipper.poll() is None]
        deadline = time.monotonic() + 10
        while all(shipper.poll() is None for shipper in running) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(self.rng.uniform(0, 0.2))

    def strike(self, fault):
        if server := self.servers.get(fault):
            server.kill()
            server.start()
        elif fault == "kill a shipper":
            laptop = self.rng.choice(self.edges)[0]
            self.ship(laptop)
            time.sleep(self.rng.uniform(0.2, 0.9))
            for shipper in self.shippers.values():
                shipper.kill()
        else:
            if fault == "kill a worker" or len(self.workers()) == MOST_WORKERS:
                self.rng.choice(self.workers()).kill()
            self.team.start_worker()
            self.wait_for_workers()

    def wait_for_workers(self):
        """The partitions of a killed worker stand still until the broker gives it up."""
        filed, deadline = self.filed(), time.monotonic() + 15
        while self.filed() == filed and time.monotonic() < deadline:
            self.ship(self.rng.choice(self.edges)[0])
            time.sleep(0.5)

    def filed(self):
        with stored(self.edges[0][0]) as tables:
            return tables.db.rows("SELECT sum(last_position) AS n FROM archive_users")[0]["n"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("exchanges", 20_000), ("edges", 20), ("faults", 50), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, LocalCluster(Path(folder, "cluster")) as cluster:
        with Team(Path(folder, "team"), *cluster.environment.values()) as team:
            chaos = Chaos(team, cluster.kafka, cluster.postgres, args.exchanges, args.edges, args.seed)
            odd = chaos.run(args.faults)
        exchanges = sum(len(tape.messages) for _, tape in chaos.edges)
    print(f"{exchanges} exchanges, {dict(chaos.happened)}, {time.monotonic() - started:.0f} s")
    print(odd or "The rows are identical to those of an undisturbed run.")
    return bool(odd)


if __name__ == "__main__":
    sys.exit(main())
