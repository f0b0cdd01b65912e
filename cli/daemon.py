"""The background processes of a joined home: `python -m turnlog.cli.daemon JOB HOME`.

Not every service manager can set variables or keep output, so each process does both itself.
"""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from ..proxy_edge import gaps, membership
from ..proxy_edge.spool import Spool, fold_in_background, waiting
from ..topics import invitation, sqlite
from ..topics.errors import UserError
from ..topics.settings import Settings
from .output import safe

POLL_S = 0.5
HANDOVER_S = 5  # for the process that this one replaces to leave
UPKEEP_S = 3600
LOG_BYTES = 2**20


def shipper(settings: Settings) -> None:
    from ..proxy_edge.shipper import Shipper

    sender, told, upkeep_at = Shipper(settings), None, 0.0
    with Spool(settings) as spool:
        while True:
            if time.monotonic() >= upkeep_at:
                upkeep_at = time.monotonic() + UPKEEP_S
                gaps.report(settings)
                if settings.retention_days or waiting(settings, "embedded"):
                    fold_in_background(settings)
            # A launch ships its own records at once. After a failure, the sender keeps its own pace.
            if not sender.trouble and (age := spool.oldest_age()) is not None and not 0 < age < POLL_S:
                sender.wake()
            if sender.trouble != told:
                _log((told := sender.trouble) or "shipping again")
            time.sleep(POLL_S)


def watcher(settings: Settings) -> None:
    from ..sources.transcript_files import usual_folders
    from .importing import watch

    if member := membership.read(settings.home):
        watch(settings, usual_folders(), member.since, wait=HANDOVER_S)


def tables(settings: Settings) -> None:
    """Folds the home's own copy, and leaves: the stages take memory that a service should not hold."""
    from .access import process_spool

    process_spool(settings)


JOBS = {"shipper": shipper, "watcher": watcher, "tables": tables}


def log_name(job: str) -> str:
    return f"service-{job}.log"


def main(job: str, home: Path) -> int:
    if not (member := membership.read(home)):
        return 0  # only a failure is restarted
    threading.Thread(target=_end_with, args=(home, _terms(home)), daemon=True).start()
    os.environ.update(member.variables, TURNLOG_HOME=str(home))
    log = home / log_name(job)
    log.touch(0o600)
    mode = "w" if log.stat().st_size > LOG_BYTES else "a"
    sys.stdout = sys.stderr = log.open(mode, 1, "utf-8", "replace")
    try:
        if not (settings := Settings()).invitation:
            raise UserError("the invitation is gone: run `turnlog join` or `turnlog uninstall`")
        lock = settings.private_file(membership.lock_name(job))
        with contextlib.suppress(sqlite.Busy), sqlite.exclusive(lock, HANDOVER_S):
            JOBS[job](settings)
    except UserError as error:
        _log(str(error))
        return 1
    return 0


def _terms(home: Path) -> object:
    try:
        return membership.read(home), invitation.read(home / invitation.FILE)
    except UserError as error:
        return str(error)


def _end_with(home: Path, terms: object) -> None:
    """Ends the process wherever it is, even if no service manager can. Every write is a transaction."""
    while _terms(home) == terms:
        time.sleep(POLL_S)
    os._exit(1 if membership.read(home) else 0)


def _log(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), safe(text))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
