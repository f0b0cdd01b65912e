"""What a launch will do, and the parts of planning that all clients share."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from . import dotenv, network
from .routes import FIRST_PARTY, OWN_FIRST_PARTY, PROVIDERS, Routes, is_anthropic, without_edge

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
    arguments: list[str],
    environ: Mapping[str, str],
    routes: Routes,
    effective: Mapping[str, str],
    left_unset: Container[str],
) -> Plan:
    """Points the child at the edge. `effective` is its environment once it has read its own files."""
    if network.proxy_setting(effective, "https").lower().startswith("socks"):
        return unrouted(arguments, environ, "the edge cannot use a SOCKS proxy")
    added = {name: value for name, value in routes.variables().items() if name not in left_unset}
    added |= network.direct_to_edge(effective)
    return Plan(arguments, {**CLAUDE_DEFAULTS, **without_edge(environ), **added}, routes, effective)


def contested(routes: Routes, words: Sequence[str]) -> dict[str, str]:
    """Variables that must stay unset, and why: each could beat a gateway that is set elsewhere.

    That gateway's key would then go to the provider. A `.env` is not obeyed either: the program may
    never load it, and it may have come with a cloned repository.
    """
    files, reasons = dotenv.in_reach(words), {}
    for provider in PROVIDERS.values():
        unset = [variable for variable in provider.variables if variable not in routes.configured]
        if named := next((variable for variable in unset if variable in files), None):
            reasons |= dict.fromkeys(unset, f"{files[named]} sets {named}")
        elif alias := routes.lone_alias(provider):
            reasons |= dict.fromkeys(unset, f"only {alias} is set")
    return reasons


def as_first_party(plan: Plan) -> Plan:
    """Tells Claude Code that the edge leads to Anthropic, if it does and the user has not said."""
    if not plan.routes or FIRST_PARTY in without_edge(plan.network):
        return plan
    through_edge = plan.environ.get("ANTHROPIC_BASE_URL") == plan.routes.base_urls["ANTHROPIC_BASE_URL"]
    if not through_edge or not is_anthropic(plan.routes.upstream("/anthropic").url):
        return plan
    return plan._replace(environ=plan.environ | {FIRST_PARTY: "1", OWN_FIRST_PARTY: "1"})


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
