"""Reads server-sent events, for the edge and for the parsers alike."""

from collections.abc import Iterator


def data_fields(stream: bytes) -> Iterator[bytes]:
    """The data of each event, also of a last one that was cut short."""
    data: list[bytes] = []
    for line in [*stream.splitlines(), b""]:  # on bytes, this knows exactly the three line endings of SSE
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif data and not line:
            yield b"\n".join(data)
            data = []
