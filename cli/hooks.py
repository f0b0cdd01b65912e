"""`turnlog hooks`. The hook command itself is `sources/hook.py`."""

import os
from argparse import ArgumentParser, Namespace

from ..sources import hook_settings
from ..topics.errors import UserError
from ..topics.records import Client
from ..topics.settings import DEFAULTS, Settings
from . import output

CLIENTS: dict[str, Client] = {"claude": "claude-code", "codex": "codex"}
NEWS = {
    ("install", True): "installed in",
    ("install", False): "already installed in",
    ("uninstall", True): "removed from",
    ("uninstall", False): "not installed in",
}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["install", "uninstall", "status"])
    parser.add_argument("client", nargs="?", choices=list(CLIENTS), help="default: both")


def run(settings: Settings, args: Namespace) -> None:
    faults = []
    for name in [args.client] if args.client else CLIENTS:
        try:
            output.lines(f"{name}: {line}" for line in _carry_out(settings, args.action, CLIENTS[name]))
        except UserError as error:  # the other client's file may be sound
            faults.append(str(error))
    variables = [name for name in (f"TURNLOG_{each.upper()}" for each in DEFAULTS) if os.environ.get(name)]
    if args.action == "install" and variables:
        advice = f"so put these in {settings.config_file}: {', '.join(variables)}"
        output.lines([f"A client that is started elsewhere lacks this shell's variables, {advice}"])
    if faults:
        raise UserError("; ".join(faults))


def _carry_out(settings: Settings, action: str, client: Client) -> list[str]:
    if action == "status":
        found = hook_settings.status(settings, client)
        return [f"{found.state} ({found.file})", *filter(None, [found.advice])]
    changed = (hook_settings.install if action == "install" else hook_settings.uninstall)(settings, client)
    lines = [f"hooks {NEWS[action, changed]} {hook_settings.settings_file(client)}"]
    if action == "install" and client == "codex" and changed:  # an earlier trust is for another command
        lines.append(hook_settings.TRUST)
    elif action == "install":
        lines += filter(None, [hook_settings.status(settings, client).advice])
    return lines
