"""User services under systemd, launchd and Task Scheduler. None needs an administrator."""

import contextlib
import getpass
import os
import plistlib
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

from ..proxy_edge.membership import SERVICES, Service
from ..topics.errors import UserError
from ..topics.files import save

MODULE = "turnlog.cli.daemon"
CALL_TIMEOUT_S = 60
RESTART_S = 10

UNIT = """[Unit]
Description=turnlog {service}
StartLimitIntervalSec=0

[Service]
ExecStart={command}
Restart=on-failure
RestartSec={restart}
TimeoutStopSec=10

[Install]
WantedBy=default.target
"""
# By default a task stops on battery and after three days. The timer restarts one that has failed.
TASK = """<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo><Description>turnlog {service}</Description></RegistrationInfo>
  <Triggers>
    <LogonTrigger><UserId>{user}</UserId></LogonTrigger>
    <TimeTrigger>
      <Repetition><Interval>PT5M</Interval></Repetition>
      <StartBoundary>2020-01-01T00:00:00</StartBoundary>
    </TimeTrigger>
  </Triggers>
  <Principals>
    <Principal id="Author">
      <UserId>{user}</UserId>
      <LogonType>InteractiveToken</LogonType>
      <RunLevel>LeastPrivilege</RunLevel>
    </Principal>
  </Principals>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
  </Settings>
  <Actions Context="Author">
    <Exec><Command>{program}</Command><Arguments>{arguments}</Arguments></Exec>
  </Actions>
</Task>
"""


class Manager(ABC):
    """Each method raises UserError with what the manager's program said."""

    name: str
    folder: Path
    suffix: str

    def __init__(self, home: Path, environ: Mapping[str, str]) -> None:
        self._home, self._environ = home, environ

    @abstractmethod
    def greet(self) -> None:
        """Changes nothing."""

    @abstractmethod
    def definition(self, service: Service) -> bytes: ...

    @abstractmethod
    def _start(self, service: Service) -> None:
        """Now, in place of a running one, and at each login."""

    @abstractmethod
    def _stop(self, service: Service) -> None: ...

    def file(self, service: Service) -> Path:
        return self.folder / f"{_label(service)}{self.suffix}"

    def command(self, service: Service) -> list[str]:
        return [sys.executable, "-E", "-P", "-m", MODULE, service, str(self._home)]

    def install(self) -> None:
        for service in SERVICES:
            save(self.file(service), self.definition(service), 0o644)
            self._start(service)

    def remove(self) -> bool:
        """Says whether there were any. A manager that does not answer forgets them with their files."""
        found: list[Service] = [service for service in SERVICES if self.file(service).exists()]
        for service in found:
            with contextlib.suppress(UserError):
                self._stop(service)
            self.file(service).unlink()
        return bool(found)


class Systemd(Manager):
    name, suffix = "systemd", ".service"

    def __init__(self, home: Path, environ: Mapping[str, str]) -> None:
        super().__init__(home, environ)
        self.folder = Path(environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user")

    def greet(self) -> None:
        _call("systemctl", "--user", "show-environment")

    def definition(self, service: Service) -> bytes:
        # Behind `env`, since systemd takes no quote or backslash in the name of the program itself.
        command = " ".join(["/usr/bin/env", *map(_for_systemd, self.command(service))])
        return UNIT.format(service=service, command=command, restart=RESTART_S).encode()

    def _start(self, service: Service) -> None:
        # By its path, which also works if the manager has another XDG_CONFIG_HOME. This reloads it too.
        _call("systemctl", "--user", "enable", str(self.file(service)))
        _call("systemctl", "--user", "restart", self.file(service).name)

    def _stop(self, service: Service) -> None:
        _call("systemctl", "--user", "disable", "--now", self.file(service).name)

    def remove(self) -> bool:
        found, wants = super().remove(), self.folder / "default.target.wants"
        for service in SERVICES:
            (wants / self.file(service).name).unlink(missing_ok=True)
        if found:
            with contextlib.suppress(OSError):
                wants.rmdir()
            with contextlib.suppress(UserError):
                _call("systemctl", "--user", "daemon-reload")
        return found


class Launchd(Manager):
    name, suffix = "launchd", ".plist"

    def __init__(self, home: Path, environ: Mapping[str, str]) -> None:
        super().__init__(home, environ)
        self.folder = Path.home() / "Library" / "LaunchAgents"
        self._domain = f"gui/{0 if sys.platform == 'win32' else os.getuid()}"

    def greet(self) -> None:
        _call("launchctl", "print", self._domain)

    def definition(self, service: Service) -> bytes:
        return plistlib.dumps(
            {
                "Label": _label(service),
                "ProgramArguments": self.command(service),
                "RunAtLoad": True,
                "KeepAlive": {"SuccessfulExit": False},
                "ThrottleInterval": RESTART_S,
            }
        )

    def _start(self, service: Service) -> None:
        with contextlib.suppress(UserError):  # it was not loaded
            self._stop(service)
        _call("launchctl", "enable", f"{self._domain}/{_label(service)}")
        deadline = time.monotonic() + RESTART_S
        while True:  # `bootout` can return before the old one is gone, and until then this fails
            try:
                _call("launchctl", "bootstrap", self._domain, str(self.file(service)))
                break
            except UserError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.5)
        _call("launchctl", "kickstart", f"{self._domain}/{_label(service)}")  # RunAtLoad does not always fire

    def _stop(self, service: Service) -> None:
        _call("launchctl", "bootout", f"{self._domain}/{_label(service)}")


class TaskScheduler(Manager):
    name, suffix = "Task Scheduler", ".xml"

    def __init__(self, home: Path, environ: Mapping[str, str]) -> None:
        super().__init__(home, environ)
        self.folder = home

    def greet(self) -> None:
        _call("schtasks", "/Query")

    def definition(self, service: Service) -> bytes:
        program, *arguments = self.command(service)
        if (windowless := Path(program).with_name("pythonw.exe")).exists():
            program = str(windowless)
        user = "\\".join(filter(None, [self._environ.get("USERDOMAIN"), getpass.getuser()]))
        texts = {"user": user, "program": f'"{program}"', "arguments": subprocess.list2cmdline(arguments)}
        return TASK.format(service=service, **{key: escape(it) for key, it in texts.items()}).encode("utf-16")

    def _start(self, service: Service) -> None:
        _call("schtasks", "/Create", "/TN", _label(service), "/XML", str(self.file(service)), "/F")
        with contextlib.suppress(UserError):  # it was not running
            _call("schtasks", "/End", "/TN", _label(service))
        _call("schtasks", "/Run", "/TN", _label(service))

    def _stop(self, service: Service) -> None:
        with contextlib.suppress(UserError):
            _call("schtasks", "/End", "/TN", _label(service))
        _call("schtasks", "/Delete", "/TN", _label(service), "/F")

    def remove(self) -> bool:
        """The scheduler keeps its own copy of a task, so the files say nothing."""
        found = False
        for service in SERVICES:
            try:
                _call("schtasks", "/Query", "/TN", _label(service))
            except UserError:
                pass
            else:
                self._stop(service)
                found = True
            self.file(service).unlink(missing_ok=True)
        return found


def manager(home: Path, environ: Mapping[str, str]) -> Manager:
    return {"darwin": Launchd, "win32": TaskScheduler}.get(sys.platform, Systemd)(home, environ)


def _label(service: Service) -> str:
    return f"turnlog-{service}"


def _for_systemd(word: str) -> str:
    """As systemd.service(5) reads a command line: C escapes, then % specifiers, then $ variables."""
    plain = bytes(range(32, 127)).translate(None, b'"\\')
    text = "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f'"{text}"'.replace("%", "%%").replace("$", "$$")


def _call(*words: str) -> None:
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=CALL_TIMEOUT_S)
    except FileNotFoundError:
        raise UserError(f"there is no {words[0]}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{words[0]} failed: {error}") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
        raise UserError(f"`{' '.join(words)}` failed: {said or done.returncode}")
