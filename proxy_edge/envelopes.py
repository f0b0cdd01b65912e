"""Addresses and signs spooled messages as they ship. The spool and the archive hold them bare.

A user's records must stay in one partition: a request is stored against an earlier one, and an order
covers what came before it. Kafka's hash would move them when partitions are added, so it is used once.
"""

import contextlib
import json
import secrets

from ..topics import codec, files, kafka
from ..topics.admission import pinned
from ..topics.errors import BadRecord, TooNew
from ..topics.kafka import Outgoing, Publisher
from ..topics.keys import Keyring, announce
from ..topics.records import ORDERS
from ..topics.settings import Settings
from ..topics.signing import Grant, Signer
from .spool import Spooled

PINS = "partitions.json"


class Envelopes:
    """For one connection. It has a signer on an invited laptop, and on an administrator's machine."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._topic = settings, kafka.topic_name(settings, "raw")
        self._signer = Signer(settings.invitation.signing_key) if settings.invitation else None
        self._grants: list[Grant] = []
        self._partitions = 0
        self._pins: dict[str, int] = {}

    async def open(self, publisher: Publisher) -> None:
        settings = self._settings
        self._partitions = await publisher.require("raw")
        if self._signer:
            return
        if settings.require_signatures or (settings.database_url and await publisher.sees("keys")):
            # Whoever may write the keys speaks for anyone. This key never leaves the process.
            signer = Signer()
            async with kafka.inspecting(settings) as broker:
                self._grants = list((await Keyring(settings, broker).current()).values())
            name, note = secrets.token_hex(6), settings.kafka_username
            await announce(publisher, Grant(public_key=signer.public_key, id=name, user=None, note=note))
            self._signer = signer

    def around(self, spooled: Spooled) -> Outgoing:
        _, user, message = spooled
        if (invitation := self._settings.invitation) and user != invitation.user:
            user, message = _adopted(user, message, invitation.user)
        headers = self._signer.headers(self._topic, user, message) if self._signer else ()
        if user not in self._pins:
            self._pins[user] = self._partition(user)
        return Outgoing("raw", user, message, headers, self._pins[user])

    def _partition(self, user: str) -> int:
        if (invitation := self._settings.invitation) and invitation.partition < self._partitions:
            return invitation.partition
        if any(grant.user == user for grant in self._grants):
            return pinned(self._grants, user, self._partitions)
        path, name, pins = self._settings.home / PINS, f"{self._topic} {user}", {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            pins = dict(json.loads(path.read_bytes()))
        if pins.get(name) not in range(self._partitions):
            pins[name] = kafka.partition_of(user, self._partitions)
            if self._settings.home.exists():  # a deleted home must not come back
                with contextlib.suppress(OSError):  # shipping is what empties a full disk
                    files.save(path, json.dumps(pins).encode())
        return pins[name]


def _adopted(former: str, message: bytes, user: str) -> tuple[str, bytes]:
    """What the laptop captured under a guessed name, before it was invited, is its user's."""
    with contextlib.suppress(BadRecord, TooNew):
        head, piece = codec.split(message)
        if head.kind not in ORDERS:  # an order would turn on the wrong person
            return user, head.model_copy(update={"user": user}).model_dump_json().encode() + b"\n" + piece
    return former, message
