"""The topic `keys`: whose signing keys count. Administrators write it, and workers read it.

It is in Kafka, so that a database that is rebuilt from the raw topic gets the same verdicts.
"""

from aiokafka import TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import UnknownTopicOrPartitionError

from . import codec, signing
from .errors import BadRecord, UserError
from .kafka import Inspector, Outgoing, Publisher, topic_name
from .settings import Settings
from .signing import Grant


class Keyring:
    def __init__(self, settings: Settings, broker: Inspector) -> None:
        self._name, self._broker = topic_name(settings, "keys"), broker
        self._partitions: list[TopicPartition] = []
        self._grants: dict[str, Grant] = {}

    async def current(self) -> dict[str, Grant]:
        """By public key, with every change that the broker took before this call."""
        reader = self._broker.reader
        if not self._partitions:
            await self._require_lasting()
            self._partitions = list(await self._broker.spans("keys"))
            if not self._partitions:
                raise UnknownTopicOrPartitionError(self._name)
            reader.assign(self._partitions)
        for partition, end in (await reader.end_offsets(self._partitions)).items():
            while await reader.position(partition) < end:
                reader.resume(partition)
                for message in (await reader.getmany(partition, timeout_ms=500)).get(partition, ()):
                    self._learn(message.value or b"", message.offset)
            reader.pause(partition)  # a waiting fetch would delay the next question
        return self._grants

    def _learn(self, value: bytes, offset: int) -> None:
        try:
            grant = codec.read(Grant, value, signing.VERSION)
        except BadRecord as error:  # to pass over it could lose a laptop's records, or undo a revocation
            raise UserError(f"cannot read offset {offset} of {self._name}: {error}") from error
        known = self._grants.get(grant.public_key)
        if not known or known.ends is None:
            self._grants[grant.public_key] = grant

    async def _require_lasting(self) -> None:
        """A topic that was made by hand may expire its keys. A login that may not ask gets no entries."""
        [reply] = await self._broker.admin.describe_configs(
            [ConfigResource(ConfigResourceType.TOPIC, self._name)]
        )
        config = {entry[0]: entry[1] for resource in reply.resources for entry in resource[4]}  # pyright: ignore[reportAttributeAccessIssue]
        if "delete" in config.get("cleanup.policy", "") and config["retention.ms"] != "-1":
            raise UserError(f"the topic {self._name} would drop its keys: set cleanup.policy=compact on it")


async def announce(publisher: Publisher, grant: Grant) -> None:
    """A revocation has its grant's key, and replaces it."""
    await publisher.require("keys")
    await publisher.publish([Outgoing("keys", grant.public_key, grant.model_dump_json().encode())])
