"""`turnlog import`."""

import contextlib
import sys
import time
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from ..proxy_edge import membership
from ..proxy_edge.spool import Spool, waiting
from ..sources import transcript_files as files
from ..sources.importer import Importer, Report
from ..topics import invitation, sqlite
from ..topics.errors import UserError
from ..topics.liveness import SILENCE
from ..topics.settings import Settings
from . import output
from .access import SHIP_TIMEOUT_S, process_spool, update_cxdb
from .main import moment
from .output import plural

# A user's records share a partition. At this pace a worker keeps up, so live ones do not wait.
TEAM_BYTES_PER_S = 8 * 2**20
JOINED_BACKLOG_BYTES = 64 * 2**20
LARGE_BYTES = 16 * 2**20  # from this size, a second process pays for its start
AHEAD = 3  # batches that the reader may be ahead of it: each is the slower one on some files
POLL_S = 1
LONGEST_SCAN_GAP_S = 30
SCAN_SHARE = 0.01  # of a watcher's time, for looking through all files. Recent ones are polled

Expecting = Callable[[int], contextlib.AbstractContextManager[object]]


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", type=Path, help="a file or folder; default: the clients' homes")
    parser.add_argument("--watch", action="store_true", help="keep importing what is added, until stopped")
    parser.add_argument("--since", type=moment, metavar="TIME", help="only files with a message since then")
    parser.add_argument(
        "--again", action="store_true", help="read all files from their start; nothing doubles"
    )


def run(settings: Settings, args: Namespace) -> int:
    if args.path and not args.path.expanduser().exists():
        raise UserError(f"there is no file or folder {str(args.path)!r}")
    roots = [args.path.expanduser()] if args.path else files.usual_folders()
    since = args.since.timestamp() if args.since else 0
    if args.watch:
        watch(settings, roots, since, args.again)
    delivery = Delivery(settings, False)
    with contextlib.closing(Importer(settings, delivery, args.again, since)) as importer:
        report, found = _scan(importer, roots, delivery.expecting)
        known = importer.transcripts(found)
    update_cxdb(settings)
    _complain(report.problems)
    places = ", ".join(map(str, roots))
    if args.path and not (known or since or report.problems):
        raise UserError(f"{places} holds no transcript of Claude Code and no rollout of Codex")
    done = f"Imported {plural(len(report.sessions), 'session')} from {plural(report.files, 'file')}."
    nothing = (
        f"Nothing new in {plural(known, 'file')}." if known else f"No transcripts to import in {places}."
    )
    output.lines([done if report.sessions else nothing])
    return int(bool(report.problems))


class Delivery:
    """Empties the spool. A watcher waits out an outage, since the files keep what it has not read."""

    def __init__(self, settings: Settings, patient: bool) -> None:
        self._settings, self._patient, self._ready_at = settings, patient, time.monotonic()
        self._pipeline = self._shipper = self._processor = None

    @contextlib.contextmanager
    def expecting(self, size: int) -> Iterator[None]:
        if size < LARGE_BYTES or self._settings.kafka:
            yield
            return
        from .processor import Processor

        with contextlib.closing(Processor(self._settings)) as self._processor:
            yield
            self._processor.finish()
        self._processor = None

    def __call__(self, read: int) -> None:
        if self._settings.kafka:
            has_service = self._patient and membership.read(self._settings.home)
            self._leave_to_service() if has_service else self._ship()
            now = time.monotonic()
            self._ready_at = max(self._ready_at + read / TEAM_BYTES_PER_S, now - 1)
            time.sleep(max(0, self._ready_at - now))
        elif self._processor:
            self._processor.begin() if read else self._processor.wait(AHEAD)
        elif read or waiting(self._settings, "embedded"):
            self._process()

    def _process(self) -> None:
        from ..agents.pipeline import Pipeline
        from ..agents.price_table import load_prices
        from ..proxy_edge.follower import Caller

        # If the batch fails, the pipeline's cache is ahead of the tables.
        pipeline, self._pipeline = self._pipeline or Pipeline(load_prices(self._settings)), None
        process_spool(self._settings, pipeline)
        self._pipeline = pipeline
        if self._settings.cxdb_url and self._patient:
            Caller(self._settings).call()

    def _leave_to_service(self) -> None:
        """A joined home reads on in an outage, so that its own tables stay current."""
        from ..proxy_edge import courier

        with Spool(self._settings) as spool:
            if spool.oldest_age() is not None:
                courier.leave_behind(self._settings)
            while spool.size() > min(JOINED_BACKLOG_BYTES, self._settings.spool_cap_mb * 2**18):
                time.sleep(POLL_S)

    def _ship(self) -> None:
        from ..proxy_edge import courier
        from ..proxy_edge.shipper import Shipper

        self._shipper = shipper = self._shipper or Shipper(self._settings)
        if not shipper.drain(SHIP_TIMEOUT_S):
            cause = shipper.trouble or f"Kafka at {self._settings.kafka} is slow"
            if not self._patient:
                courier.leave_behind(self._settings)
                raise UserError(f"{cause}; run the import again to go on from here")
            _complain([f"{cause}; the import waits"])
            shipper.drain(None, patient=True)


def _scan(
    importer: Importer, roots: list[Path], expecting: Expecting = contextlib.nullcontext, quiet: bool = False
) -> tuple[Report, dict[str, files.Found]]:
    report = Report()
    found = files.find(roots, report.problems)
    changed = importer.changed(found.values())
    with expecting(size := sum(each.size for each in changed)):
        if changed and not quiet and sys.stderr.isatty():
            from tqdm import tqdm

            with tqdm(total=size, unit="B", unit_scale=True, leave=False) as bar:
                importer.take(changed, report, bar.update)
        else:
            importer.take(changed, report)
    importer.note_missing(roots, found)
    return report, found


def watch(
    settings: Settings, roots: list[Path], since: float, again: bool = False, wait: float = 0
) -> NoReturn:
    """`wait` is for another watcher to leave."""
    invited = bool(settings.invitation)
    lock = settings.private_file(f"watch-{zlib.crc32(ascii(roots).encode()):08x}.lock")
    try:
        with sqlite.exclusive(lock, wait):
            output.lines([f"Watching {', '.join(map(str, roots))}. Ctrl-C stops it."])
            while True:  # a new exclusion must hold from the next line on
                config, settings = _config(settings), Settings()
                if bool(settings.invitation) != invited:  # going on would upload history unasked
                    raise UserError(
                        f"this home has {'left its' if invited else 'joined a'} team, so the watch ends"
                    )
                with contextlib.closing(
                    Importer(settings, Delivery(settings, True), again, since)
                ) as importer:
                    for _ in _passes(importer, roots):
                        time.sleep(POLL_S)
                        if _config(settings) != config:
                            break
                again = False
    except sqlite.Busy:
        raise UserError("another `turnlog import --watch` is watching these files") from None


def _config(settings: Settings) -> object:
    return files.look(str(settings.config_file)), (settings.home / invitation.FILE).exists()


def _passes(importer: Importer, roots: list[Path]) -> Iterator[None]:
    told: set[str] = set()
    recent: list[str] = []
    scan_at = 0.0
    while True:
        if time.monotonic() < scan_at:
            importer.take(importer.changed(filter(None, map(files.look, recent))), report := Report())
        else:
            began = time.process_time()
            report, found = _scan(importer, roots, quiet=bool(scan_at))
            lately = (time.time() - SILENCE.total_seconds()) * 1e9
            recent = [path for path, each in found.items() if each.modified >= lately]
            spent = 0 if report.files else time.process_time() - began
            scan_at = time.monotonic() + min(LONGEST_SCAN_GAP_S, spent / SCAN_SHARE)
        _complain([problem for problem in report.problems if problem not in told])
        told.update(report.problems)
        yield


def _complain(problems: list[str]) -> None:
    for problem in problems:
        print(output.safe(f"turnlog: {problem}"), file=sys.stderr)
