"""Processes the embedded spool in a second process, so that a large import reads on meanwhile."""

import contextlib
import multiprocessing
import os
import signal
import sqlite3
from multiprocessing.connection import Connection

from ..topics.errors import UserError
from ..topics.settings import Settings
from .main import tune_memory

DIED = "the process that fills the tables has died; run the import again to go on from here"


class Processor:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self._link, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(settings, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._begun = 0

    def begin(self, going: bool = True) -> None:
        with contextlib.suppress(ConnectionError):  # `wait` reports it
            self._link.send(going)
        self._begun += 1

    def wait(self, unfinished: int = 0) -> None:
        """Until what was spooled before each `begin`, but for the last few, is in the tables."""
        while self._begun > unfinished:
            self._begun -= 1
            try:
                trouble = self._link.recv()
            except (EOFError, ConnectionError):
                trouble = DIED
            if trouble:
                raise UserError(trouble)

    def finish(self) -> None:
        """Until the last batch is in the tables, and the upkeep that follows it is done."""
        self.begin()
        self.begin(going=False)
        self.wait()

    def close(self) -> None:
        self._link.close()
        self._process.join()


def _serve(settings: Settings, link: Connection) -> None:
    """It ends with its parent, however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_memory()
    from ..agents import embedded as embedded  # loads while the first files are read
    from .access import process_spool

    going = True

    def more() -> bool:
        """Reports the last batch as done, and waits for the next."""
        nonlocal going
        going = False
        with contextlib.suppress(EOFError, ConnectionError):
            link.send(None)
            going = link.recv()
        return going

    with contextlib.suppress(EOFError, ConnectionError):
        link.recv()
        try:
            process_spool(settings, more=more)
            while going and more():  # another process had emptied the spool
                process_spool(settings, more=more)
            link.send(None)
        except (UserError, sqlite3.DatabaseError, OSError) as error:
            link.send(str(error))
    os._exit(0)  # taking the cached sessions apart would take long
