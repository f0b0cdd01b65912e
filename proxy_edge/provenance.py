"""Where a launch runs."""

import contextlib
import os
import re
import socket
from collections.abc import Callable
from pathlib import Path

from ..topics.records import Provenance
from ..topics.settings import Settings, git
from .worktrees import main_worktree

# Not by a URL parser: git takes passwords that hold `/`, `[`, `?` or `#` unescaped.
LOGIN = re.compile(r"(?<=://).*@", re.DOTALL)
QUERY = re.compile(r"[?#].*", re.DOTALL)


def look_around(
    settings: Settings, launch_id: str, directory: str, clean: Callable[[str], str]
) -> Provenance:
    """What cannot be found out is left empty."""

    def ask(*words: str) -> str:
        return git("-C", directory, *words)

    host = root = remote = branch = ""
    with contextlib.suppress(OSError, ValueError):
        host = socket.gethostname()
    with contextlib.suppress(OSError, ValueError):
        # The same for every worktree. A transcript's directory can be unknown, or gone.
        if os.path.isdir(directory) and (shared := ask("rev-parse", "--git-common-dir")):
            root = str(main_worktree(Path(os.path.realpath(Path(directory, shared)))))
            branch = ask("branch", "--show-current")
            if names := ask("remote").split():
                remote = ask("remote", "get-url", "origin" if "origin" in names else names[0])
    return Provenance(
        launch_id=launch_id,
        host=clean(host),
        directory=clean(directory),
        git_root=clean(root) or None,
        git_remote=clean(QUERY.sub("", LOGIN.sub("", remote)) if "://" in remote else remote) or None,
        git_branch=clean(branch) or None,
        labels={clean(name): clean(str(value)) for name, value in settings.labels.items()},
    )
