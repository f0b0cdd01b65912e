"""Starts the programs that are compared, and reads what they cost."""

import contextlib
import resource
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from harness import Turnlog, wait_for
from local_process import free_ports


class Figure(NamedTuple):
    measure: str
    ours: float
    unit: str
    theirs: float | None = None
    against: str = ""
    target: float | None = None  # the highest ratio that meets it or, with no peer, the highest figure

    @property
    def misses(self) -> bool:
        return bool(self.target and self.ours / (self.theirs or 1) > self.target)

    def __str__(self) -> str:
        line = f"{self.measure:58}{self.ours:10,.2f} {self.unit:5}"
        if self.theirs:
            line += f"{self.theirs:10,.2f} {self.against:14} ratio {self.ours / self.theirs:.4f}"
        return line + (
            f", at most {self.target:.2f}: {'MISSED' if self.misses else 'met'}" if self.target else ""
        )


class Cost(NamedTuple):
    wall: float
    cpu: float
    output: str


class Proxy(NamedTuple):
    url: str
    process: psutil.Process

    def cpu(self) -> float:
        """With that of its children, running or ended."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(each.cpu_times()[:4]) for each in family)


def run(laptop: Turnlog, *words: object, **options: Any) -> Cost:
    """Any program, in the clean environment of a laptop."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(
        list(map(str, words)), env=laptop.env, cwd=laptop.folder, capture_output=True, text=True, **options
    )
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise RuntimeError(f"{words} exited {done.returncode}: {done.stderr[-1000:]}")
    return Cost(wall, sum(after[:2]) - sum(before[:2]), done.stdout)


def typical(laptop: Turnlog, *words: object, times: int = 7, **options: Any) -> float:
    """The median wall time, in milliseconds."""
    return 1000 * statistics.median(run(laptop, *words, **options).wall for _ in range(times))


@contextlib.contextmanager
def serving(laptop: Turnlog, *words: object) -> Iterator[Proxy]:
    """The command's last word is an option that takes the port."""
    [port] = free_ports(1)
    with (laptop.folder / "server.log").open("ab") as log:
        command = [*map(str, words), str(port)]
        process = subprocess.Popen(command, env=laptop.env, cwd=laptop.folder, stdout=log, stderr=log)
    try:
        wait_for(lambda: _answers(port), f"{words[0]} to listen")
        settle(proxy := Proxy(f"http://127.0.0.1:{port}", psutil.Process(process.pid)))
        yield proxy
    finally:
        process.terminate()
        process.wait(120)


def settle(proxy: Proxy) -> None:
    """Until it has nothing more to do."""
    before = -1.0
    while (now := proxy.cpu()) > before + 0.015:
        before = now
        time.sleep(0.5)


def peak_mb(process: psutil.Process) -> float:
    """The most memory that it has had."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def percentile(values: Sequence[float], share: int) -> float:
    return statistics.quantiles(values, n=100)[share - 1]


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
