"""`turnlog doctor`."""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial

from ..agents.price_table import load_prices
from ..proxy_edge.exclusion import Exclusion
from ..proxy_edge.redact import Redactor
from ..topics import VERSION
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import doctor_clients, doctor_parts, output
from .doctor_findings import Check, Finding, carry_out

FORMAT = 1
LIMIT_S = 35  # above each check's own limit, so that it can end what it started
CONFIGURED = ("broker", "database", "dead_letters", "drift", "cxdb.sink", "cxdb.server")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def load_settings() -> Settings:
    """If they are broken, the variables that are sound and no file. A check then reports the fault."""
    with contextlib.suppress(UserError):
        return Settings()
    sound = {"TURNLOG_HOME": os.devnull}
    for name, value in os.environ.items():
        with contextlib.suppress(UserError):
            Settings(trial := {name: value} | sound)
            sound = trial
    settings = Settings(sound)
    settings.home = Settings.home_of(os.environ)
    return settings


def run(settings: Settings, args: Namespace) -> int:
    own = Check(["settings"], partial(_settings, settings), "correct that setting")
    found = carry_out([own, *doctor_clients.checks(settings), *doctor_parts.checks(settings)], LIMIT_S)
    if settings.config_file.parent != settings.home:  # the file may configure these
        unread = Finding("unknown", "see settings")
        found |= {name: unread for name in CONFIGURED if found[name].status == "skip"}
    clean = Redactor().text  # a client's or a server's error can quote a key
    found = {
        name: it._replace(summary=clean(_whole(it.summary)), remedy=it.remedy and clean(_whole(it.remedy)))
        for name, it in found.items()
    }
    failures = sum(finding.status == "fail" for finding in found.values())
    if args.json:
        checks = [{"id": name} | finding._asdict() for name, finding in found.items()]
        output.json_lines([{"version": FORMAT, "release": VERSION, "ok": not failures, "checks": checks}])
    else:
        output.lines([*_described(found), "", f"{output.plural(failures, 'failure')}."])
    return int(bool(failures))


def _whole(text: str) -> str:
    """A path may hold bytes that are no characters."""
    return text.encode(errors="replace").decode()


def _settings(settings: Settings) -> list[Finding]:
    Settings()
    Redactor(settings.redact)
    load_prices(settings)
    if fault := Exclusion(settings.exclude).fault:
        raise UserError(fault)
    data = {"mode": "team" if settings.kafka else "embedded", "home": str(settings.home)}
    return [Finding("ok", f"turnlog {VERSION}, {data['mode']} mode, in {settings.home}", None, data)]


def _described(found: dict[str, Finding]) -> Iterator[str]:
    for name, (status, summary, remedy, _) in found.items():
        yield f"{status.upper() if status == 'fail' else status:9}{name:16}{summary}"
        if remedy:
            yield f"{'':25}-> {remedy}"
