"""From raw records to rows, beside `json.loads` of the request bodies that they stand for."""

import itertools
import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from machine import Figure
from tape import PRICES, Tape, fold
from traffic import Trip

from turnlog.agents.session import SessionFold
from turnlog.proxy_edge.observed import Observed
from turnlog.topics import codec
from turnlog.topics.rows import Call, Fault

ROUNDS = 9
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


def fastest_ms(count: int, *works: Callable[[], object]) -> list[float]:
    """CPU time for each of `count` things. The works take turns, so that a busy spell slows all alike."""

    def timed(work: Callable[[], object]) -> float:
        began = time.process_time()
        work()
        return 1000 * (time.process_time() - began) / count

    return list(map(min, zip(*([*map(timed, works)] for _ in range(ROUNDS)), strict=True)))


def parse(trips: list[Trip]) -> bool:
    return all(json.loads(trip.body) for trip in trips)


def parsing_ms(trips: list[Trip]) -> float:
    return fastest_ms(len(trips), partial(parse, trips))[0]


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

    parsing, mine, stored = fastest_ms(len(trips), partial(parse, trips), priced, partial(fold, [messages]))
    yield Figure("Replay on one core, to priced items", mine, "ms", parsing, "json.loads", 1 / 2)
    yield Figure("The same, with the archive and tables in SQLite", stored, "ms", parsing, "json.loads")
