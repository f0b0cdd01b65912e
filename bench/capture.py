"""The relay and the embedded path behind it, beside claude-tap."""

import asyncio
import json
import statistics
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness import Turnlog
from machine import Figure, megabytes, peak_mb, percentile, run, serving, settle, typical
from player import Player
from traffic import Trip, generated

THINK_S = 0.05  # between calls, so that each program's work on one is over before the next is timed
TAP = ("--tap-no-live", "--tap-no-open")
STREAMS = 100


def laptop_for(folder: Path, player: Player, **variables: str) -> Turnlog:
    return Turnlog(folder, ANTHROPIC_BASE_URL=player.url, OPENAI_BASE_URL=f"{player.url}/v1", **variables)


def added_ms(player: Player, trips: Iterable[Trip], bases: list[str], think: float) -> list[list[float]]:
    """For each proxy, what it adds to each call. They take turns at going first."""

    async def play() -> list[list[float]]:
        added: list[list[float]] = [[] for _ in bases]
        async with player.playing():
            for number, trip in enumerate(trips):
                order, seconds = [player.url, *bases], {}
                for base in order[number % len(order) :] + order[: number % len(order)]:
                    await asyncio.sleep(think)
                    seconds[base] = await player.call(trip, base)
                for theirs, base in zip(added, bases, strict=True):
                    theirs.append(1000 * (seconds[base] - seconds[player.url]))
        return added

    return asyncio.run(play())


def stored(laptop: Turnlog, calls: int) -> float:
    """Processes what is left in the spool, and returns the CPU seconds of that whole process."""
    cpu = run(laptop, laptop.program, "flush").cpu
    if (found := len(laptop.export("calls"))) != calls:
        raise RuntimeError(f"turnlog stored {found} of {calls} calls")
    if (faults := laptop.export("dead_letters")) or len(laptop.export("items")) < calls:
        raise RuntimeError(f"turnlog stored the calls without their turns: {faults[:1]}")
    return cpu


def proxy(args: Namespace, folder: Path) -> Iterator[Figure]:
    player, trips = Player(), args.trips()
    ours, theirs = laptop_for(folder / "turnlog", player), laptop_for(folder / "tap", player)
    theirs.env["XDG_DATA_HOME"] = str(data := theirs.folder / "data")
    client = "claude" if "/messages" in trips[0].path else "codex"
    target = ("--tap-client", client, "--tap-target", player.url + "/v1" * (client == "codex"))
    alone = ("--tap-no-launch", "--tap-host", "127.0.0.1", *TAP, *target)
    with (
        serving(ours, ours.program, "edge", "--port") as edge,
        serving(theirs, args.peers / "claude-tap", *alone, "--tap-port") as tap,
    ):
        before = edge.cpu(), tap.cpu()
        added = added_ms(player, trips, [edge.url, tap.url], THINK_S)
        settle(edge), settle(tap)
        cpu = [edge.cpu() - before[0], tap.cpu() - before[1]]
    cpu[0] += stored(ours, len(trips))
    ours.run("search", "return")  # builds the index
    for share, target in ((50, 1 / 4), (95, 1 / 3)):
        mine, peer = (percentile(each, share) for each in added)
        yield Figure(f"Added latency, p{share}", mine, "ms", peer, "claude-tap", target)
    mine, peer = (1000 * each / len(trips) for each in cpu)
    yield Figure("CPU per exchange, relay to rows", mine, "ms", peer, "claude-tap", 1 / 3)
    yield Figure(
        "The whole home, with its index", megabytes(ours.home), "MB", megabytes(data), "claude-tap", 1 / 5
    )


def start(args: Namespace, folder: Path) -> Iterator[Figure]:
    laptop = laptop_for(folder, Player())
    child = folder / "bin" / "claude"
    child.parent.mkdir()
    child.write_text('#!/bin/sh\necho "child $(date +%s.%N)"\n')
    child.chmod(0o755)
    laptop.env["PATH"] = f"{child.parent}:{laptop.env['PATH']}"

    def until_child(*words: object) -> float:
        began = time.time()
        return 1000 * (float(run(laptop, *words).output.partition("child ")[2].split()[0]) - began)

    pairs = [
        (until_child(laptop.program, "claude"), until_child(args.peers / "claude-tap", *TAP))
        for _ in range(9)
    ]
    mine, peer = map(statistics.median, zip(*pairs, strict=True))
    yield Figure("Time until the child starts", mine, "ms", peer, "claude-tap", 1 / 4)
    laptop.run("hooks", "install", "claude")
    hooks = json.loads((folder / ".claude" / "settings.json").read_text())["hooks"]
    payload = json.dumps({"hook_event_name": "Stop", "session_id": "bench", "cwd": str(folder)})
    runs = []
    for _ in range(9):
        runs.append(
            typical(laptop, "sh", "-c", hooks["Stop"][0]["hooks"][0]["command"], input=payload, times=1)
        )
        laptop.wait_for_rows("events", len(runs))  # its work in the background is over
    yield Figure("A hook, until it returns", statistics.median(runs), "ms", peer, "claude-tap", 1 / 4)


def shapes(args: Namespace, folder: Path) -> Iterator[Figure]:
    """No peer. Each figure includes the start of `turnlog flush`."""
    cases = [(shape, args.requests) for shape in ("websocket", "subagents", "images")]
    for shape, requests in [*cases, ("claude", args.requests // 2), ("claude", args.requests * 5)]:
        player, sizes = Player(), []
        laptop = laptop_for(folder / f"{shape}-{requests}", player)
        trips = (sizes.append(trip.size) or trip for trip in generated(shape, requests, args.seed))
        with serving(laptop, laptop.program, "edge", "--port") as edge:
            before = edge.cpu()
            [added] = added_ms(player, trips, [edge.url], THINK_S / 3)
            settle(edge)
            cpu = edge.cpu() - before
        name = f"{shape}, {requests:,} calls of {statistics.mean(sizes) / 1000:,.0f} KB"
        yield Figure(f"{name}: added latency, p50", percentile(added, 50), "ms")
        yield Figure(f"{name}: CPU per call", 1000 * (cpu + stored(laptop, requests)) / requests, "ms")
        yield Figure(f"{name}: home per call", 1000 * megabytes(laptop.home) / requests, "KB")


def streams(args: Namespace, folder: Path) -> Iterator[Figure]:
    """Sessions that all stream at once, a chunk every 20 ms each."""
    for count in (STREAMS // 10, STREAMS):
        player = Player()
        player.pause, laptop = 0.02, laptop_for(folder / str(count), player)
        sessions = [list(generated("claude", 10, args.seed + number)) for number in range(count)]
        with serving(laptop, laptop.program, "edge", "--port") as edge:
            before = edge.cpu()
            direct, relayed = asyncio.run(_together(player, sessions, edge.url))
            settle(edge)
            cpu, memory = edge.cpu() - before, peak_mb(edge.process)
        stored(laptop, len(direct))
        added = [1000 * (through - alone) for alone, through in zip(direct, relayed, strict=True)]
        for share in (50, 95):
            yield Figure(f"{count} streams: added to a call, p{share}", percentile(added, share), "ms")
        yield Figure(f"{count} streams: the edge's CPU per call", 1000 * cpu / len(added), "ms")
        yield Figure(f"{count} streams: the edge's peak memory", memory, "MB")


async def _together(player: Player, sessions: list[list[Trip]], edge: str) -> list[list[float]]:
    async def session(trips: list[Trip], base: str) -> list[float]:
        return [await player.call(trip, base) for trip in trips]

    async with player.playing():
        runs = [await asyncio.gather(*(session(it, base) for it in sessions)) for base in (player.url, edge)]
    return [[seconds for each in timed for seconds in each] for timed in runs]
