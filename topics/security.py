"""TLS and SASL for every Kafka client, and what a refusal means."""

import asyncio
import contextlib
import functools
import ssl
from pathlib import Path
from typing import Any

from aiokafka import errors
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.admin import SaslHandShakeRequest

from .errors import UserError
from .settings import Settings

PROBE_TIMEOUT_S = 3
LOST = (OSError, errors.KafkaError)
# What the login lacks. The first two errors hold the name.
RIGHTS = {
    errors.TopicAuthorizationFailedError: "a right on the topic {}",
    errors.GroupAuthorizationFailedError: "a right on the consumer group {}",
    errors.ClusterAuthorizationFailedError: "a right on the cluster, or any right to write",
}


class Refused(UserError):
    """The broker is up, and it and this client do not accept each other. Waiting does not help."""


def servers(settings: Settings) -> list[str]:
    return [server.removeprefix("kafka://") for server in settings.kafka.replace(",", " ").split()]


def uses_tls(settings: Settings) -> bool:
    """A password never travels without it."""
    return bool(settings.kafka_tls or settings.kafka_ca or settings.kafka_username)


def authority(settings: Settings) -> str:
    """The setting holds PEM text, or the path of a file that does."""
    if not (text := settings.kafka_ca):
        return ""
    name = "kafka_ca"
    if "-----BEGIN" not in text:
        path = settings.home / Path(text).expanduser()
        name += f" ({path})"
        try:
            text = path.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise Refused(f"cannot read {name}: {error.strerror}") from error
    # Only the certificates: this goes into invitations, and such text can hold a private key too.
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    if not (bodies := [block.partition(end)[0] for block in text.split(begin)[1:]]):
        raise Refused(f"{name} holds no certificate in PEM form")
    return "".join(f"{begin}{body}{end}\n" for body in bodies)


@functools.cache
def _context(pem: str) -> ssl.SSLContext:
    if not pem:
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cadata=pem)
    except (ssl.SSLError, TypeError) as error:
        raise Refused("kafka_ca holds no certificate in PEM form") from error


def options(settings: Settings) -> dict[str, Any]:
    """As aiokafka's clients take them."""
    if not uses_tls(settings):
        return {}
    tls = {"security_protocol": "SSL", "ssl_context": _context(authority(settings))}
    if not settings.kafka_username:
        return tls
    return tls | {
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": settings.kafka_mechanism,
        "sasl_plain_username": settings.kafka_username,
        "sasl_plain_password": settings.kafka_password,
    }


async def refusal(settings: Settings, error: BaseException) -> Refused | None:
    """Why the broker refused, or None in an outage.

    aiokafka reports every failed handshake as a lost connection, so this makes one of its own.
    """
    if isinstance(error, Refused):
        return error
    # A connection that was open when its login ended shows that as a missing right, or as silence.
    suspect = LOST if uses_tls(settings) else errors.KafkaConnectionError
    cause = await _failed_handshake(settings) if isinstance(error, suspect) else None
    if not cause and (right := RIGHTS.get(type(error))):  # pyright: ignore[reportArgumentType]
        who = f"the login {settings.kafka_username}" if settings.kafka_username else "a client with no login"
        named = error.args[0] if error.args else ""  # a set of names, or text that ends with one
        name = named.rpartition(" ")[2] if isinstance(named, str) else ", ".join(sorted(named))
        cause = f"says that {who} lacks {right.format(name)}"
    return Refused(f"Kafka at {settings.kafka} {cause}") if cause else None


async def explained(settings: Settings, error: BaseException) -> UserError:
    cause = "no answer" if isinstance(error, TimeoutError) else error
    return await refusal(settings, error) or UserError(f"cannot use Kafka at {settings.kafka}: {cause}")


async def _failed_handshake(settings: Settings) -> str | None:
    for host, port, _ in collect_hosts(servers(settings)):
        with contextlib.suppress(*LOST, Refused):
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                return await _handshake(settings, host, port)
    return None


async def _handshake(settings: Settings, host: str, port: int) -> str | None:
    try:
        connection = await create_conn(host, port, client_id="turnlog", **options(settings))
    except errors.SaslAuthenticationFailed:  # Kafka does not say which, so that names cannot be guessed
        return f"refused the login {settings.kafka_username}: its password is wrong, or it was revoked"
    except (errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError):
        return f"takes no {settings.kafka_mechanism} login on that port: check kafka_mechanism"
    except ssl.SSLCertVerificationError as error:
        why = getattr(error, "verify_message", None) or error
        return f"shows a certificate that cannot be trusted ({why}): check kafka_ca and the host's name"
    except LOST:
        return await _other_transport(not uses_tls(settings), host, port)
    try:
        if settings.kafka_username:
            return None
        offered: Any = await connection.send(SaslHandShakeRequest(settings.kafka_mechanism))
        return "wants a login: set kafka_username, or join" if offered.enabled_mechanisms else None
    finally:
        connection.close()


async def _other_transport(tls: bool, host: str, port: int) -> str:
    """Raises if the port does not answer that way either. Nothing is sent but a request for versions."""
    anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
    protocol = "SSL" if tls else "PLAINTEXT"
    (await create_conn(host, port, security_protocol=protocol, ssl_context=anyone)).close()
    return "wants TLS: set kafka_ca or kafka_tls, or join" if tls else "has no TLS on that port"
