"""Settings: TURNLOG_* variables, then the invitation, then config.toml in the home folder, then defaults.

Every launch reads them before its child starts, so this module imports nothing slow.
"""

import contextlib
import getpass
import os
import re
import subprocess
import tomllib
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from . import invitation
from .errors import UserError

DEFAULTS: dict[str, Any] = {
    "user": "",
    "kafka": "",
    "kafka_tls": False,  # an authority or a login turns it on too
    "kafka_ca": "",
    "kafka_mechanism": "SCRAM-SHA-512",
    "kafka_username": "",
    "kafka_password": "",
    "public_kafka": "",  # what invitations name, if laptops reach the broker at another address
    "require_signatures": False,
    "database_url": "",
    "cxdb_url": "",
    "cxdb_token": "",
    "topic_prefix": "turnlog",
    "partitions": 12,
    "replication": -1,  # the broker's default
    "topic_retention_days": 30,
    "retention_days": 0,  # for ever
    "cache_mb": 80,
    "metrics": "127.0.0.1:9464",
    "labels": {},
    "redact": [],
    "exclude": [],
    "usage_only": False,
    "spool_cap_mb": 1024,
    "exit_wait_s": 3,
    "prices": {},
    "people": "",
    "time_zone": "UTC",
    "budgets": [],
    "budget_webhook": "",
    "dashboard_url": "",
    "oidc_issuer": "",
    "oidc_client_id": "",
    "oidc_client_secret": "",
    "oidc_domains": "",
}
# The variables that no agent is given.
SECRET_VARIABLES = (invitation.VARIABLE, "TURNLOG_KAFKA_PASSWORD", "TURNLOG_OIDC_CLIENT_SECRET")
KINDS = {
    str: "a quoted string",
    int: "a whole number",
    bool: "true or false",
    dict: "a table",
    list: "a list",
}
SWITCHES = {"1": True, "true": True, "0": False, "false": False}
# What parts a list in a variable. Its entries add to the file's, so no variable can undo a protection.
SEPARATORS = {"redact": r"\r?\n", "exclude": rf"\r?\n|{os.pathsep}"}
SHAPES = {
    "user": (r"[^\x00-\x1f]{0,256}", "one line of at most 256 characters"),
    "kafka_mechanism": (r"SCRAM-SHA-(256|512)|PLAIN", "SCRAM-SHA-512, SCRAM-SHA-256 or PLAIN"),
    "topic_prefix": (r"[A-Za-z0-9._-]{1,200}", "letters, digits, dots, hyphens and underscores"),
    "partitions": (r"[1-9][0-9]{0,4}", "from 1 to 99999"),
    "replication": (r"-1|[1-9][0-9]?", "from 1 to 99, or -1 for the broker's default"),
    "topic_retention_days": (r"[0-9]{1,5}", "a number of days, or 0 for ever"),
    "cache_mb": (r"[0-9]{1,7}", "a number of MiB"),
    "retention_days": (r"[0-9]{1,5}", "a number of days, or 0 for ever"),
}


class Settings:
    kafka: str
    kafka_tls: bool
    kafka_ca: str
    kafka_mechanism: str
    kafka_username: str
    kafka_password: str
    public_kafka: str
    require_signatures: bool
    database_url: str
    cxdb_url: str
    cxdb_token: str
    topic_prefix: str
    partitions: int
    replication: int
    topic_retention_days: int
    retention_days: int
    metrics: str
    cache_mb: int
    labels: dict[str, Any]
    redact: list[str]
    exclude: list[str]
    usage_only: bool
    spool_cap_mb: int
    exit_wait_s: int
    prices: dict[str, Any]
    people: str
    time_zone: str
    budgets: list[Any]
    budget_webhook: str
    dashboard_url: str
    oidc_issuer: str
    oidc_client_id: str
    oidc_client_secret: str
    oidc_domains: str

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self.home = self.home_of(environ)
        self.config_file = self.home / "config.toml"
        self.invitation = _invitation(self.home, environ)
        invited = self.invitation.settings() if self.invitation else {}
        values = DEFAULTS | _from_file(self.config_file) | invited | _from_environment(environ)
        if self.invitation:  # workers would reject its records under any other name
            values["user"] = self.invitation.user
        for name, separator in SEPARATORS.items():
            entries = re.split(separator, environ.get(f"TURNLOG_{name.upper()}", ""))
            values[name] = [*values[name], *filter(str.strip, entries)]
        for name, (pattern, wanted) in SHAPES.items():
            if not re.fullmatch(pattern, str(values[name])):
                raise UserError(f"the setting {name} must be {wanted}, not {values[name]!r}")
        self._named_user: str = values.pop("user")
        vars(self).update(values)

    @staticmethod
    def home_of(environ: Mapping[str, str]) -> Path:
        return Path(environ.get("TURNLOG_HOME") or "~/.turnlog").expanduser().absolute()

    def for_agents(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Without Kafka's secrets. What a nested launch records still joins the spool that this one ships."""
        kept = {name: value for name, value in environ.items() if name not in SECRET_VARIABLES}
        if self.invitation and invitation.VARIABLE in environ:
            kept |= {"TURNLOG_KAFKA": self.kafka, "TURNLOG_KAFKA_TLS": "1", "TURNLOG_USER": self.user}
        return kept

    def expiry(self) -> datetime | None:
        """Sessions with no record since then are erased."""
        return datetime.now(UTC) - timedelta(days=self.retention_days) if self.retention_days else None

    def private_file(self, name: str) -> Path:
        """A file in the home folder, created so that only its owner can read it."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.home / name
        # Never open an existing file: closing it would drop this process's SQLite locks on it.
        with contextlib.suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
        return path

    @cached_property
    def user(self) -> str:
        """Whose traffic this is. A guess is saved, so that one home stays one user."""
        if self._named_user:
            return self._named_user
        saved = self.private_file("user")
        if not (user := saved.read_text("utf-8-sig").strip()):
            user = git("config", "--global", "user.email") or getpass.getuser()
            saved.write_text(user, "utf-8")
        return user


def git(*words: str) -> str:
    """What a git command prints, or nothing if it fails or git is missing."""
    try:
        done = subprocess.run(["git", *words], stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.decode(errors="replace").strip()


def _invitation(home: Path, environ: Mapping[str, str]) -> invitation.Invitation | None:
    if text := environ.get(invitation.VARIABLE, "").strip():
        return invitation.parse(text, invitation.VARIABLE)
    return invitation.read(home / invitation.FILE)


def _from_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as TOML in UTF-8: {error}") from error
    for name, value in values.items():
        if name not in DEFAULTS:
            raise UserError(f"{path}: unknown setting {name!r}; the settings are {', '.join(DEFAULTS)}")
        if type(value) is not (wanted := type(DEFAULTS[name])):
            raise UserError(f"{path}: {name} must be {KINDS[wanted]}")
    return values


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, default in DEFAULTS.items():
        variable = f"TURNLOG_{name.upper()}"
        if not (text := environ.get(variable, "").strip()) or isinstance(default, dict | list):
            continue
        if isinstance(default, bool):
            if text.lower() not in SWITCHES:
                raise UserError(f"{variable} must be true or false, not {text!r}")
            values[name] = SWITCHES[text.lower()]
            continue
        if isinstance(default, int) and not re.fullmatch(r"-?[0-9]+", text):
            raise UserError(f"{variable} must be a whole number, not {text!r}")
        values[name] = type(default)(text)
    if pairs := [
        pair.partition("=") for pair in environ.get("TURNLOG_LABELS", "").split(",") if pair.strip()
    ]:
        values["labels"] = {name.strip(): value.strip() for name, _, value in pairs}
    return values
