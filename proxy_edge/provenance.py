"""Where a launch runs."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from ..topics.records import Provenance
from ..topics.settings import Settings, git
from .headers import kept_url


def look_around(
    settings: Settings, launch_id: str, directory: str, clean: Callable[[str], str]
) -> Provenance:
    def ask(*words: str) -> str:
        return git("-C", directory, *words)

    root = remote = branch = ""
    if shared := ask("rev-parse", "--git-common-dir"):  # the same for every worktree
        folder = Path(os.path.realpath(Path(directory, shared)))
        root = str(folder.parent if folder.name == ".git" else folder)
        branch = ask("branch", "--show-current")
        if names := ask("remote").split():
            remote = ask("remote", "get-url", "origin" if "origin" in names else names[0])
    return Provenance(
        launch_id=launch_id,
        host=clean(socket.gethostname()),
        directory=clean(directory),
        git_root=clean(root) or None,
        git_remote=clean(kept_url(remote) if "://" in remote else remote) or None,
        git_branch=clean(branch) or None,
        labels={clean(name): clean(str(value)) for name, value in settings.labels.items()},
    )
