"""Makes and ends SCRAM logins and their rights. aiokafka's admin client has no call for either."""

import asyncio
import hashlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import for_code
from aiokafka.protocol.admin import CreateAclsRequest, DeleteAclsRequest
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    CompactArray,
    CompactBytes,
    CompactString,
    Int8,
    Int16,
    Int32,
    Schema,
    TaggedFields,
)

from .errors import UserError

# Kafka's codes.
TOPIC, GROUP = 2, 3
ANY, LITERAL, PREFIXED = 1, 3, 4
READ, WRITE, DESCRIBE, DESCRIBE_CONFIGS = 3, 4, 8, 10
ALLOW = 3
RESOURCE_NOT_FOUND = 91
MECHANISMS = {"SCRAM-SHA-256": (1, "sha256"), "SCRAM-SHA-512": (2, "sha512")}
ITERATIONS = 4096  # Kafka's least. The passwords are random, so more would only slow each connection
_TEXT, _TAGS = CompactString("utf-8"), ("tags", TaggedFields)


class Right(NamedTuple):
    operation: int
    name: str
    resource: int = TOPIC
    pattern: int = LITERAL


class _Altered(Response):
    API_KEY, API_VERSION = 51, 0  # pyright: ignore
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("results", CompactArray(("user", _TEXT), ("error_code", Int16), ("error_message", _TEXT), _TAGS)),
        _TAGS,
    )


class _Alteration(RequestStruct):
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 51, 0, True, _Altered
    SCHEMA = Schema(
        ("deletions", CompactArray(("name", _TEXT), ("mechanism", Int8), _TAGS)),
        (
            "upsertions",
            CompactArray(
                ("name", _TEXT),
                ("mechanism", Int8),
                ("iterations", Int32),
                ("salt", CompactBytes),
                ("salted_password", CompactBytes),
                _TAGS,
            ),
        ),
        _TAGS,
    )


class _AlterUserScramCredentials(Request[_Alteration]):
    API_KEY = 51

    def __init__(self, deletions: list[Any], upsertions: list[Any]) -> None:
        self._fields = deletions, upsertions, {}

    def build(self, request_struct_class: type[_Alteration]) -> _Alteration:
        return request_struct_class(*self._fields)


class Logins:
    def __init__(self, admin: AIOKafkaAdminClient, mechanism: str) -> None:
        if mechanism not in MECHANISMS:
            raise UserError(f"Kafka cannot make a {mechanism} login; name one that exists with --login")
        self._admin, (self._mechanism, self._hash) = admin, MECHANISMS[mechanism]

    async def create(self, login: str, password: str, rights: Iterable[Right]) -> None:
        salt = os.urandom(24)
        salted = hashlib.pbkdf2_hmac(self._hash, password.encode(), salt, ITERATIONS)
        upsertion = login, self._mechanism, ITERATIONS, salt, salted, {}
        reply = await self._ask(_AlterUserScramCredentials([], [upsertion]))
        _check(f"make the login {login}", *reply.results[0][1:3])
        requests = (
            CreateAclsRequest(resource, name, pattern, f"User:{login}", "*", operation, ALLOW)
            for operation, name, resource, pattern in rights
        )
        for reply in await asyncio.gather(*map(self._ask, requests)):
            _check(f"give {login} its rights", *reply.creation_responses[0])

    async def delete(self, login: str) -> None:
        """The rights first: Kafka checks them on each request, and a password only on connecting."""
        anything: Any = None
        reply = await self._ask(DeleteAclsRequest(ANY, anything, ANY, f"User:{login}", anything, ANY, ALLOW))
        _check(f"take the rights of {login}", *reply.filter_responses[0][:2])
        reply = await self._ask(_AlterUserScramCredentials([(login, self._mechanism, {})], []))
        if reply.results[0][1] != RESOURCE_NOT_FOUND:
            _check(f"delete the login {login}", *reply.results[0][1:3])

    async def _ask(self, request: Request[Any]) -> Any:
        return await self._admin._send_to_controller(request)


def _check(what: str, code: int, message: str | None) -> None:
    if code:
        error = for_code(code).__name__
        cause = "that takes the right Alter on the cluster" if "Authorization" in error else message or error
        raise UserError(f"Kafka refused to {what}: {cause}")
