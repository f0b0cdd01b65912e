"""What a session's last reported state means now. The stages have no clock, so readers apply this."""

from datetime import datetime, timedelta
from typing import Any

SILENCE = timedelta(minutes=30)
OVER = ("inactive", "ended")


def as_of(now: datetime, session: dict[str, Any]) -> dict[str, Any]:
    """A row of `sessions`. One that has been silent for too long is inactive, until it speaks again."""
    state = session["state"]
    if state != "ended" and (state is None or now - session["last_at"] > SILENCE):
        state = "inactive"
    return session | {"state": state, "approval": None, "live_subagents": 0} if state in OVER else session
