"""Drives the installed `turnlog` command as a user would."""

import json
import os
import shutil
import subprocess
import sysconfig
import time
import uuid

SCRIPTS = sysconfig.get_path("scripts")
PROGRAM = shutil.which("turnlog", path=SCRIPTS) or "turnlog"
# Nothing else is inherited, so that a developer's keys, proxies and settings never reach a test.
INHERITED = ("SYSTEMROOT", "COMSPEC", "PATHEXT", "TMPDIR", "TEMP", "TMP")


def wait_for(check, what="the condition", seconds=60):
    """Polls until `check` returns something true, and returns that. A failed assert means "not yet"."""
    deadline = time.monotonic() + seconds
    while True:
        late = time.monotonic() > deadline
        try:
            if result := check():
                return result
        except AssertionError:
            if late:
                raise
        assert not late, f"gave up waiting for {what} after {seconds} s"
        time.sleep(0.2)


class Turnlog:
    """One laptop: its own HOME, TURNLOG_HOME and user. Keywords become environment variables."""

    def __init__(self, folder, **variables):
        folder.mkdir(parents=True, exist_ok=True)
        self.program = PROGRAM
        self.folder = folder
        self.home = folder / "turnlog-home"
        self.env = {name: os.environ[name] for name in INHERITED if name in os.environ} | {
            "PATH": os.pathsep.join([SCRIPTS, os.environ["PATH"]]),
            "LANG": "C.UTF-8",
            "HOME": str(folder),
            "USERPROFILE": str(folder),
            "TURNLOG_HOME": str(self.home),
            "TURNLOG_USER": f"user-{uuid.uuid4().hex[:8]}@example.com",
            **variables,
        }

    @property
    def user(self):
        return self.env["TURNLOG_USER"]

    def run(self, *words, check=True, env=None, cwd=None, input="", under=()):
        """Runs a command to its end. `env` adds variables; `under` is a command to run it with."""
        done = subprocess.run(
            [*under, self.program, *map(str, words)],
            env=self.env | (env or {}),
            cwd=cwd or self.folder,
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=180,
        )
        if check:
            assert done.returncode == 0, f"{words} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, *words, env=None, **options):
        """Starts a command and returns its Popen. The caller ends it."""
        options = {"cwd": self.folder, "stdin": subprocess.DEVNULL} | options
        return subprocess.Popen([self.program, *map(str, words)], env=self.env | (env or {}), **options)

    def export(self, table):
        """This user's rows."""
        lines = self.run("export", table, "--user", self.user).stdout.split("\n")
        return [json.loads(line) for line in lines if line]

    def wait_for_rows(self, table, count):
        """This user's rows, once there are at least `count`."""

        def enough():
            rows = self.export(table)
            assert len(rows) >= count, f"{table} has {len(rows)} of {count} rows"
            return rows

        return wait_for(enough, f"{count} rows in {table}")
