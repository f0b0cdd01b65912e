"""Routes Claude Code, whose settings files beat the environment.

The environment is enough unless a file that is known here sets the base URL. Only then is
`--settings` added. So a gateway that is set in some other place wins, and is never replaced.
"""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import dotenv
from .network import proxy_setting
from .plan import (
    Option,
    Plan,
    as_first_party,
    before_dashes,
    contested,
    last_option,
    options,
    routed,
    unrouted,
)
from .routes import Routes

BASE_URL = "ANTHROPIC_BASE_URL"
OVERRIDDEN = (BASE_URL, "NO_PROXY", "no_proxy")
# Each of these makes the client ignore the base URL.
OTHER_PROVIDERS = {
    "CLAUDE_CODE_USE_BEDROCK": "Amazon Bedrock",
    "CLAUDE_CODE_USE_MANTLE": "Amazon Bedrock",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "AWS",
    "CLAUDE_CODE_USE_VERTEX": "Google Vertex AI",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "Google Cloud",
    "CLAUDE_CODE_USE_FOUNDRY": "Microsoft Foundry",
}
# A background session would keep the edge's address after the edge has gone.
BACKGROUND = "background sessions outlive the edge; `turnlog edge` can record them"
CLOUD = "the session runs in the cloud"
BYPASS_FLAGS = {
    "--bg": BACKGROUND,
    "--background": BACKGROUND,
    "--tmux": "a --tmux session outlives the edge; start turnlog inside tmux",
    "--desktop": "the session runs in the desktop app",
    "--cloud": CLOUD,
    "--environment": CLOUD,
}
# These run untouched: with `--settings` in front, some would be taken for a prompt.
SUBCOMMANDS = {
    **dict.fromkeys(("agents", "attach", "respawn"), BACKGROUND),
    "ultrareview": CLOUD,
    **dict.fromkeys(("accept-program", "auth", "auto-mode", "daemon", "doctor", "gateway", "import"), ""),
    **dict.fromkeys(("install", "kill", "logs", "mcp", "plugin", "plugins", "purge", "rm"), ""),
    **dict.fromkeys(("setup-token", "stop", "update", "upgrade"), ""),
}
MANAGED_FOLDER = Path(
    {"darwin": "/Library/Application Support/ClaudeCode", "win32": r"C:\Program Files\ClaudeCode"}.get(
        sys.platform, "/etc/claude-code"
    )
)
# In a permission rule, one leading slash means the folder of the settings file.
ANCHORED_RULE = re.compile(r"^(Read|Edit|Write|NotebookEdit)\(/(?!/)")

Layers = dict[Path, dict[str, str]]  # each file's `env`, weakest first


def plan(arguments: list[str], environ: Mapping[str, str], port: int) -> Plan:
    if arguments and arguments[0] in SUBCOMMANDS:
        return unrouted(arguments, environ, SUBCOMMANDS[arguments[0]])
    flags = [word.partition("=")[0] for word in before_dashes(arguments)]
    if reason := next((BYPASS_FLAGS[flag] for flag in flags if flag in BYPASS_FLAGS), None):
        return unrouted(arguments, environ, reason)
    option = last_option(arguments, "--settings")
    own = _own_settings(option.value) if option else {}
    if own is None:
        return unrouted(arguments, environ, "--settings is not a readable JSON object")
    personal, project = _layers(environ, _sources(arguments))
    managed = _managed_layers(environ)
    if "-p" not in flags and "--print" not in flags and os.isatty(1) and not _trusted(environ):
        # The client holds these back until the user trusts the folder. The edge must not obey them first.
        if path := _setting_base_url(project):
            return unrouted(arguments, environ, f"{path} sets {BASE_URL} in a folder that is not trusted yet")
        project = {}
    from_files = _merged(personal | project) | _env(own)
    effective = {**environ, **from_files, **_merged(managed)}
    if proxy := proxy_setting(effective, "https") or proxy_setting(effective, "http"):
        effective |= {"https_proxy": proxy, "http_proxy": proxy}  # it uses one proxy for both
    if reason := _forced_bypass(effective, managed):
        result = unrouted(arguments, environ, reason)
    else:
        result = _routed(arguments, environ, Routes(port, effective), effective)
    overrides = {n: result.environ[n] for n in OVERRIDDEN if n in from_files and n in result.environ}
    if result.routes and overrides:
        return _with_settings(result, option, own | {"env": _env(own) | overrides})
    if option and not _is_inline(option.value) and not Path(option.value).is_file():
        return _with_settings(result, option, own)  # it was a pipe, and has been read
    return result


def _routed(
    arguments: list[str], environ: Mapping[str, str], routes: Routes, effective: Mapping[str, str]
) -> Plan:
    """The client needs its own variable, even where that is contested for the programs that it starts."""
    result = as_first_party(
        routed(arguments, environ, routes, effective, contested(routes, []).keys() - {BASE_URL})
    )
    if result.routes and BASE_URL not in routes.configured and (path := dotenv.in_reach([]).get(BASE_URL)):
        notice = f"in programs that Claude Code starts, turnlog's {BASE_URL} beats the one in {path}"
        return result._replace(notice=notice)
    return result


def bypass_of_variables(environ: Mapping[str, str]) -> str:
    """Why Claude Code would miss the edge if it were given only the variables, or nothing."""
    personal, project = _layers(environ, ["user", "project", "local"])
    managed = _managed_layers(environ)
    if reason := _forced_bypass({**environ, **_merged(personal | project | managed)}, managed):
        return reason
    path = _setting_base_url(personal | project)
    return f"{path} sets {BASE_URL}; use `turnlog claude`" if path else ""


def _forced_bypass(effective: Mapping[str, str], managed: Layers) -> str:
    for variable, provider in OTHER_PROVIDERS.items():
        if effective.get(variable, "").strip().lower() in ("1", "true", "yes", "on"):
            return f"{variable} sends its calls to {provider}"
    if effective.get("ANTHROPIC_UNIX_SOCKET"):
        return "ANTHROPIC_UNIX_SOCKET sends its calls to a socket"
    path = _setting_base_url(managed)
    return f"the managed settings in {path} set {BASE_URL}" if path else ""


def _with_settings(result: Plan, option: Option | None, settings: dict[str, Any]) -> Plan:
    """Passes settings in a private file, since the user's own may hold secrets. The last flag wins."""
    import tempfile

    try:
        descriptor, path = tempfile.mkstemp(".json", "turnlog-")
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump(settings, file)
    except OSError as error:
        return result._replace(notice=f"not recording: cannot write a settings file: {error}")
    arguments = list(result.arguments)
    # A first word may be a subcommand of a later release, which has to stay first.
    at = int(bool(arguments) and not arguments[0].startswith("-"))
    start, end = (option.start, option.end) if option else (at, at)
    arguments[start:end] = ["--settings", path]
    return result._replace(arguments=arguments, scratch=path)


def _own_settings(value: str) -> dict[str, Any] | None:
    """The content of the user's `--settings`, in a form that means the same in another folder."""
    try:
        settings = json.loads(value if _is_inline(value) else Path(value).read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(settings, dict):
        return None
    if _is_inline(value):
        return settings
    folder = Path(value).absolute().parent
    root = re.sub(r"^(\w):", lambda drive: f"/{drive[1].lower()}", folder.as_posix()).rstrip("/")
    for rules in _table(settings, "permissions").values():
        if isinstance(rules, list):
            rules[:] = [
                ANCHORED_RULE.sub(lambda tool: f"{tool[1]}(/{root}/", rule) if isinstance(rule, str) else rule
                for rule in rules
            ]
    return settings


def _is_inline(value: str) -> bool:
    return value.lstrip().startswith("{")


def _sources(arguments: list[str]) -> list[str]:
    if "--restricted" in before_dashes(arguments):
        return []
    lists = ["user,project,local", *(option.value for option in options(arguments, "--setting-sources"))]
    return [source.strip() for source in lists[-1].split(",")]


def _layers(environ: Mapping[str, str], sources: list[str]) -> tuple[Layers, Layers]:
    """The user's own files, and the project's."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    files = {
        "user": [_config_folder(environ) / "settings.json"],
        "project": [here / ".claude/settings.json"],
        "local": [here / ".claude/settings.local.json", root / ".claude/settings.local.json"],
    }
    user, project, local = (paths if source in sources else [] for source, paths in files.items())
    personal = _read_layers([_state_file(environ), *user])
    return personal, _read_layers([path for path in project + local if path not in personal])


def _managed_layers(environ: Mapping[str, str]) -> Layers:
    drop_ins = sorted(MANAGED_FOLDER.glob("managed-settings.d/*.json"))
    from_server = _config_folder(environ) / "remote-settings.json"
    return _read_layers([MANAGED_FOLDER / "managed-settings.json", *drop_ins, from_server])


def _trusted(environ: Mapping[str, str]) -> bool:
    projects, here = _table(_read(_state_file(environ)), "projects"), Path.cwd()
    return any(_table(projects, f.as_posix()).get("hasTrustDialogAccepted") for f in (here, *here.parents))


def _config_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def _state_file(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("CLAUDE_CONFIG_DIR") or Path.home(), ".claude.json")


def _setting_base_url(layers: Layers) -> Path | None:
    return next((path for path in reversed(layers) if BASE_URL in layers[path]), None)


def _merged(layers: Layers) -> dict[str, str]:
    return {name: value for env in layers.values() for name, value in env.items()}


def _read_layers(paths: list[Path]) -> Layers:
    return {path: _env(_read(path)) for path in paths}


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):  # the client skips such a file too
        return {}


def _env(settings: Any) -> dict[str, str]:
    return {name: v if isinstance(v, str) else json.dumps(v) for name, v in _table(settings, "env").items()}


def _table(parent: Any, key: str) -> dict[str, Any]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}
