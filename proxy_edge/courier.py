"""The shipper that stays behind while records wait for the broker.

The lock keeps it to one for each home. The ticket names the one that is wanted: a courier leaves
when its ticket is replaced, as after a change of broker or login, or is deleted along with the home.
"""

import contextlib
import hashlib
import os
import sqlite3
import sys
import time

from ..topics import sqlite
from ..topics.settings import Settings
from . import gaps, membership
from .detached import detach
from .spool import waiting

LOCK, TICKET = "shipper.lock", "shipper.ticket"
POLL_S = 0.5


def leave_behind(settings: Settings) -> bool:
    """Sees that a courier runs for these settings. False if none can be started."""
    if membership.runs(settings.home, "shipper"):  # a joined home's service does its work
        return True
    access = [
        getattr(settings, name) for name in ("kafka_tls", "kafka_ca", "kafka_username", "kafka_password")
    ]
    access += [settings.kafka_mechanism, settings.invitation and settings.invitation.id]
    target = f"{settings.kafka} {settings.topic_prefix} "
    login = hashlib.sha256(repr(access).encode()).hexdigest()  # in the file alone: arguments are public
    try:
        held = _ticket(settings)
        if not (held.startswith(target) and held.endswith(login) and is_running(settings)):
            ticket = target + os.urandom(8).hex()
            settings.private_file(LOCK)
            settings.private_file(TICKET).write_text(f"{ticket} {login}", "utf-8")
            detach(settings, "turnlog.proxy_edge.courier", ticket)
    except OSError:
        return False
    return True


def is_running(settings: Settings) -> bool:
    return sqlite.is_held(settings.home / LOCK)


def _ticket(settings: Settings) -> str:
    try:
        return (settings.home / TICKET).read_text("utf-8")
    except (OSError, ValueError):
        return ""


def _serve(settings: Settings, ticket: str) -> None:
    def wanted() -> bool:
        if not _ticket(settings).startswith(ticket):
            return False
        try:
            return bool(waiting(settings, "team") or gaps.report(settings))
        except sqlite3.OperationalError:  # a full disk passes
            return True

    shipper = None
    # Asked again without the lock: a launch that saw the lock held has left its records to this process.
    while wanted() and (settings.home / LOCK).exists():
        with contextlib.suppress(sqlite3.OperationalError), sqlite.exclusive(settings.home / LOCK, POLL_S):
            from .shipper import Shipper

            shipper = shipper or Shipper(settings)
            while wanted():
                if not shipper.trouble:  # after a failure it keeps its own pace
                    shipper.wake()
                time.sleep(POLL_S)
        time.sleep(POLL_S / 10)


if __name__ == "__main__":
    _serve(Settings(), sys.argv[1])
