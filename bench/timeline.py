"""A session of 5,000 items in Chromium, from the request to the first frame after loading."""

import random
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from browser import chromium, served
from crowd import deliver
from harness import Turnlog
from machine import Figure

from turnlog.cli.demo_clients import Claude
from turnlog.cli.demo_machine import Machine

ITEMS, RUNS = 5000, 7
RESULT = "def total_cents(price, quantity):\n    return round(price * 100) * quantity\n" * 25
PAINTED = """new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"""
FIRST_SCREEN = """new Promise(done =>
    new PerformanceObserver(seen => done(seen.getEntries().at(-1).startTime))
    .observe({type: "largest-contentful-paint", buffered: true}))"""


def long_session(user: str) -> list[bytes]:
    machine = Machine(user, "box", random.Random(0))
    machine.sit_down(time.time() - 86_400, "billing", "main")
    thread = Claude(machine, "long", "claude-sonnet-4-6", "Help.", "2.1.358")
    for turn in range(ITEMS // 20):  # a prompt, six steps of three items, and an answer
        if turn % 10 == 9:
            thread.compact(f"Up to task {turn}, all is done.")
        thread.prompt(f"Do task {turn}.")
        for step in range(6):
            (call,) = thread.answer("I will read the next file. " * 6, ("Read", {"file_path": f"{step}.py"}))
            thread.result(call, RESULT)
        thread.answer("That is done.")
    return machine.messages


def timeline(_: Namespace, folder: Path) -> Iterator[Figure]:
    laptop = Turnlog(folder)
    deliver(laptop, laptop.user, long_session(laptop.user))
    with served(laptop, "dashboard", "--port", 0) as local, chromium() as browser:
        page, times, firsts = browser.new_page(), [], []
        for _run in range(RUNS):
            page.goto(local.address)
            page.goto(f"{local.origin}/session?user={laptop.user}&id=long")
            times.append(page.evaluate(PAINTED))
            firsts.append(page.evaluate(FIRST_SCREEN))
        shown = page.evaluate("document.querySelectorAll('.said, .did, .result').length")
    yield Figure(
        f"A timeline of {shown:,} items, until it is painted", statistics.median(times), "ms", target=1000
    )
    yield Figure("The same, until its first screen is painted", statistics.median(firsts), "ms")
