"""Who sent a raw message. Kafka does not tell its consumers, so the shipper signs each one.

header `signature` = Ed25519 public key (32 bytes), signature of: topic, NUL, key's length, key, value
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, Field

from . import codec
from .errors import BadRecord, TooNew

HEADER = "signature"
VERSION = 1
Headers = Sequence[tuple[str, bytes]]


class Grant(BaseModel):
    """A message of the topic `keys`. It holds no secret."""

    version: int = VERSION
    public_key: str
    id: str
    user: str | None  # None for an administrator's command, which speaks for any user
    partition: int | None = None
    login: str = ""  # the Kafka login that was made for it, and ends with it
    note: str = ""
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    # Once it is revoked: where each raw partition ended. Unlike a time, an offset is the broker's word.
    ends: dict[int, int] | None = None


class Rejection(NamedTuple):
    sender: str  # a grant's id, if its signature holds
    cause: str


class Signer:
    def __init__(self, secret: str | None = None) -> None:
        """With no secret, it makes a new one."""
        self._key = (
            Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
            if secret
            else Ed25519PrivateKey.generate()
        )
        self._public = self._key.public_key().public_bytes_raw()
        self.public_key = self._public.hex()

    def secret(self) -> str:
        return self._key.private_bytes_raw().hex()

    def headers(self, topic: str, user: str, value: bytes) -> tuple[tuple[str, bytes], ...]:
        return ((HEADER, self._public + self._key.sign(_signed(topic, user.encode(), value))),)


class Incoming(NamedTuple):
    topic: str
    partition: int
    offset: int
    value: bytes
    key: bytes = b""
    headers: Headers = ()


def judge(grants: dict[str, Grant], message: Incoming) -> Rejection | None:
    """`grants` go by public key. The verdict depends on no clock, so a rebuild repeats it."""
    if not (proof := dict(message.headers).get(HEADER)):
        return Rejection("", "it is not signed")
    if not (grant := grants.get(proof[:32].hex())):
        return Rejection("", "its key is of no invitation")
    try:
        signed = _signed(message.topic, message.key, message.value)
        Ed25519PublicKey.from_public_bytes(proof[:32]).verify(proof[32:], signed)
    except InvalidSignature:
        return Rejection("", "its signature does not match")
    if grant.ends is not None and message.offset >= grant.ends.get(message.partition, 0):
        return Rejection(grant.id, "it came after the revocation")
    if grant.user is None:
        return None
    try:
        user = codec.split(message.value)[0].user
    except (BadRecord, TooNew):  # kept as a dead letter, it could be retried in an administrator's name
        return Rejection(grant.id, "its head cannot be read")
    if user != grant.user or message.key != user.encode():
        return Rejection(grant.id, "it names another user")
    return None


def _signed(topic: str, key: bytes, value: bytes) -> bytes:
    return b"".join((topic.encode(), b"\0", len(key).to_bytes(4), key, value))
