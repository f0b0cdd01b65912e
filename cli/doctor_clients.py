"""The checks of Claude Code and Codex. Login and quota are what each says: no credential file is read."""

import contextlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from ..agents.wire.model import Json, string
from ..proxy_edge import claude, codex
from ..sources import codex_daemon, hook_entries, hook_settings
from ..topics.errors import UserError
from ..topics.jsontext import as_object, dig, objects
from ..topics.records import Client
from ..topics.settings import Settings
from . import doctor_asking as asking
from .doctor_findings import Check, Finding, Status

WITHOUT_PROXY = "run plain `{}`, and record it with `turnlog import --watch` and `turnlog hooks install`"
PLANNERS = {"claude": (claude.plan, "/anthropic"), "codex": (codex.plan, "/codex/v1")}
TURNED_OFF = {
    "claude": ["Remote Control", "server-managed settings", "background sessions", "two beta flags"],
    "codex": ["the shared daemon", "a ChatGPT workspace's regional routing"],
}
HOOK_STATES: dict[str, Status] = {"installed": "ok", "absent": "skip", "outdated": "warn", "disabled": "warn"}
QUOTA, ACCOUNT, HOOKS = "account/rateLimits/read", "account/read", "hooks/list"
NO_PORT = -1  # no edge is started, so no base URL can clash with it


def checks(settings: Settings) -> Iterator[Check]:
    def of(program: str, names: str, look: Callable[[], list[Finding]], remedy: str) -> Check:
        ids = [f"{program}.{name}" for name in names.split()]
        absent = [Finding("skip", f"`{program}` is not on PATH")] * len(ids)
        return Check(ids, look if shutil.which(program) else lambda: absent, remedy)

    for program in PLANNERS:
        yield of(program, "version", partial(_version, program), f"install `{program}` again")
        yield of(program, "routing", partial(_routing, program), "correct that setting")
        yield of(program, "proxy", partial(_proxy, program), "")
        again = f"see what `turnlog hooks status {program}` says"
        if program == "claude":
            yield of(program, "login quota", _claude_account, "see what `claude auth status` says")
            # An editor or the desktop app runs the hooks too, with no program on PATH.
            yield Check(["claude.hooks"], lambda: [_hooks(settings, "claude-code")], again)
        else:
            yield of(program, "login quota", _codex_account, "see what `codex doctor` says")
            yield Check(["codex.hooks"], lambda: [_hooks(settings, "codex")], again)
            yield of(program, "daemon sdk", _daemon, "see what `codex app-server daemon version` says")


def _version(program: str) -> list[Finding]:
    if not (found := re.search(r"\d+\.\d+\.\d+[\w.+-]*", asking.printed(program, "--version"))):
        raise UserError(f"`{program} --version` printed no version within {asking.LIMIT_S} s")
    path = shutil.which(program)
    return [Finding("ok", f"{found[0]}, at {path}", None, {"version": found[0], "path": path})]


def _routing(program: str) -> list[Finding]:
    planner, prefix = PLANNERS[program]
    plan = planner([], os.environ, NO_PORT)
    if plan.scratch:
        Path(plan.scratch).unlink()
    if not plan.routes or plan.notice.startswith("not recording"):
        said = f"`turnlog {program}` is {plan.notice}"
        remedy = f"change that, or {WITHOUT_PROXY.format(program)}"
        return [Finding("warn", said, remedy, {"captures": False, "upstreams": []})]
    # A password, a path or a query may hold a key.
    hosts = [urlsplit(url).netloc.rpartition("@")[2] for url in plan.routes.upstream(prefix) if url]
    hosts = list(dict.fromkeys(hosts))
    said = f"`turnlog {program}` records here, and relays to {' or '.join(hosts)}"
    data = {"captures": True, "upstreams": hosts}
    return [
        Finding("note" if plan.notice else "ok", "; ".join(filter(None, [said, plan.notice])), None, data)
    ]


def _proxy(program: str) -> list[Finding]:
    said = f"behind any proxy, turnlog's too, it goes without {', '.join(TURNED_OFF[program])}"
    remedy = f"if you need one of these, {WITHOUT_PROXY.format(program)}"
    return [Finding("note", said, remedy, {"turned_off": TURNED_OFF[program]})]


def _login(logged_in: bool, method: object, plan: object, command: str) -> Finding:
    data = {"logged_in": logged_in, "method": string(method) or None, "plan": string(plan) or None}
    if not logged_in:
        return Finding("warn", "not logged in", f"run `{command}`, or set an API key", data)
    return Finding("ok", ", ".join(filter(None, ["logged in", data["method"], data["plan"]])), None, data)


def _claude_account() -> list[Finding]:
    # A release without this command refuses the flag, and so never takes the words for a prompt.
    said = as_object(asking.printed("claude", "auth", "status", "--json"))
    quota = Finding("unknown", "Claude Code reports it only inside a session", "type /usage there")
    if not isinstance(logged_in := said.get("loggedIn"), bool):
        return [Finding("unknown", "`claude auth status` does not say", "type /status in a session"), quota]
    return [
        _login(logged_in, said.get("authMethod"), said.get("subscriptionType"), "claude auth login"),
        quota,
    ]


def _codex_account() -> list[Finding]:
    try:
        replies = asking.app_server({ACCOUNT: {"refreshToken": False}, QUOTA: None})
    except UserError as error:
        return [Finding("unknown", str(error), "see what `codex doctor` says")] * 2
    said = as_object(dig(replies, ACCOUNT, "result"))
    account = as_object(said.get("account"))
    if not said:
        login = Finding("unknown", "Codex does not say", "see what `codex login status` says")
    elif not account and said.get("requiresOpenaiAuth") is False:
        login = Finding("skip", "its provider needs no OpenAI login")
    else:
        login = _login(bool(account), account.get("type"), account.get("planType"), "codex login")
    return [login, _quota(as_object(dig(replies, QUOTA, "result", "rateLimits")))]


def _quota(limits: Json) -> Finding:
    windows, texts = [], []
    for window in objects([limits.get("primary"), limits.get("secondary")]):
        used, minutes, resets = (
            value if isinstance(value := window.get(name), int | float) else None
            for name in ("usedPercent", "windowDurationMins", "resetsAt")
        )
        if used is not None:
            resets = datetime.fromtimestamp(resets, UTC).isoformat(timespec="minutes") if resets else None
            windows.append({"used_percent": used, "window_minutes": minutes, "resets_at": resets})
            span = f" of {minutes / 60:g} hours" if minutes else ""
            texts.append(f"{used:g}%{span} used{f' until {resets}' if resets else ''}")
    if not windows:
        return Finding("unknown", "Codex reports none; it does only for a ChatGPT login, when online")
    if any(window["used_percent"] >= 100 for window in windows):
        return Finding("warn", ", ".join(texts), "wait for the reset, or add credits", {"windows": windows})
    return Finding("ok", ", ".join(texts), None, {"windows": windows})


def _hooks(settings: Settings, client: Client) -> Finding:
    _, file, state, advice = hook_settings.status(settings, client)
    if state == "outdated" and (missing := _missing_program(file)):
        said = f"the hooks in {file} run {missing}, which is missing"
        return Finding("fail", said, hook_settings.INSTALL, {"state": "missing", "file": str(file)})
    if state == "installed" and client == "codex" and _codex_distrusts():
        state, advice = "untrusted", hook_settings.TRUST
    if state == "unreadable":
        advice += "; correct that file"
    elif state == "failing":
        advice += "; correct that, and the next hook clears this"
    data = {"state": state, "file": str(file)}
    return Finding(HOOK_STATES.get(state, "fail"), f"{state} ({file})", advice or None, data)


def _missing_program(file: Path) -> str | None:
    events = as_object(dig(json.loads(file.read_bytes()), "hooks")).values()
    handlers = (
        each for groups in events for group in objects(groups) for each in objects(group.get("hooks"))
    )
    for handler in filter(hook_entries.is_ours, handlers):
        words = shlex.split(handler["command"])
        at = words.index("-I")  # the interpreter stands before its two flags, and the script after them
        if missing := next(
            (word for word in (words[at - 1], words[at + 2]) if not Path(word).exists()), None
        ):
            return missing
    return None


def _codex_distrusts() -> bool:
    """Only Codex can tell whether a hook has changed since it was trusted."""
    with contextlib.suppress(UserError, OSError):
        places = objects(dig(asking.app_server({HOOKS: {}}), HOOKS, "result", "data"))
        hooks = (hook for place in places for hook in objects(place.get("hooks")))
        return any(
            it.get("trustStatus") in ("untrusted", "modified") for it in filter(hook_entries.is_ours, hooks)
        )
    return False


def _daemon() -> list[Finding]:
    health = codex_daemon.health()
    data = {"state": health.state, "version": health.version}
    if health.state == "unknown":
        daemon = Finding("unknown", health.detail, "see what `codex app-server daemon version` says", data)
    elif health.state == "stopped":
        daemon = Finding("skip", "not running, and turnlog needs none", None, data)
    elif health.version != health.cli_version:
        said = f"it runs {health.version}, and `codex` is {health.cli_version}"
        daemon = Finding("warn", said, "run `codex app-server daemon restart`", data)
    else:
        daemon = Finding("ok", f"running {health.version}", None, data)
    if not codex_daemon.has_sdk():
        return [
            daemon,
            Finding("skip", "only `turnlog task` needs it", codex_daemon.NO_SDK, {"attaches": None}),
        ]
    if health.state != "running":
        said = "installed; with no daemon, `turnlog task` launches Codex itself"
        return [daemon, Finding("ok", said, None, {"attaches": None})]
    attaches, why = codex_daemon.attachment()
    said = f"cannot attach to the daemon, so `turnlog task` launches Codex itself: {why}"
    return [
        daemon,
        Finding("ok" if attaches else "note", "attaches" if attaches else said, None, {"attaches": attaches}),
    ]
