"""One Apache Kafka node, broker and controller in one, on loopback."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from kafka_jars import KAFKA_VERSION, fetch_jars, find_java
from local_container import MOUNT, Container
from local_process import LOOPBACK, Process, Server, free_ports, run
from local_service import Service

IMAGE = f"apache/kafka:{KAFKA_VERSION}"
PROPERTIES = "server.properties"
FORMAT = ["format", "--ignore-formatted", "--cluster-id", "dHVybmxvZy1sb2NhbC0wMQ", "--config"]
JAVA_OPTIONS = [
    "-Xmx1g",
    "-XX:+UseSerialGC",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",  # says when it has started
]
QUICK_START = "-XX:TieredStopAtLevel=1"  # for a short life: Java compiles less


class Kafka(Service):
    """`settings` override the broker's. Further listeners or key files among them need `docker=False`."""

    name = "Kafka"
    java_options: Sequence[str] = ()

    def __init__(
        self, folder: Path, port: int, docker: bool = False, settings: Mapping[str, object] | None = None
    ) -> None:
        super().__init__(folder, port, docker)
        self.address = f"{LOOPBACK}:{port}"
        self.controller = f"{LOOPBACK}:{free_ports(1)[0]}"
        self.settings = dict(settings or {})

    def _launch(self) -> Server:
        return self._in_container() if self.docker else self._as_process()

    def _ready(self, server: Server) -> bool:
        return "Kafka Server started" in server.output()

    def _as_process(self) -> Server:
        java = [find_java(), *JAVA_OPTIONS, *self.java_options, "-cp", str(fetch_jars() / "*")]
        self._write_properties(bind=LOOPBACK, data="data")
        if not (self.folder / "data" / "meta.properties").exists():
            formatter = [*java, QUICK_START, "kafka.tools.StorageTool", *FORMAT, PROPERTIES]
            run("prepare Kafka's folder", formatter, cwd=self.folder)
        return Process([*java, "kafka.Kafka", PROPERTIES], self.folder / "server.log", cwd=self.folder)

    def _in_container(self) -> Server:
        # Docker forwards the host's loopback port to the container's own address, not to its loopback.
        self._write_properties(bind="0.0.0.0", data=f"{MOUNT}/data")
        properties = f"{MOUNT}/{PROPERTIES}"
        script = (
            f"/opt/kafka/bin/kafka-storage.sh {shlex.join(FORMAT)} {properties}"
            f" && exec /opt/kafka/bin/kafka-server-start.sh {properties}"
        )
        return Container(IMAGE, ["sh", "-c", script], self.folder, self.port, {"LOG_DIR": "/tmp/kafka-logs"})

    def _write_properties(self, bind: str, data: str) -> None:
        values = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "log.dirs": data,
            "listeners": f"PLAINTEXT://{bind}:{self.port},CONTROLLER://{self.controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{self.controller}",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.replication.factor": 1,
        } | self.settings
        lines = (f"{name}={value}\n" for name, value in values.items())
        (self.folder / PROPERTIES).write_text("".join(lines), "utf-8")
