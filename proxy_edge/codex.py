"""Routes Codex, which ignores OPENAI_BASE_URL, with one `-c` that replaces its provider's base URL."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import dotenv, network
from .plan import Plan, before_dashes, contested, last_option, options, routed, unrouted
from .routes import HOST, OPENAI, Routes, Upstream

DAEMON = "the shared daemon makes the model calls; `turnlog edge` can record them"
CLOUD = "the session runs in the cloud"
BYPASS_FLAGS = {
    "--remote": "with --remote, the app server makes the model calls",
    "--oss": "with --oss, Codex calls its local provider directly",
    "--cloud": CLOUD,
}
# These run untouched. A daemon would keep the edge's address after the edge has gone, and the
# arguments of `mcp add` or `sandbox` are another program's.
SUBCOMMANDS = {
    **dict.fromkeys(("agents", "queue", "remote-control", "app-server daemon", "app-server proxy"), DAEMON),
    "cloud": CLOUD,
    **dict.fromkeys(("apply", "archive", "completion", "delete", "doctor", "features", "help"), ""),
    **dict.fromkeys(("login", "logout", "mcp", "plugin", "sandbox", "unarchive", "update"), ""),
}
TAKES_VALUE = {
    *("-a", "--ask-for-approval", "-c", "--config", "-C", "--cd", "-i", "--image", "-m", "--model"),
    *("-p", "--profile", "-s", "--sandbox", "--add-dir", "--disable", "--enable", "--env"),
    *("--local-provider", "--remote", "--remote-auth-token-env"),
}
BUILT_IN_ELSEWHERE = ("amazon-bedrock", "lmstudio", "ollama")
SYSTEM_FOLDER = (
    Path(os.environ.get("PROGRAMDATA", ""), "OpenAI/Codex") if os.name == "nt" else Path("/etc/codex")
)

Config = dict[str, Any]  # by dotted key


def plan(arguments: list[str], environ: Mapping[str, str], port: int) -> Plan:
    words = list(_positionals(arguments))
    for subcommand, reason in SUBCOMMANDS.items():
        if subcommand.split() in (words[:1], words[:2]):
            return unrouted(arguments, environ, reason)
    flags = [word.partition("=")[0] for word in before_dashes(arguments)]
    if reason := next((BYPASS_FLAGS[flag] for flag in flags if flag in BYPASS_FLAGS), None):
        return unrouted(arguments, environ, reason)
    home = Path(environ.get("CODEX_HOME") or Path.home() / ".codex")
    try:
        managed = _read((home if os.name == "nt" else SYSTEM_FOLDER) / "managed_config.toml")
        config = _config(arguments, home) | managed
    except (OSError, ValueError):
        # The gateway may be in that file, so any upstream would be a guess.
        return unrouted(arguments, environ, "Codex's configuration cannot be read")
    provider = str(config.get("model_provider", "openai"))
    key = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    # Codex loads this file over its environment, and it is a usual place for proxy settings.
    loaded = dotenv.read(home / ".env")
    effective = {**environ, **loaded}
    if provider in BUILT_IN_ELSEWHERE or "." in provider:
        return unrouted(arguments, environ, f"the base URL of the provider {provider!r} cannot be replaced")
    if key in managed:
        return unrouted(arguments, environ, f"managed_config.toml sets {key}")
    if network.direct_to_edge(effective).keys() & loaded.keys() and not network.exempt(loaded, HOST):
        return unrouted(arguments, environ, f"NO_PROXY in {home / '.env'} does not list {HOST}")

    routes = Routes(port, environ)
    # OPENAI_BASE_URL is an upstream for API keys only. Codex would never send a ChatGPT login there.
    default = Upstream(routes.upstream("/openai/v1").url, OPENAI.chatgpt_url)
    base_url = routes.add("/codex/v1", str(config.get(key, "")), f"Codex's {key}", default)
    # The last -c wins, and some releases drop those before a subcommand that has its own.
    at = last.end if (last := last_option(arguments, "--config", "-c")) else 0
    # Only the programs that Codex starts read the variables.
    folders = [option.value for option in options(arguments, "--cd", "-C")]
    result = routed(arguments, environ, routes, effective, contested(routes, folders))
    if not result.routes:
        return result
    return result._replace(arguments=[*arguments[:at], "-c", f"{key}={base_url}", *arguments[at:]])


def _positionals(arguments: list[str]) -> Iterator[str]:
    words = iter(before_dashes(arguments))
    for word in words:
        if word in TAKES_VALUE:
            next(words, None)
        elif not word.startswith("-"):
            yield word


def _config(arguments: list[str], home: Path) -> Config:
    """The layers that can choose a provider, merged. A project's own config.toml cannot."""
    profile = last_option(arguments, "--profile", "-p")
    config = _read(SYSTEM_FOLDER / "config.toml")
    if "--ignore-user-config" not in before_dashes(arguments):
        config |= _read(home / "config.toml")
        config |= _read(home / f"{profile.value}.config.toml") if profile else {}
    overrides: Config = {}
    for option in options(arguments, "--config", "-c"):
        key, _, value = option.value.partition("=")
        overrides |= _flat({key.strip(): _value(value.strip())})
    # Older releases keep profiles as tables of config.toml.
    table = f"profiles.{profile.value if profile else (config | overrides).get('profile')}."
    config |= {key.removeprefix(table): value for key, value in config.items() if key.startswith(table)}
    return config | overrides


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        return text.strip("\"'")


def _read(path: Path) -> Config:
    try:
        return _flat(tomllib.loads(path.read_text("utf-8-sig")))
    except FileNotFoundError:
        return {}


def _flat(table: dict[str, Any], prefix: str = "") -> Config:
    flat: Config = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
