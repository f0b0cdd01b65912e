"""One PostgreSQL server on loopback, with UTF-8 databases and password logins only."""

import contextlib
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psycopg
from local_container import MOUNT, Container
from local_process import LOOPBACK, ClusterError, Process, Server, run
from local_service import Service
from psycopg import sql

IMAGE = "postgres:17"
ROLE = "turnlog"
INITDB_OPTIONS = ["--encoding=UTF8", "--auth=scram-sha-256"]
LOCALE = {"linux": "C.UTF-8", "darwin": "en_US.UTF-8"}.get(sys.platform, "C")
# Most packages keep the server's programs off PATH.
PLACES = [
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "C:/Program Files/PostgreSQL/*/bin",
]


def find_programs() -> Path:
    places = [place for pattern in PLACES for place in glob.glob(pattern)]
    places.sort(key=lambda place: [int(number) for number in re.findall(r"\d+", place)], reverse=True)
    for place in [*os.get_exec_path(), *places]:
        if shutil.which("initdb", path=place) and shutil.which("postgres", path=place):
            return Path(place)
    raise ClusterError(
        "PostgreSQL's server programs (initdb, postgres) were not found. Put them on PATH, "
        "or install them (Debian: apt install postgresql; macOS: brew install postgresql)."
    )


class Postgres(Service):
    name = "PostgreSQL"

    def __init__(self, folder: Path, port: int, password: str, docker: bool = False) -> None:
        super().__init__(folder, port, docker)
        self._password = password

    def url(self, database: str) -> str:
        return f"postgresql://{ROLE}:{self._password}@{LOOPBACK}:{self.port}/{database}"

    def create_database(self, name: str) -> str:
        """Returns the database's URL. One that exists is left as it is."""
        with self._connect() as admin, contextlib.suppress(psycopg.errors.DuplicateDatabase):
            admin.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return self.url(name)

    def drop_database(self, name: str) -> None:
        with self._connect() as admin:
            admin.execute(sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(name)))

    def _connect(self) -> psycopg.Connection:
        return psycopg.connect(self.url("postgres"), autocommit=True, connect_timeout=10)

    def _launch(self) -> Server:
        return self._in_container() if self.docker else self._as_process()

    def _ready(self, server: Server) -> bool:
        try:
            self._connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def _as_process(self) -> Server:
        programs = find_programs()
        with _unprivileged(self.folder) as (folder, options):
            if not (self.folder / "data" / "PG_VERSION").exists():
                self._initialize(programs, folder, options)
            command = [str(programs / "postgres"), "-D", f"{folder}/data", "-p", str(self.port)]
            command += ["-c", f"listen_addresses={LOOPBACK}", "-c", "unix_socket_directories="]
            # SIGTERM would wait for every client to leave. SIGKILL would leave backends that block the
            # next start; SIGQUIT ends them too, and still forces crash recovery.
            return Process(command, self.folder / "server.log", "SIGINT", "SIGQUIT", **options)

    def _initialize(self, programs: Path, folder: str, options: dict[str, Any]) -> None:
        password_file = self.folder / "password"
        password_file.touch(mode=0o600)
        password_file.write_text(self._password, "utf-8")
        if "user" in options:
            shutil.chown(password_file, options["user"])
        command = [str(programs / "initdb"), *INITDB_OPTIONS, f"--locale={LOCALE}", f"--username={ROLE}"]
        command += [f"--pwfile={folder}/password", f"--pgdata={folder}/data"]
        try:
            run("prepare PostgreSQL's folder", command, **options)
        finally:
            password_file.unlink()

    def _in_container(self) -> Server:
        environment = {
            "PGDATA": f"{MOUNT}/data",
            "POSTGRES_USER": ROLE,
            "POSTGRES_PASSWORD": self._password,
            "POSTGRES_INITDB_ARGS": " ".join(INITDB_OPTIONS),
            "PGPORT": str(self.port),
        }
        return Container(IMAGE, ["postgres"], self.folder, self.port, environment)


@contextlib.contextmanager
def _unprivileged(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """PostgreSQL refuses to run as root. Yields its name for `folder`, and options for Popen."""
    if sys.platform != "linux" or os.geteuid() != 0:
        yield str(folder), {}
        return
    import pwd

    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        account = pwd.getpwnam("nobody")
    os.chown(folder, account.pw_uid, account.pw_gid)
    # That account may not cross the folders above, such as root's home, so it gets this one already open.
    handle = os.open(folder, os.O_RDONLY)
    identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    try:
        yield f"/proc/self/fd/{handle}", {**identity, "pass_fds": [handle], "cwd": "/"}
    finally:
        os.close(handle)
