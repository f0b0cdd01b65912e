"""The state of capture on this machine."""

import sqlite3
from typing import Any

from ..topics.errors import UserError
from ..topics.settings import Settings
from . import courier, gaps, membership
from .privacy import Privacy
from .spool import FILES, Spool, mode_of, waiting


def laptop_status(settings: Settings) -> dict[str, Any]:
    """Creates nothing. A value that cannot be read is None, and `problems` says why."""
    mode, privacy, problems = mode_of(settings), Privacy(settings), []
    joined = membership.read(settings.home)
    running = [service for service in membership.SERVICES if membership.runs(settings.home, service)]
    status: dict[str, Any] = {
        "mode": mode,
        "spool_messages": None,
        "spool_bytes": None,
        "spool_cap_bytes": settings.spool_cap_mb * 2**20,
        "spool_oldest_age_s": None,
        "other_mode_messages": None,
        "gaps": gaps.total(settings),
        "paused": None,
        "usage_only": settings.usage_only,
        "shipper_running": courier.is_running(settings) or "shipper" in running,
        "problems": problems,
    }
    try:
        if spool := Spool.existing(settings):
            with spool:
                status["spool_messages"], status["spool_bytes"] = spool.depth(), spool.size()
                status["spool_oldest_age_s"] = spool.oldest_age()
        else:
            status["spool_messages"] = status["spool_bytes"] = 0
        others = (waiting(settings, other) for other in FILES if other != mode)
        status["other_mode_messages"] = 0 if joined else sum(others)  # there, the other holds its own copies
    except (OSError, sqlite3.Error, UserError) as error:
        problems.append(f"the spool cannot be read: {error}")
    try:
        status["paused"] = privacy.is_paused()
        if doubt := privacy.doubt():
            status["usage_only"] = True
            problems.append(doubt)
    except UserError as error:
        problems.append(str(error))
    if joined and (idle := [service for service in membership.SERVICES if service not in running]):
        problems.append(f"no {' and no '.join(idle)} is running: run `turnlog join --start`")
    return status
