"""One name for a repository, however it was cloned."""

import re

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
        repository=repository_name(launch.git_remote) if launch.git_remote else launch.git_root,
        branch=launch.git_branch,
        labels=launch.labels,
    )
