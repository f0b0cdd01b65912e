"""Team mode for one test: workers and laptops that share topics and a database of their own."""

import subprocess
import uuid

from harness import Turnlog, wait_for


class Worker:
    def __init__(self, turnlog):
        self._log = turnlog.folder / "worker.log"
        with self._log.open("wb") as log:
            self.process = turnlog.start("worker", stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text("utf-8", errors="replace")

    def wait_until_ready(self):
        wait_for(lambda: "worker is ready" in self.log or self.process.poll() is not None, "the worker")
        assert self.process.poll() is None, f"the worker exited {self.process.returncode}:\n{self.log}"

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        """kill -9."""
        self.process.kill()
        self.process.wait()


class Team:
    """A context manager that ends its workers. It starts none by itself."""

    def __init__(self, folder, kafka, database_url):
        self.folder = folder
        self.kafka = kafka
        self.database_url = database_url
        self.topic_prefix = f"test-{uuid.uuid4().hex[:8]}"
        self.env = {
            "TURNLOG_KAFKA": kafka,
            "TURNLOG_DATABASE_URL": database_url,
            "TURNLOG_TOPIC_PREFIX": self.topic_prefix,
            "TURNLOG_PARTITIONS": "3",
            "TURNLOG_METRICS": "127.0.0.1:0",
        }
        self.workers = []

    def laptop(self, **variables):
        """A new member of the team."""
        return Turnlog(self.folder / uuid.uuid4().hex[:8], **self.env | variables)

    def start_worker(self, wait=True, program=None, **variables):
        machine = self.laptop(**variables)
        machine.program = program or machine.program
        worker = Worker(machine)
        self.workers.append(worker)
        if wait:
            worker.wait_until_ready()
        return worker

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        for worker in self.workers:
            print(f"--- worker {worker.process.pid} ---\n{worker.log}")  # pytest shows it after a failure

    def stop(self):
        for worker in self.workers:
            try:
                worker.stop()
            except subprocess.TimeoutExpired:
                worker.kill()
