"""Importing transcripts and reporting on them, beside agentsview."""

import json
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import dialects
from diaries import ClaudeDiary, CodexDiary
from harness import Turnlog
from machine import Figure, megabytes, run, typical
from tape import Tape
from traffic import CALLS_PER_TURN, reply
from words import Words


def write_transcripts(home: Path, wanted_mb: float, seed: int) -> int:
    """Sessions of both clients and of many lengths. As they do, it keeps each tool's output twice."""
    words, tape, size, calls = Words(seed), Tape(), 0, 0
    tape.now = time.time() - 20 * 86400
    while size < wanted_mb * 1e6:
        client = words.choice((ClaudeDiary, CodexDiary))
        diary = client(home, tape, f"/work/project-{words.randrange(20)}")
        diary.captured = False
        for number in range(CALLS_PER_TURN * (1 + int(words.expovariate(1 / 10)))):
            if number % CALLS_PER_TURN == 0:
                diary.prompt(words.prose(150))
            diary.answer(answer := reply(words, number))
            for call in answer.tool_calls:
                output = words.output(2500 if client is ClaudeDiary else 8000)
                if isinstance(diary, ClaudeDiary):
                    copy = {"type": "text", "file": {"content": output}}
                    diary.user(dialects.result("anthropic", call.id, output), toolUseResult=copy)
                else:
                    diary.event(
                        "item_completed", item={"type": "CommandExecution", "aggregated_output": output}
                    )
                    diary.result(call.id, output)
        size, calls = size + diary.path.stat().st_size, calls + len(diary.billed)
        tape.now += 1800
    return calls


def history(args: Namespace, folder: Path) -> Iterator[Figure]:
    laptop = Turnlog(folder, AGENTSVIEW_NO_DAEMON="1", AGENTSVIEW_DATA_DIR=str(data := folder / "agentsview"))
    calls = write_transcripts(folder, args.megabytes, args.seed)
    # Its own binary, without the Python script that PyPI puts before it.
    peer = next(args.peers.parent.glob("lib/*/site-packages/agentsview/bin/agentsview"))
    report = (peer, "usage", "daily", "--all", "--offline", "--json")
    ours = [run(laptop, laptop.program, "import"), run(laptop, laptop.program, "usage", "--json")]
    theirs = [run(laptop, peer, "sync"), run(laptop, *report, "--no-sync")]
    days = [json.loads(line) for line in ours[1].output.splitlines()]
    written = (
        sum(day["output_tokens"] for day in days),
        json.loads(theirs[1].output)["totals"]["outputTokens"],
    )
    if sum(day["calls"] for day in days) != calls or written[0] != written[1]:
        raise RuntimeError(f"of {calls} calls, the two counted {written} output tokens")
    name = f"First import and report, {args.megabytes:,.0f} MB"
    for what, index, target in ((name, 0, 1 / 2), ("The same, in CPU time", 1, None)):
        mine, other = (sum(cost[index] for cost in costs) for costs in (ours, theirs))
        yield Figure(what, mine, "s", other, "agentsview", target)
    mine, other = typical(laptop, laptop.program, "usage"), typical(laptop, *report, "--no-sync")
    yield Figure("A later report, whole process", mine, "ms", other, "agentsview", 1)
    ours.append(run(laptop, laptop.program, "search", "return"))
    mine, other = (sum(cost.wall for cost in costs) for costs in (ours, theirs))
    yield Figure("The import and report, and a search that builds the index", mine, "s", other, "agentsview")
    yield Figure("Stored, with that index", megabytes(laptop.home), "MB", megabytes(data), "agentsview")
