"""Bounded waits for another process, and the errors that a task reports."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..topics.errors import UserError

T = TypeVar("T")


class Refusal(UserError):
    """With a code that a script can act on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def in_background(call: Callable[[], T]) -> Future[T]:
    """Not in an executor, whose threads would keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call running."""
    return in_background(call).result(seconds)
