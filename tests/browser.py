"""The machine's Chromium under Playwright, and a running dashboard. Run as a script, it finds Chromium."""

import contextlib
import os
import shutil
import subprocess
from typing import NamedTuple

NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
)
# It can resolve no name but loopback's, whatever a page asks for.
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


def find_chromium():
    found = next(filter(None, map(shutil.which, [os.environ.get("CHROMIUM", ""), *NAMES])), None)
    assert found, "Chromium is not on PATH: run `scripts/install browser`, or set CHROMIUM"
    return found


@contextlib.contextmanager
def chromium():
    """While it is open, this thread has a running event loop, so `asyncio.run` fails."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        options = [OFFLINE, "--no-proxy-server", "--disable-quic", "--disable-gpu"]
        with playwright.chromium.launch(executable_path=find_chromium(), args=options) as browser:
            yield browser


class Served(NamedTuple):
    address: str  # as printed
    origin: str  # locally, with the path that the cookie is for
    token: str


@contextlib.contextmanager
def served(laptop, *words, env=None):
    """Runs a command that serves the dashboard, until the block ends."""
    with laptop.start(*words, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = next((line.split()[-1] for line in process.stdout if "http" in line), None)
            assert address, f"{words} exited {process.wait()}"
            origin, _, token = address.partition("/?token=")
            yield Served(address, origin, token)
        finally:
            process.terminate()
    assert process.returncode == 0


if __name__ == "__main__":
    find_chromium()
