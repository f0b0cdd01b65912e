"""One server of the local cluster as a container, through testcontainers.

testcontainers is imported late: without it, the cluster still runs as local processes.
"""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from local_process import LOOPBACK, STOP_SECONDS, ClusterError

MOUNT = "/data"


def docker_answers() -> bool:
    """Whether an engine runs Linux containers that share this machine's loopback and folders."""
    try:
        from testcontainers.core.docker_client import DockerClient
        from testcontainers.core.utils import inside_container

        docker = DockerClient(timeout=5)
        with contextlib.closing(docker.client):
            nearby = not inside_container() and docker.host() in ("localhost", LOOPBACK)
            return nearby and docker.client.info()["OSType"] == "linux"
    except Exception:  # a missing library, socket, permission or engine: each has its own type
        return False


class Container:
    """Runs `image` with `folder` at MOUNT, and publishes `port` on loopback under the same number."""

    def __init__(
        self, image: str, command: list[str], folder: Path, port: int, environment: Mapping[str, str]
    ) -> None:
        from docker.errors import DockerException
        from testcontainers.core.config import testcontainers_config
        from testcontainers.core.container import DockerContainer

        # The reaper holds the Docker socket and listens on every interface.
        testcontainers_config.ryuk_disabled = True
        self._container = DockerContainer(image, env=dict(environment)).with_command(command)
        self._container.with_volume_mapping(folder, MOUNT, "rw")
        self._container.with_kwargs(user=_owner(self._container.get_docker_client().client.info()))
        # with_bind_ports takes no address, but this mapping goes to docker-py, which does.
        ports: dict[str, Any] = {f"{port}/tcp": (LOOPBACK, port)}
        self._container.ports = ports
        try:
            self._container.start()
        except BaseException as error:
            self.kill()
            if isinstance(error, DockerException):
                raise ClusterError(
                    f"Docker could not run {image}: {error}\n"
                    "Set LOCAL_CLUSTER_RUNTIME=processes and use a new folder to do without Docker."
                ) from error
            raise

    def running(self) -> bool:
        self._container.reload()
        return self._container.status == "running"

    def output(self) -> str:
        return b"".join(self._container.get_logs()).decode(errors="replace")

    def stop(self) -> None:
        self._container.get_wrapped_container().stop(timeout=STOP_SECONDS)
        self.kill()

    def kill(self) -> None:
        self._container.stop(force=True)


def _owner(engine: Mapping[str, Any]) -> str:
    """The user inside the container who can write to this user's folders."""
    if sys.platform == "win32" or "name=rootless" in (engine.get("SecurityOptions") or ()):
        return "0"
    return f"{os.getuid()}:{os.getgid()}"
