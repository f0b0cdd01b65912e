"""Processes the embedded spool in a second process, so that a large import reads on meanwhile."""

import contextlib
import multiprocessing
import signal
import sqlite3
from multiprocessing.connection import Connection

from ..topics.errors import UserError
from ..topics.settings import Settings
from .main import tune_memory


class Processor:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self._link, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(settings, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._busy = False

    def begin(self) -> None:
        self.wait()
        with contextlib.suppress(ConnectionError):  # `wait` reports it
            self._link.send(None)
        self._busy = True

    def wait(self) -> None:
        """Until what was spooled before `begin` is in the tables."""
        busy, self._busy = self._busy, False
        try:
            trouble = self._link.recv() if busy else None
        except (EOFError, ConnectionError):
            trouble = "the process that fills the tables has died; run the import again to go on from here"
        if trouble:
            raise UserError(trouble)

    def close(self) -> None:
        self._link.close()
        self._process.join()


def _serve(settings: Settings, link: Connection) -> None:
    """It ends with its parent, however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_memory()
    from ..agents.pipeline import Pipeline
    from ..agents.price_table import load_prices
    from .access import process_spool

    pipeline = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            link.recv()
            try:
                process_spool(settings, pipeline := pipeline or Pipeline(load_prices(settings)))
            except (UserError, sqlite3.DatabaseError, OSError) as error:
                return link.send(str(error))
            link.send(None)
