"""The topics, and the connection to Kafka. Every message is keyed by its user."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal, NamedTuple, get_args

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)
from aiokafka.partitioner import murmur2

from . import security
from .errors import UserError
from .settings import Settings

Topic = Literal["raw", "items", "usage", "calls", "dead"]
AnyTopic = Topic | Literal["keys"]  # that one exists only where records are signed


class Outgoing(NamedTuple):
    topic: AnyTopic
    user: str
    value: bytes
    headers: tuple[tuple[str, bytes], ...] = ()
    partition: int | None = None  # by default, `partition_of` its user


def topic_name(settings: Settings, topic: AnyTopic) -> str:
    return f"{settings.topic_prefix}.{topic}"


def consumer_group(settings: Settings) -> str:
    return f"{settings.topic_prefix}-worker"


def partition_of(user: str, partitions: int) -> int:
    """As Kafka's own producers choose it."""
    return (murmur2(user.encode()) & 0x7FFFFFFF) % partitions


def connection(settings: Settings) -> dict[str, Any]:
    """What each of aiokafka's clients needs to reach the broker."""
    place = {"bootstrap_servers": security.servers(settings), "client_id": "turnlog"}
    return place | security.options(settings)


class Publisher:
    """An idempotent producer: its retries neither reorder nor repeat messages."""

    def __init__(self, settings: Settings, compress: bool = False) -> None:
        self._settings = settings
        self._producer = AIOKafkaProducer(
            **connection(settings),
            enable_idempotence=True,
            compression_type="zstd" if compress else None,
            max_batch_size=256 * 1024,
        )

    async def start(self) -> None:
        await self._producer.start()

    async def stop(self) -> None:
        await self._producer.stop()

    async def abandon(self) -> None:
        """Hangs up. `stop` would wait for a lost broker to take what was sent."""
        await asyncio.wait_for(self._producer.client.close(), 1)

    async def require(self, topic: AnyTopic) -> int:
        """How many partitions it has. Fails at once if it is missing, where `publish` would wait 40 s."""
        name, client = topic_name(self._settings, topic), self._producer.client
        if not await client.add_topic(name):
            raise KafkaConnectionError("no metadata")
        if not (partitions := client.cluster.partitions_for_topic(name)):
            refused = name in client.cluster.unauthorized_topics
            raise TopicAuthorizationFailedError(name) if refused else UnknownTopicOrPartitionError(name)
        return len(partitions)

    async def sees(self, topic: AnyTopic) -> bool:
        """Asks for all topics: some brokers create one that is asked for by name."""
        return (
            topic_name(self._settings, topic) in (await self._producer.client.fetch_all_metadata()).topics()
        )

    async def publish(self, messages: Iterable[Outgoing]) -> None:
        """Returns once the broker holds every message."""
        deliveries = [
            await self._producer.send(
                topic_name(self._settings, topic), value, user.encode(), partition, headers=list(headers)
            )
            for topic, user, value, headers, partition in messages
        ]
        await asyncio.gather(*deliveries)


class Inspector:
    """Reads offsets, and changes nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.admin = AIOKafkaAdminClient(**connection(settings))
        self.reader = AIOKafkaConsumer(
            **connection(settings), auto_offset_reset="earliest", fetch_max_wait_ms=50
        )

    async def start(self) -> None:
        await self.admin.start()
        await self.reader.start()

    async def stop(self) -> None:
        await self.admin.close()
        await self.reader.stop()

    async def spans(self, topic: AnyTopic) -> dict[TopicPartition, range]:
        """The offsets that each partition holds."""
        name = topic_name(self._settings, topic)
        [described] = await self.admin.describe_topics([name])
        if described["error_code"] == TopicAuthorizationFailedError.errno:
            raise TopicAuthorizationFailedError(name)
        if not (partitions := [TopicPartition(name, each["partition"]) for each in described["partitions"]]):
            return {}
        starts, ends = (
            await self.reader.beginning_offsets(partitions),
            await self.reader.end_offsets(partitions),
        )
        return {each: range(starts[each], ends[each]) for each in partitions}

    async def lag(self) -> dict[str, int]:
        """For each topic that workers read, the messages that they have not committed."""
        commits = await self.admin.list_consumer_group_offsets(consumer_group(self._settings))
        done = {partition: commit.offset for partition, commit in commits.items()}
        lags = {}
        for topic in ("raw", "items", "usage", "calls"):
            lags[topic] = remaining(await self.spans(topic), done)
        return lags


def remaining(spans: dict[TopicPartition, range], done: dict[Any, int]) -> int:
    """How many of these offsets are at or after their partition's in `done`."""
    return sum(len(range(max(span.start, done.get(tp, 0)), span.stop)) for tp, span in spans.items())


@contextlib.asynccontextmanager
async def inspecting(settings: Settings) -> AsyncIterator[Inspector]:
    inspector = Inspector(settings)
    try:
        await inspector.start()
        yield inspector
    except KafkaError as error:
        raise await security.explained(settings, error) from error
    finally:
        await inspector.stop()


@contextlib.asynccontextmanager
async def publishing(settings: Settings) -> AsyncIterator[Publisher]:
    publisher = Publisher(settings)
    try:
        await publisher.start()
        yield publisher
    except KafkaError as error:
        raise await security.explained(settings, error) from error
    else:
        await publisher.stop()
    finally:
        await publisher.abandon()


def listening(settings: Settings, group: str, *topics: Topic) -> AIOKafkaConsumer:
    """New messages, for a reader that can afford to miss some. It has a consumer group of its own."""
    return AIOKafkaConsumer(
        *(topic_name(settings, topic) for topic in topics),
        **connection(settings),
        group_id=f"{settings.topic_prefix}-{group}",
    )


async def create_missing_topics(settings: Settings, *topics: AnyTopic) -> None:
    """By default, all that a worker uses. Those that exist need no right but to see them."""
    topics = topics or get_args(Topic) + ("keys",) * settings.require_signatures
    admin = AIOKafkaAdminClient(**connection(settings))
    try:
        await admin.start()
        wanted = {topic_name(settings, topic) for topic in topics}
        if missing := wanted - set(await admin.list_topics()):
            reply = await admin.create_topics([_declare(settings, name) for name in sorted(missing)])
            for name, code, *detail in reply.topic_errors:  # pyright: ignore[reportAttributeAccessIssue]
                if code == TopicAuthorizationFailedError.errno:
                    raise security.Refused(
                        f"the topic {name} is missing or hidden, and this login lacks the right to create it"
                    )
                if code not in (0, TopicAlreadyExistsError.errno):
                    raise UserError(f"cannot create the topic {name}: {for_code(code).__name__} {detail}")
    finally:
        await admin.close()


def _declare(settings: Settings, name: str) -> NewTopic:
    days = settings.topic_retention_days
    retention = {"retention.ms": str(days * 86_400_000 if days > 0 else -1)}
    topic = NewTopic(name, settings.partitions, 1, topic_configs=retention)
    if name == topic_name(settings, "keys"):
        topic = NewTopic(name, 1, 1, topic_configs={"cleanup.policy": "compact"})
    topic.replication_factor = settings.replication  # the constructor refuses -1, the broker's default
    return topic
