"""Stands in for systemctl, launchctl and schtasks, so that no test reaches the machine's own.

    python service_stand_in.py STATE_FOLDER PROGRAM ARGUMENT...

Like the real ones, it runs the command line in the service's file, with none of the caller's variables.
"""

import contextlib
import json
import os
import plistlib
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree


def put_on_path(machine, answers=True):
    """Returns the state folder: `calls`, and a file for each service that is registered."""
    state = machine.folder.with_name(f"{machine.folder.name}-manager")
    (state / "bin").mkdir(parents=True)
    for name in ("systemctl", "launchctl", "schtasks"):
        command = f'exec {shlex.join([sys.executable, "-IS", __file__, str(state), name])} "$@"'
        refusal = "echo Failed to connect to bus >&2; exit 1"
        (state / "bin" / name).write_text(f"#!/bin/sh\n{command if answers else refusal}\n")
        (state / "bin" / name).chmod(0o755)
    machine.env["PATH"] = f"{state / 'bin'}{os.pathsep}{machine.env['PATH']}"
    return state


def registered(state):
    return sorted(path.stem for path in state.glob("*.json"))


def command_in(file):
    if file.suffix == ".plist":
        return plistlib.loads(file.read_bytes())["ProgramArguments"]
    if file.suffix == ".xml":
        task = ElementTree.parse(file)
        return shlex.split(" ".join(task.findtext(f".//{{*}}{name}") for name in ("Command", "Arguments")))
    [line] = re.findall(rb"^ExecStart=(.*)", file.read_bytes(), re.MULTILINE)
    words = (bare or quoted for quoted, bare in re.findall(rb'"([^"]*)"|(\S+)', line))
    words = (re.sub(rb"\\x(..)", lambda found: bytes([int(found[1], 16)]), word) for word in words)
    return [os.fsdecode(re.sub(rb"([%$])(.)", lambda it: it[1] * (it[1] == it[2]), word)) for word in words]


def _register(state, file):
    (state / f"{Path(file).stem}.json").write_text(json.dumps(command_in(Path(file))))


def _start(state, name):
    if not (state / f"{name}.pid").exists():
        command = json.loads((state / f"{name}.json").read_text())
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        env = {"HOME": os.environ["HOME"], "PATH": os.defpath}
        process = subprocess.Popen(command, env=env, cwd="/", start_new_session=True, **quiet)
        (state / f"{name}.pid").write_text(str(process.pid))


def _stop(state, name, unregister=False):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        pid = int((state / f"{name}.pid").read_text())
        (state / f"{name}.pid").unlink()
        os.killpg(pid, signal.SIGTERM)
    if unregister:
        (state / f"{name}.json").unlink()


def _obey(state, words):
    with (state / "calls").open("a") as calls:
        print(*words, file=calls)
    match words:
        case ["systemctl", "--user", "show-environment" | "daemon-reload"] | ["schtasks", "/Query"]:
            pass
        case ["launchctl", "print" | "enable", _]:
            pass
        case ["systemctl", "--user", "enable", file] | ["schtasks", "/Create", "/TN", _, "/XML", file, "/F"]:
            _register(state, file)
        case ["launchctl", "bootstrap", _, file] if Path(file).stem not in registered(state):
            _register(state, file)
        case ["systemctl", "--user", "restart", name]:
            _stop(state, Path(name).stem)
            _start(state, Path(name).stem)
        case ["launchctl", "kickstart", name] | ["schtasks", "/Run", "/TN", name]:
            _start(state, Path(name).name)
        case ["schtasks", "/Query", "/TN", name] if name in registered(state):
            pass
        case ["schtasks", "/End", "/TN", name]:
            _stop(state, name)
        case ["schtasks", "/Delete", "/TN", name, "/F"]:
            (state / f"{name}.json").unlink()
        case ["systemctl", "--user", "disable", "--now", name] | ["launchctl", "bootout", name]:
            _stop(state, Path(name).stem, unregister=True)
        case _:
            sys.exit(f"cannot do that: {words}")


if __name__ == "__main__":
    _obey(Path(sys.argv[1]), sys.argv[2:])
