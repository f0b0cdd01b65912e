"""How another terminal reaches the process that owns a running turn.

The owner holds the lock `tasks/<session>.lock`. Beside it, in a file that only its user can read, are
the address of a local socket (a named pipe on Windows) and the key that both ends must prove.
"""

import contextlib
import json
import secrets
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from ..proxy_edge.sessions import storable
from ..topics import sqlite
from ..topics.jsontext import as_object
from ..topics.settings import Settings
from .waiting import Refusal, in_background, within

Json = dict[str, Any]

FOLDER = "tasks"
LOOK_S = 0.2  # waits out another process that only looks at the lock


@contextlib.contextmanager
def owning(settings: Settings, session: str, obey: Callable[[Json], Json]) -> Iterator[None]:
    """Answers each order with what `obey` returns. Refuses a session that has an owner."""
    for folder in (settings.home, settings.home / FOLDER):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = settings.private_file(f"{FOLDER}/{storable(session)}.lock")
    with contextlib.ExitStack() as stack:
        try:
            held = stack.enter_context(contextlib.ExitStack())
            held.enter_context(sqlite.exclusive(lock, LOOK_S))
        except sqlite.Busy:
            raise Refusal("busy", f"a task of session {session} is running; steer or interrupt it") from None
        stack.callback(_remove, lock)
        stack.callback(held.close)  # Windows deletes no open file
        key = secrets.token_bytes(32)
        listener = stack.enter_context(Listener(authkey=key, backlog=16))
        note = settings.private_file(f"{FOLDER}/{lock.stem}.json")
        note.write_text(json.dumps({"address": listener.address, "key": key.hex()}), "utf-8")
        in_background(lambda: _serve(listener, obey))
        yield


def send(settings: Settings, name: str, order: Json, seconds: float) -> Json:
    """`name` is a session's id, its start, or `latest`. Returns the owner's acknowledgement."""
    lock = _lock_of(settings, name)
    try:
        answer = within(seconds, lambda: _exchange(lock.with_suffix(".json"), order))
    except TimeoutError:
        late = f"the task did not acknowledge within {seconds:g} s; it goes on, and may still act on this"
        raise Refusal("timeout", late) from None
    except (OSError, EOFError, AuthenticationError, KeyError, ValueError) as error:
        if not sqlite.is_held(lock):
            raise Refusal("turn_over", "the task ended before it answered") from error
        raise Refusal("unreachable", f"cannot reach the task of session {lock.stem}: {error}") from error
    if error := answer.get("error"):
        raise Refusal(error["code"], error["message"])
    return answer


def _lock_of(settings: Settings, name: str) -> Path:
    named = [
        it for it in settings.home.glob(f"{FOLDER}/*.lock") if name == "latest" or it.stem.startswith(name)
    ]
    live = list(filter(sqlite.is_held, named))
    if len(live) > 1 and name != "latest":
        choices = ", ".join(each.stem for each in live)
        raise Refusal("ambiguous", f"{name!r} fits several running tasks: {choices}")
    if live:
        return max(live, key=lambda each: each.stat().st_mtime)
    if named and name != "latest":
        dead = f"the process that ran the task of session {named[0].stem} has died"
        raise Refusal("owner_dead", f"{dead}; `turnlog task resume` starts a new turn")
    raise Refusal(
        "no_owner",
        f"no running task fits {name!r}: its turn is over, or `turnlog task` did not start it here",
    )


def _remove(lock: Path) -> None:
    for path in (lock.with_suffix(".json"), lock):
        with contextlib.suppress(OSError):
            path.unlink()


def _exchange(note: Path, order: Json) -> Json:
    owner = as_object(note.read_text("utf-8"))
    with Client(owner["address"], authkey=bytes.fromhex(owner["key"])) as connection:
        connection.send_bytes(json.dumps(order).encode())  # `send` would pickle
        return json.loads(connection.recv_bytes())


def _serve(listener: Listener, obey: Callable[[Json], Json]) -> None:
    while True:  # until the listener is closed, which is another OSError
        with contextlib.suppress(EOFError, ConnectionError, AuthenticationError):
            connection = listener.accept()
            in_background(lambda connection=connection: _answer(connection, obey))


def _answer(connection: Any, obey: Callable[[Json], Json]) -> None:
    with connection:
        try:
            answer = obey(json.loads(connection.recv_bytes()))
        except Refusal as error:
            answer = {"error": {"code": error.code, "message": str(error)}}
        connection.send_bytes(json.dumps(answer).encode())
