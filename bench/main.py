"""Measures turnlog beside its peers, and prints ratios from one run. Exits 1 if a target is missed."""

import argparse
import functools
import random
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import traffic
from harness import Turnlog

from turnlog.cli.main import tune_memory

# Each is a function of that name in the module.
MEASURES = {
    "proxy": "capture",
    "start": "capture",
    "replay": "replay",
    "history": "history",
    "team": "cluster",
    "shapes": "capture",
    "streams": "capture",
    "cxdb": "million",
    "reports": "million",
    "timeline": "timeline",
}


def compile_once() -> None:
    """The peers were compiled to bytecode as they were installed. A first run does that for turnlog."""
    with tempfile.TemporaryDirectory() as folder:
        Turnlog(Path(folder)).run("demo")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"default: {' '.join(MEASURES)}")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a fresh one")
    parser.add_argument("--shape", choices=traffic.SHAPES, default="claude", help="of the generated session")
    parser.add_argument("--requests", type=int, default=240, help="in that session; default: %(default)s")
    parser.add_argument("--recording", type=Path, help="a folder with exchanges.jsonl.zst, in its place")
    parser.add_argument("--megabytes", type=float, default=400, help="of transcripts; default: %(default)s")
    parser.add_argument("--calls", type=int, default=10**6, help="for the reports; default: %(default)s")
    parser.add_argument("--postgres", action="store_true", help="run the reports there, and not on SQLite")
    parser.add_argument("--peers", type=Path, required=True, help="the folder with the peers' commands")
    args = parser.parse_args()
    if unknown := set(args.measures) - set(MEASURES):
        parser.error(f"there is no measure {min(unknown)!r}")
    if args.recording and not (args.recording / "exchanges.jsonl.zst").is_file():
        parser.error(f"{args.recording} holds no exchanges.jsonl.zst")
    args.trips = functools.cache(
        lambda: (
            traffic.recorded(args.recording)
            if args.recording
            else list(traffic.generated(args.shape, args.requests, args.seed))
        )
    )
    session = args.recording.name if args.recording else f"{args.shape}, {args.requests} calls"
    print(f"Seed {args.seed}; session: {session}")
    missed = False
    compile_once()
    tune_memory()  # as in every turnlog process; it holds for `json.loads` too
    for name in args.measures or MEASURES:
        with tempfile.TemporaryDirectory() as folder:
            for figure in getattr(import_module(MEASURES[name]), name)(args, Path(folder)):
                print(figure, flush=True)
                missed |= figure.misses
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
