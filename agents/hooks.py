"""What a hook's payload says of its session."""

from collections.abc import Iterator

from ..topics.records import Signal
from .facets import Observation
from .signals import Happening
from .wire.model import Drift, Json


def translate(signal: Signal, payload: Json, drift: Drift) -> Iterator[Observation | Happening]:
    drift(f"hook {signal.name}")
    yield from ()
