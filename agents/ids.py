"""Ids and keys. They depend on content and place alone, so a replay gives the same ones."""

import re
from hashlib import blake2b

import xxhash

_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{12}")


def row_id(*parts: object) -> str:
    return blake2b("\0".join(map(str, parts)).encode(), digest_size=12).hexdigest()


def content_key(*parts: str) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(parts).encode())


def unique(wire_id: object) -> str | None:
    """The id, if it can be trusted to name one event. Some servers count from `call_0` in each answer."""
    return wire_id if isinstance(wire_id, str) and _RANDOM_RUN.search(wire_id) else None
