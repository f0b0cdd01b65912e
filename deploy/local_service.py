"""The life cycle that the broker and the database share."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from local_process import ClusterError, Server, is_free, wait_until_ready


class Service(ABC):
    """After `stop` or `kill`, `start` brings it back on the same port with the same data."""

    name: str

    def __init__(self, folder: Path, port: int, docker: bool) -> None:
        self.folder = folder.absolute()
        self.port = port
        self.docker = docker
        self.server: Server | None = None

    @abstractmethod
    def _launch(self) -> Server: ...

    @abstractmethod
    def _ready(self, server: Server) -> bool: ...

    def start(self) -> None:
        if not is_free(self.port):
            raise ClusterError(f"{self.name}'s port {self.port} is taken. Is this cluster running already?")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.server = server = self._launch()
        try:
            wait_until_ready(self.name, server, lambda: self._ready(server))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self.server:
            self.server.stop()
            self.server = None

    def kill(self) -> None:
        """Ends it as a crash would."""
        if self.server:
            self.server.kill()
            self.server = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
