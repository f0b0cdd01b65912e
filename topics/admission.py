"""Gives a laptop its credential, and takes it back."""

import asyncio
import contextlib
import copy
import secrets
from collections.abc import AsyncIterator

from aiokafka.errors import KafkaError

from . import kafka, security
from .errors import UserError
from .invitation import Invitation
from .keys import Keyring, announce
from .logins import WRITE, Logins, Right
from .settings import Settings
from .signing import Grant, Signer

SPREAD_S = 30  # for a login, or its end, to reach the brokers


class Admission:
    def __init__(self, settings: Settings, broker: kafka.Inspector, publisher: kafka.Publisher) -> None:
        self._settings, self._broker, self._publisher = settings, broker, publisher
        self._keyring = Keyring(settings, broker)

    async def grants(self) -> list[Grant]:
        """Those of laptops, oldest first."""
        grants = (await self._keyring.current()).values()
        return sorted((each for each in grants if each.user), key=lambda each: each.at)

    async def invite(self, user: str, note: str = "", existing: tuple[str, str] | None = None) -> Invitation:
        """`existing` is a login and its password. A broker that has no logins gets none."""
        settings, signer, name = self._settings, Signer(), secrets.token_hex(6)
        made = f"{settings.topic_prefix}-{name}" if settings.kafka_username and not existing else ""
        login, password = existing or (made, secrets.token_hex(24) if made else "")
        partitions = await self._publisher.require("raw")
        partition = pinned(await self.grants(), user, partitions)
        grant = Grant(
            public_key=signer.public_key, id=name, user=user, partition=partition, login=made, note=note
        )
        try:
            if made:
                right = Right(WRITE, kafka.topic_name(settings, "raw"))
                await Logins(self._broker.admin, settings.kafka_mechanism).create(login, password, [right])
            if login:
                await self._until_it_writes(login, password, SPREAD_S if made else 0)
            await announce(self._publisher, grant)
        except Exception:
            with contextlib.suppress(UserError, KafkaError):  # if it stays, nobody has its password
                await self._end_login(grant)
            raise
        return Invitation(
            id=name,
            user=user,
            signing_key=signer.secret(),
            partition=partition,
            kafka=settings.public_kafka or settings.kafka,
            topic_prefix=settings.topic_prefix,
            kafka_tls=security.uses_tls(settings),
            kafka_ca=security.authority(settings),
            kafka_mechanism=settings.kafka_mechanism,
            kafka_username=login,
            kafka_password=password,
        )

    async def revoke(self, grant: Grant) -> None:
        """The login ends first, so that what the laptop ships last is either kept or left in its spool."""
        try:
            await self._end_login(grant)
        finally:
            if grant.ends is None:
                ends = {tp.partition: span.stop for tp, span in (await self._broker.spans("raw")).items()}
                if not ends:  # that would void all of its records
                    raise UserError(f"cannot tell where {kafka.topic_name(self._settings, 'raw')} ends")
                await announce(self._publisher, grant.model_copy(update={"ends": ends}))

    async def _end_login(self, grant: Grant) -> None:
        if grant.login:
            await Logins(self._broker.admin, self._settings.kafka_mechanism).delete(grant.login)

    async def _until_it_writes(self, login: str, password: str, patience: float) -> None:
        laptop = copy.copy(self._settings)
        laptop.kafka_username, laptop.kafka_password = login, password
        deadline = asyncio.get_running_loop().time() + patience
        while True:
            try:
                async with kafka.publishing(laptop) as publisher:
                    await publisher.require("raw")
                return
            except UserError:
                if asyncio.get_running_loop().time() >= deadline:
                    raise
            await asyncio.sleep(0.1)


def pinned(grants: list[Grant], user: str, partitions: int) -> int:
    """A user keeps the partition of their first invitation, however many are added."""
    theirs = (each.partition for each in grants if each.user == user)
    kept = (each for each in theirs if each is not None and each < partitions)
    return next(kept, kafka.partition_of(user, partitions))


@contextlib.asynccontextmanager
async def admitting(settings: Settings) -> AsyncIterator[Admission]:
    if not settings.kafka:
        raise UserError("this command needs TURNLOG_KAFKA, and an administrator's login if Kafka has logins")
    async with kafka.inspecting(settings) as broker, kafka.publishing(settings) as publisher:
        await kafka.create_missing_topics(settings, "raw", "keys")
        yield Admission(settings, broker, publisher)
