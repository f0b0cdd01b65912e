"""One name for a repository, however it was cloned."""

import re
from functools import lru_cache

from ..topics.records import Provenance
from ..topics.rows import Workplace

URL = re.compile(r"\w[\w+.-]*://(?:[^/]*@)?(?P<host>[^/:]+)(?::\d*)?/+(?P<path>.+)")
SCP = re.compile(r"(?:[^/@]+@)?(?P<host>[^/:\\]{2,}):/*(?P<path>.+)")
# Forges that spell a repository differently over SSH.
RESPELLINGS = (
    (re.compile(r"^(?:alt)?ssh\.(github\.com|gitlab\.com|bitbucket\.org)/"), r"\1/"),
    (re.compile(r"^ssh\.dev\.azure\.com/v3/"), "dev.azure.com/"),
    (re.compile(r"^(dev\.azure\.com/.+)/_git/"), r"\1/"),
)


@lru_cache(256)
def repository_name(remote: str) -> str:
    """Such as `github.com/acme/shop`. A remote that is a local path names itself."""
    remote = remote.rstrip("/").removesuffix(".git")
    if not (found := URL.fullmatch(remote) or (None if "://" in remote else SCP.fullmatch(remote))):
        return remote.removeprefix("file://")
    name = f"{found['host']}/{found['path']}".lower()
    for pattern, replacement in RESPELLINGS:
        name = pattern.sub(replacement, name)
    return name


def workplace_of(launch: Provenance) -> Workplace:
    return Workplace(
        host=launch.host,
        directory=launch.directory,
        repository=_repository(launch),
        branch=launch.git_branch,
        labels=launch.labels,
    )


def place_in(provenance: Provenance, directory: str | None, repository: str | None) -> dict[str, str | None]:
    """The client's word beats the launch's, whose git facts hold only in its own work tree."""
    own, directory = _repository(provenance), directory or provenance.directory
    if _in_work_tree(directory, provenance) and repository in (None, own):
        return {"directory": directory, "repository": own, "branch": provenance.git_branch}
    return {"directory": directory, "repository": repository, "branch": None}


def _repository(launch: Provenance) -> str | None:
    return repository_name(launch.git_remote) if launch.git_remote else launch.git_root


def _in_work_tree(directory: str, launch: Provenance) -> bool:
    root = launch.git_root or launch.directory
    if _inside(directory, root) or _inside(directory, launch.directory):
        return True
    # A launch knows only the main worktree's root, and may have begun deep in a linked one.
    return _inside(launch.directory, directory) and not _inside(root, directory)


@lru_cache(256)
def _inside(path: str, folder: str) -> bool:
    inner, outer = (each.replace("\\", "/").rstrip("/") + "/" for each in (path, folder))
    return inner.startswith(outer)
