"""What the checks of `turnlog doctor` give, and how they run side by side."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Status = Literal["ok", "note", "skip", "unknown", "warn", "fail"]


class Finding(NamedTuple):
    status: Status
    summary: str
    remedy: str | None = None
    data: Mapping[str, Any] = {}


class Check(NamedTuple):
    """`look` gives a finding for each id. If it raises, the first fails and the others are unknown."""

    ids: Sequence[str]
    look: Callable[[], Sequence[Finding]]
    remedy: str

    def failed(self, cause: str) -> list[Finding]:
        rest = Finding("unknown", f"see {self.ids[0]}")
        return [Finding("fail", cause, self.remedy), *[rest] * (len(self.ids) - 1)]


def carry_out(checks: Sequence[Check], seconds: float) -> dict[str, Finding]:
    """A check that is stuck is left behind, which a pool of threads would not allow."""
    found = [check.failed(f"no answer within {seconds:g} s") for check in checks]

    def look(number: int, check: Check) -> None:
        try:
            found[number] = list(check.look())
        except Exception as error:  # whatever it is, the other checks still count
            found[number] = check.failed(str(error) or type(error).__name__)

    threads = [threading.Thread(target=look, args=each, daemon=True) for each in enumerate(checks)]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    pairs = (zip(check.ids, theirs, strict=True) for check, theirs in zip(checks, found, strict=True))
    return {name: finding for each in pairs for name, finding in each}
