"""Runs Apache Kafka and PostgreSQL on loopback, to try turnlog's team mode.

It uses containers where a Docker engine answers, and local processes otherwise. To choose, set
LOCAL_CLUSTER_RUNTIME to docker or processes. FOLDER keeps the data, the ports, the password and
that choice for the next run.
"""

import argparse
import contextlib
import json
import os
import secrets
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from local_container import docker_answers
from local_kafka import Kafka
from local_postgres import Postgres
from local_process import ClusterError, free_ports, last_lines

DATABASE = "turnlog"


class LocalCluster:
    """A context manager. `kafka` and `postgres` can each be stopped, killed and started again."""

    def __init__(
        self, folder: Path, broker_settings: Mapping[str, object] | None = None, docker: bool | None = None
    ) -> None:
        plan = _plan(folder, docker)
        self.kafka = Kafka(folder / "kafka", plan["kafka_port"], plan["docker"], broker_settings)
        self.postgres = Postgres(folder / "postgres", plan["postgres_port"], plan["password"], plan["docker"])
        self._started = contextlib.ExitStack()

    @property
    def environment(self) -> dict[str, str]:
        return {"TURNLOG_KAFKA": self.kafka.address, "TURNLOG_DATABASE_URL": self.postgres.url(DATABASE)}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as started:
            started.enter_context(self.postgres).create_database(DATABASE)
            started.enter_context(self.kafka)
            self._started = started.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._started.close()


def use_docker() -> bool:
    runtime = os.environ.get("LOCAL_CLUSTER_RUNTIME", "")
    if runtime not in ("", "docker", "processes"):
        raise ClusterError(f"LOCAL_CLUSTER_RUNTIME must be docker or processes, not {runtime!r}")
    return runtime == "docker" if runtime else docker_answers()


def _plan(folder: Path, docker: bool | None) -> dict[str, Any]:
    """What must stay the same for as long as the folder's data lives."""
    saved = folder / "cluster.json"
    if saved.exists():
        try:
            plan = json.loads(saved.read_text("utf-8"))
        except ValueError as error:
            raise ClusterError(f"{saved} is damaged: {error}") from error
    else:
        kafka_port, postgres_port = free_ports(2)
        plan = {
            "docker": use_docker() if docker is None else docker,
            "kafka_port": kafka_port,
            "postgres_port": postgres_port,
            "password": secrets.token_hex(16),
        }
    if plan["docker"] and not docker_answers():
        raise ClusterError(f"the cluster in {folder} needs testcontainers and a local Docker engine")
    if not saved.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        saved.touch(mode=0o600)
        saved.write_text(json.dumps(plan, indent=2), "utf-8")
    return plan


def _watch(cluster: LocalCluster) -> NoReturn:
    while True:
        for service in (cluster.kafka, cluster.postgres):
            if service.server and not service.server.running():
                raise ClusterError(f"{service.name} exited:\n{last_lines(service.server.output())}")
        time.sleep(1)


def _interrupt_once(*_: object) -> NoReturn:
    # A second Ctrl-C must not cut the stopping short and leave a server behind.
    _on_stop_signals(signal.SIG_IGN)
    raise KeyboardInterrupt


def _on_stop_signals(handler: Any) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), handler)


def _setting(pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{pair!r} is not NAME=VALUE")
    return name, value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="created if it is missing")
    parser.add_argument(
        "--broker", metavar="NAME=VALUE", type=_setting, action="append", default=[], help="a Kafka setting"
    )
    arguments = parser.parse_args()
    _on_stop_signals(_interrupt_once)
    try:
        print("Starting PostgreSQL and Kafka...", file=sys.stderr)
        with LocalCluster(arguments.folder, dict(arguments.broker)) as cluster:
            exports = (f"export {name}={value}" for name, value in cluster.environment.items())
            print("\n".join(exports), flush=True)
            print("Ready. Export those in other terminals and run `turnlog worker` in one.", file=sys.stderr)
            print("Ctrl-C stops the cluster and keeps its data.", file=sys.stderr)
            _watch(cluster)
    except KeyboardInterrupt:
        return 0
    except (ClusterError, OSError) as error:
        print(f"local_cluster: {error}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
