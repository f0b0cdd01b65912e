"""What the readers of a session's sources write with."""

from collections.abc import Callable
from typing import NamedTuple

from ..topics.rows import AnyRow
from .bill import Bill
from .overview import Overview
from .preambles import Shelf
from .threads import Threads
from .wire.model import Drift


class Desk(NamedTuple):
    user: str
    session: str
    threads: Threads
    bill: Bill
    overview: Overview
    shelf: Shelf
    emit: Callable[[AnyRow], None]
    drift: Drift
