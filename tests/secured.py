"""The deployment's broker, with TLS, SCRAM and ACLs, and teams on it."""

import asyncio
import subprocess
import sys

from harness import Turnlog
from local_kafka import QUICK_START, Kafka
from local_process import free_ports
from team import Team

from turnlog.cli.provision import worker_rights
from turnlog.topics import invitation, kafka
from turnlog.topics.admission import admitting
from turnlog.topics.logins import Logins
from turnlog.topics.settings import Settings


class SecuredKafka(Kafka):
    """Set up by the commands that deploy/compose.yaml runs. `address` is the port for laptops."""

    java_options = (QUICK_START,)

    def __init__(self, folder):
        port, inside, local = free_ports(3)
        super().__init__(folder / "broker", port)
        self.root, self.local = folder / "secrets", f"127.0.0.1:{local}"
        self.provision(
            *("files", "--host", "127.0.0.1", "--port", port, "--bind", "127.0.0.1", "--data", "data"),
            *("--inside", f"127.0.0.1:{inside}", "--controller", self.controller),
        )
        lines = (self.root / "kafka" / "server.properties").read_text().splitlines()
        self.settings = dict(line.split("=", 1) for line in lines)

    def provision(self, step, *words):
        command = [sys.executable, "-m", "turnlog.cli.provision", step, self.root, "--local", self.local]
        return subprocess.check_output([*map(str, [*command, *words])], env=Turnlog(self.folder).env)

    def start(self):
        super().start()
        self.provision("kafka")

    def login(self, name):
        """The variables of `admin` or `worker`."""
        settings = Settings({"TURNLOG_HOME": str(self.root / name)})
        names = "kafka", "public_kafka", "kafka_ca", "kafka_username", "kafka_password", "require_signatures"
        return {f"TURNLOG_{name.upper()}": str(getattr(settings, name)) for name in names}


class SecuredTeam(Team):
    """Its topics exist, and its workers have the deployment's few rights and require signatures.

    `admin` is a machine with the administrator's login and the database.
    """

    def __init__(self, folder, broker, database_url):
        super().__init__(folder, broker.address, database_url)
        self.broker = broker
        self.admin = self.laptop(**broker.login("admin"))
        self.settings = Settings(self.admin.env)
        self.env |= broker.login("worker")
        asyncio.run(kafka.create_missing_topics(self.settings))
        self.add_login("worker", self.env["TURNLOG_KAFKA_PASSWORD"], worker_rights(self.settings))

    def __exit__(self, *error):
        for worker in self.workers:
            worker.kill()  # a clean stop takes seconds, and nobody else uses their group
        super().__exit__(*error)

    def add_login(self, login, password, rights):
        async def adding():
            async with kafka.inspecting(self.settings) as broker:
                await Logins(broker.admin, "SCRAM-SHA-512").create(login, password, rights)

        asyncio.run(adding())

    def invite(self, user):
        """An `Invitation`, as `turnlog invite` makes it. Its `line()` is what that prints."""

        async def inviting():
            async with admitting(self.settings) as admission:
                return await admission.invite(user)

        return asyncio.run(inviting())

    def stranger(self, name):
        """A machine that has no setting of this team, and no user."""
        machine = Turnlog(self.folder / name)
        del machine.env["TURNLOG_USER"]
        return machine

    def invited(self, user):
        """A laptop that has only its invitation, in its home."""
        made = self.invite(user)
        machine = Turnlog(self.folder / made.id, TURNLOG_USER=user)
        Settings(machine.env).private_file(invitation.FILE).write_text(made.line())
        return machine
