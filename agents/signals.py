"""What hooks, the app-server and the importer announce, as observations and events."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..topics.records import Signal
from .facets import Observation
from .wire.model import Drift, Json


class Happening(NamedTuple):
    """A row for `events`."""

    type: str
    payload: dict[str, Any]
    thread: str | None = None  # the client's id of a subagent


# A session has a row once a translator has observed something of it.
Translator = Callable[[Signal, Json, Drift], Iterable[Observation | Happening]]

FILE_NEWS = {
    "archived": Observation("archived", True),
    "restored": Observation("archived", False),
    "vanished": Observation("vanished", True),
}


def of_file(signal: Signal, _: Json, drift: Drift) -> Iterable[Observation | Happening]:
    if signal.name not in FILE_NEWS:
        drift(f"transcript signal {signal.name}")
        return []
    return [FILE_NEWS[signal.name], Happening(f"transcript.{signal.name}", {})]
