"""What a launch will do, and the parts of planning that all clients share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from . import network
from .routes import Routes, without_edge

CLAUDE_DEFAULTS = {
    "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
    # `/background` would hand the session to a daemon, along with the address of an edge that then exits.
    "CLAUDE_CODE_DISABLE_AGENT_VIEW": "1",
}


class Plan(NamedTuple):
    arguments: list[str]
    environ: dict[str, str]  # the child's
    routes: Routes | None = None  # None if the child runs without the edge
    network: Mapping[str, str] = {}  # the variables that the edge takes proxies and certificates from
    notice: str = ""  # what is not recorded, and why
    scratch: str = ""  # a file to delete afterwards


class Option(NamedTuple):
    value: str
    start: int  # its words are arguments[start:end]
    end: int


def routed(
    arguments: list[str], environ: Mapping[str, str], routes: Routes, effective: Mapping[str, str]
) -> Plan:
    """Points the child at the edge. `effective` is its environment once it has read its own files."""
    if network.proxy_setting(effective, "https").lower().startswith("socks"):
        return unrouted(arguments, environ, "the edge cannot use a SOCKS proxy")
    added = routes.variables() | network.direct_to_edge(effective)
    return Plan(arguments, {**CLAUDE_DEFAULTS, **environ, **added}, routes, effective)


def unrouted(arguments: list[str], environ: Mapping[str, str], reason: str = "") -> Plan:
    """Runs the child as it would run without turnlog."""
    return Plan(arguments, without_edge(environ), notice=reason and f"not recording: {reason}")


def before_dashes(arguments: Sequence[str]) -> Sequence[str]:
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def options(arguments: Sequence[str], long: str, short: str = "") -> Iterator[Option]:
    """Each use of an option that takes a value: `--long V`, `--long=V`, `-s V`, `-sV` or `-s=V`."""
    words = before_dashes(arguments)
    for at, word in enumerate(words):
        if word and word in (long, short):
            if at + 1 < len(words):
                yield Option(words[at + 1], at, at + 2)
        elif word.startswith(f"{long}="):
            yield Option(word.removeprefix(f"{long}="), at, at + 1)
        elif short and word.startswith(short):
            yield Option(word.removeprefix(short).removeprefix("="), at, at + 1)


def last_option(arguments: Sequence[str], long: str, short: str = "") -> Option | None:
    return [None, *options(arguments, long, short)][-1]
