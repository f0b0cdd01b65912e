"""What the dashboard is given by the command that starts it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from decimal import Decimal
from typing import NamedTuple

from ..sinks.database import Database
from ..sinks.queries import Row
from ..topics.settings import Settings


class Site(NamedTuple):
    settings: Settings
    connect: Callable[[], AbstractContextManager[Database]]  # once for each request, in its thread
    loss: Callable[[Row], Decimal | None]  # prices a cache miss
    backlog: Callable[[], Row]  # what has not reached the tables: `lag` by queue, and any `trouble`
    owns_all: bool  # whoever signs in owns the whole database
    synthetic: bool = False
