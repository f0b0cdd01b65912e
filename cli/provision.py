"""Sets up the servers of deploy/compose.yaml.

`files` writes a folder for each service, with only the secrets that it needs. `kafka` then makes the
topics and the servers' logins. Both can be repeated, and keep every password. `reader` prints a login
for consumers, with a new password each time.
"""

import argparse
import asyncio
import base64
import codecs
import json
import re
import secrets
import sys
from pathlib import Path
from typing import Any

from ..topics import kafka
from ..topics.errors import UserError
from ..topics.files import save
from ..topics.logins import DESCRIBE, DESCRIBE_CONFIGS, GROUP, PREFIXED, READ, WRITE, Logins, Right
from ..topics.settings import Settings
from . import certificates

ADMIN, WORKER, DASHBOARD = SERVICES = "admin", "worker", "dashboard"
READER, READER_GROUPS = "reader", "mirror-"


def write_files(root: Path, args: argparse.Namespace) -> None:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?", args.host):
        raise UserError(f"the host must be a DNS name or an IPv4 address, with no port, not {args.host!r}")
    authority = _kept(root / "authority" / "ca.pem", certificates.new_authority())
    passwords = {
        name: _kept(root / "authority" / name, secrets.token_hex(24).encode()).decode()
        for name in (*SERVICES, "postgres")
    }
    cluster = _kept(
        root / "authority" / "cluster-id", base64.b64encode(secrets.token_bytes(16), b"xy")[:21] + b"A"
    )
    hosts = list(dict.fromkeys([args.host, args.inside.rpartition(":")[0]]))
    save(root / "kafka" / "broker.pem", certificates.issue(authority, hosts))
    save(root / "kafka" / "cluster-id", cluster)
    properties = "".join(f"{name}={value}\n" for name, value in _broker(root, args).items())
    save(root / "kafka" / "server.properties", properties.encode())
    save(root / "postgres" / "password", passwords["postgres"].encode())
    shared = {
        "database_url": f"postgresql://turnlog:{passwords['postgres']}@{args.postgres}/turnlog",
        "kafka": args.inside,
        "public_kafka": f"{args.host}:{args.port}",
        "kafka_ca": certificates.certificate_of(authority),
        "require_signatures": True,
    }
    chosen = args.settings.read_bytes().removeprefix(codecs.BOM_UTF8) if args.settings else b""
    for name in SERVICES:
        values = shared | {"user": name, "kafka_username": name, "kafka_password": passwords[name]}
        lines = (f"{setting} = {json.dumps(value)}\n" for setting, value in values.items())
        save(root / name / "config.toml", "".join(lines).encode() + chosen)
        Settings({"TURNLOG_HOME": str(root / name)})  # a bad setting stops everything here


def _kept(path: Path, new: bytes) -> bytes:
    if not path.exists():
        save(path, new)
    return path.read_bytes()


def _broker(root: Path, args: argparse.Namespace) -> dict[str, Any]:
    inside_port = args.inside.rpartition(":")[2]
    return {
        "node.id": 1,
        "process.roles": "broker,controller",
        "log.dirs": args.data,
        "listeners": f"LAPTOPS://{args.bind}:{args.port},SERVERS://{args.bind}:{inside_port},"
        f"LOCAL://{args.local},CONTROLLER://{args.controller}",
        "advertised.listeners": f"LAPTOPS://{args.host}:{args.port},SERVERS://{args.inside},"
        f"LOCAL://{args.local}",
        "listener.security.protocol.map": "LAPTOPS:SASL_SSL,SERVERS:SASL_SSL,"
        "LOCAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "LOCAL",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": f"1@{args.controller}",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": (root / "kafka" / "broker.pem").as_posix(),
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        **{
            f"listener.name.{name}.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            )
            for name in ("laptops", "servers")
        },
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        # Only the two listeners on the container's own loopback are anonymous.
        "super.users": f"User:ANONYMOUS;User:{ADMIN}",
        "auto.create.topics.enable": "false",
        "group.initial.rebalance.delay.ms": 0,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.replication.factor": 1,
        # A laptop deletes what the broker has taken, and there is no second broker.
        "log.flush.interval.messages": 1,
    }


def worker_rights(settings: Settings) -> list[Right]:
    topics: dict[kafka.AnyTopic, tuple[int, ...]] = {
        "raw": (READ,),
        "keys": (READ, DESCRIBE_CONFIGS),
        "items": (READ, WRITE),
        "usage": (READ, WRITE),
        "calls": (READ, WRITE),
        "dead": (WRITE,),
    }
    rights = [Right(each, kafka.topic_name(settings, topic)) for topic in topics for each in topics[topic]]
    return [*rights, Right(READ, f"{settings.topic_prefix}-", GROUP, PREFIXED)]


def _dashboard_rights(settings: Settings) -> list[Right]:
    """To see the workers' lag."""
    topics = Right(DESCRIBE, f"{settings.topic_prefix}.", pattern=PREFIXED)
    return [topics, Right(DESCRIBE, kafka.consumer_group(settings), GROUP)]


def _anonymous(root: Path, local: str) -> Settings:
    settings = Settings({"TURNLOG_HOME": str(root / ADMIN), "TURNLOG_KAFKA": local})
    settings.kafka_username = settings.kafka_ca = ""
    return settings


async def prepare_kafka(root: Path, local: str) -> None:
    admin, worker, dashboard = (Settings({"TURNLOG_HOME": str(root / name)}) for name in SERVICES)
    async with kafka.inspecting(anonymous := _anonymous(root, local)) as broker:
        logins = Logins(broker.admin, admin.kafka_mechanism)
        await logins.create(ADMIN, admin.kafka_password, [])
        await logins.create(WORKER, worker.kafka_password, worker_rights(worker))
        await logins.create(DASHBOARD, dashboard.kafka_password, _dashboard_rights(dashboard))
        await kafka.create_missing_topics(anonymous)


async def make_reader(root: Path, local: str) -> dict[str, str]:
    """As deploy/example/consumer.py takes it."""
    admin, password = Settings({"TURNLOG_HOME": str(root / ADMIN)}), secrets.token_hex(24)
    rights = [Right(READ, kafka.topic_name(admin, topic)) for topic in ("items", "calls")]
    rights.append(Right(READ, READER_GROUPS, GROUP, PREFIXED))
    async with kafka.inspecting(_anonymous(root, local)) as broker:
        await Logins(broker.admin, admin.kafka_mechanism).create(READER, password, rights)
    return {"mechanism": admin.kafka_mechanism, "user": READER, "password": password, "ca": admin.kafka_ca}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["files", "kafka", "reader"])
    parser.add_argument("root", type=Path, help="the folder that holds the services' folders")
    parser.add_argument("--host", default="", help="the broker's name, as laptops reach it")
    parser.add_argument("--port", type=int, default=9093, help="the broker's port for laptops")
    parser.add_argument("--settings", type=Path, help="a config.toml to add to each service's")
    parser.add_argument("--bind", default="0.0.0.0")
    parser.add_argument("--inside", default="kafka:29093", help="the broker, as the workers reach it")
    parser.add_argument("--local", default="127.0.0.1:29092")
    parser.add_argument("--controller", default="127.0.0.1:29091")
    parser.add_argument("--data", default="/var/lib/kafka/data")
    parser.add_argument("--postgres", default="postgres:5432")
    args = parser.parse_args()
    try:
        if args.step == "files":
            write_files(args.root.absolute(), args)
        elif args.step == "kafka":
            asyncio.run(prepare_kafka(args.root.absolute(), args.local))
        else:
            print(json.dumps(asyncio.run(make_reader(args.root.absolute(), args.local))))
    except (UserError, OSError) as error:
        sys.exit(f"turnlog: {error}")


if __name__ == "__main__":
    main()
