"""From raw records to rows, beside `json.loads` of the request bodies that they stand for."""

import itertools
import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from machine import Figure
from tape import PRICES, Tape, fold
from traffic import Trip

from turnlog.agents.session import SessionFold
from turnlog.proxy_edge.observed import Observed
from turnlog.topics import codec
from turnlog.topics.rows import Call, Fault

ROUNDS = 5
LAUNCHES = itertools.count(1)


def raw(trips: Iterable[Trip], user: str = "bench") -> list[bytes]:
    """The messages that the edge makes of them."""
    tape = Tape(user)
    tape.now, tape.launches = time.time() - 3600, next(LAUNCHES)
    tape.relaunch()
    for trip in trips:
        tape.now += 2
        chunks = [(tape.now, chunk) for chunk in trip.chunks]
        url = f"https://api.{'anthropic' if '/messages' in trip.path else 'openai'}.com{trip.path}"
        seen = Observed("POST", url, list(trip.headers.items()), tape.now, [trip.body], 200, [], chunks)
        seen.ended, seen.socket = tape.now + 1, "socket" if trip.socket else None
        tape.messages += tape.record(seen)
    return tape.messages


def fastest_ms(work: Callable[[], object], count: int) -> float:
    """CPU time for each of `count` things."""
    times = []
    for _ in range(ROUNDS):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1000 * min(times) / count


def parsing_ms(trips: list[Trip]) -> float:
    return fastest_ms(lambda: all(json.loads(trip.body) for trip in trips), len(trips))


def replay(args: Namespace, _: Path) -> Iterator[Figure]:
    messages = raw(trips := args.trips())
    traffic = sum(trip.size for trip in trips)
    yield Figure("Raw topic", sum(map(len, messages)) / 1e6, "MB", traffic / 1e6, "the traffic", 1 / 100)

    def priced() -> None:
        sessions: dict[str, SessionFold] = {}
        for head, payload in map(codec.split, messages):
            session = sessions[head.session] = sessions.get(head.session) or SessionFold(
                head.user, head.session
            )
            for row in session.fold(head, payload, lambda _: {}).rows.values():
                if isinstance(row, Call):
                    PRICES.price(row)
                elif isinstance(row, Fault):
                    raise RuntimeError(row.cause)

    parsing = parsing_ms(trips)
    mine = fastest_ms(priced, len(trips))
    yield Figure("Replay on one core, to priced items", mine, "ms", parsing, "json.loads", 1 / 2)
    mine = fastest_ms(lambda: fold([messages]), len(trips))
    yield Figure("The same, with the archive and tables in SQLite", mine, "ms", parsing, "json.loads")
