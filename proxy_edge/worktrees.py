"""Which repository a linked worktree belongs to.

This reads git's two pointer files. Running git for each directory that a request names would need
a cache, which misses a worktree that is made later, and git refuses a repository of another owner.
"""

import contextlib
import os
from pathlib import Path

POINTER_BYTES = 8192


def counterparts(directory: str) -> list[str]:
    """The same place in the main worktree of each repository that `directory` is linked to."""
    found: list[str] = []
    with contextlib.suppress(OSError, ValueError):
        inner = Path(os.path.realpath(directory))
        for folder in (inner, *inner.parents):
            if own := _target(folder / ".git"):
                shared = _target(own / "commondir") or own
                found.append(str(main_worktree(shared) / inner.relative_to(folder)))
    return found


def main_worktree(common_dir: Path) -> Path:
    return common_dir.parent if common_dir.name == ".git" else common_dir


def _target(pointer: Path) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        if pointer.is_file():
            with pointer.open("rb") as file:
                named = os.fsdecode(file.read(POINTER_BYTES)).removeprefix("gitdir: ").rstrip("\r\n")
            return Path(os.path.realpath(pointer.parent / named))
    return None
