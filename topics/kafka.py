"""The topics, and the connection to Kafka. Every message is keyed by its user."""

import asyncio
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import TopicAlreadyExistsError, for_code

from .errors import UserError
from .settings import Settings

Topic = Literal["raw", "items", "usage", "calls", "dead"]


class Outgoing(NamedTuple):
    topic: Topic
    user: str
    value: bytes
    headers: tuple[tuple[str, bytes], ...] = ()


def topic_name(settings: Settings, topic: Topic) -> str:
    return f"{settings.topic_prefix}.{topic}"


def servers(settings: Settings) -> list[str]:
    return [server.removeprefix("kafka://") for server in settings.kafka.replace(",", " ").split()]


class Publisher:
    """An idempotent producer: its retries neither reorder nor repeat messages."""

    def __init__(self, settings: Settings, compress: bool = False) -> None:
        self._settings = settings
        self._producer = AIOKafkaProducer(
            bootstrap_servers=servers(settings),  # pyright: ignore[reportArgumentType]
            client_id="turnlog",
            enable_idempotence=True,
            compression_type="zstd" if compress else None,
            max_batch_size=256 * 1024,
        )

    async def start(self) -> None:
        await self._producer.start()

    async def stop(self) -> None:
        await self._producer.stop()

    async def publish(self, messages: Iterable[Outgoing]) -> None:
        """Returns once the broker holds every message."""
        deliveries = [
            await self._producer.send(
                topic_name(self._settings, topic), value, user.encode(), headers=list(headers)
            )
            for topic, user, value, headers in messages
        ]
        await asyncio.gather(*deliveries)


async def create_missing_topics(settings: Settings) -> None:
    admin = AIOKafkaAdminClient(bootstrap_servers=servers(settings), client_id="turnlog")
    try:
        await admin.start()
        wanted = {topic_name(settings, topic) for topic in get_args(Topic)}
        if missing := wanted - set(await admin.list_topics()):
            reply = await admin.create_topics([_declare(settings, name) for name in sorted(missing)])
            for name, code, *detail in reply.topic_errors:  # pyright: ignore[reportAttributeAccessIssue]
                if code not in (0, TopicAlreadyExistsError.errno):
                    raise UserError(f"cannot create the topic {name}: {for_code(code).__name__} {detail}")
    finally:
        await admin.close()


def _declare(settings: Settings, name: str) -> NewTopic:
    days = settings.topic_retention_days
    retention = {"retention.ms": str(days * 86_400_000 if days > 0 else -1)}
    topic = NewTopic(name, settings.partitions, 1, topic_configs=retention)
    topic.replication_factor = settings.replication  # the constructor refuses -1, the broker's default
    return topic
