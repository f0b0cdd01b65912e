"""`turnlog claude`, `codex`, `run` and `edge`.

A launch binds its port, starts the child, and only then loads the relay and the recorder. Keep
the imports at the top of this module, and of those that it names there, light.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Literal

from ..topics.errors import UserError
from ..topics.settings import Settings
from . import claude, codex
from .child import Child, end_like, inherited_environ
from .plan import Plan, as_first_party, contested, last_option, routed, unrouted
from .routes import HOST, PROVIDERS, Routes

NOT_EXECUTABLE, NOT_FOUND = 126, 127
SERVE_GRACE_S = 2


def launch(settings: Settings, client: Literal["claude", "codex", "run"], argv: list[str]) -> int:
    """Runs a client, or with "run" the command in `argv`, behind an edge of its own.

    Returns the child's exit status. If a signal killed the child, it kills this process too.
    """
    if client == "run" and not argv:
        raise UserError("name the command to run: turnlog run -- COMMAND...")
    program, arguments = (argv[0], argv[1:]) if client == "run" else (client, argv)
    with contextlib.ExitStack() as stack:
        listener = _listen(0)
        port = listener.getsockname()[1]
        planners = {"claude": claude.plan, "codex": codex.plan, "run": partial(_plan_command, program)}
        environ = settings.for_agents(inherited_environ())
        try:
            plan = planners[client](arguments, environ, port)
        except (OSError, RuntimeError) as error:  # a deleted working directory, or no home folder
            plan = unrouted(arguments, environ, f"cannot look for the client's settings: {error}")
        if plan.scratch:
            stack.callback(Path(plan.scratch).unlink, missing_ok=True)
        child = stack.enter_context(Child())
        if not plan.routes:
            listener.close()
            _say(plan.notice)
        try:
            child.start([program, *plan.arguments], plan.environ)
        except OSError as error:
            listener.close()
            missing = isinstance(error, FileNotFoundError)
            _say(f"{program}: {'command not found' if missing else error.strerror}")
            return NOT_FOUND if missing else NOT_EXECUTABLE
        status = _record(settings, program, plan, listener, child) if plan.routes else child.wait()
    return end_like(status)


def serve(settings: Settings, port: int) -> int:
    """Runs the edge alone on loopback, until SIGINT or SIGTERM."""
    from .background import BackgroundRelay
    from .recorder import Recorder

    stops: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: stops.append(number))
    listener = _listen(port)
    routes = Routes(listener.getsockname()[1], os.environ)
    for provider in PROVIDERS.values():
        if alias := routes.lone_alias(provider):  # either guess could send a key to the wrong place
            listener.close()
            raise UserError(f"only {alias} is set; set {provider.variables[0]} to the upstream that you want")
    recorder = Recorder(settings, "edge")
    relay = BackgroundRelay(listener, routes, os.environ, recorder.submit)
    _say(f"listening on {routes.origin}")
    said = None
    while not stops and not relay.trouble:
        if not said and (said := recorder.trouble):
            _say(said)
        time.sleep(0.1)
    relay.stop(SERVE_GRACE_S)
    trouble = recorder.close(1 if relay.trouble else 0)
    if relay.trouble:
        raise UserError(relay.trouble)
    if not said:
        _say(trouble)
    return 0


def _record(settings: Settings, program: str, plan: Plan, listener: socket.socket, child: Child) -> int:
    """Relays and records until the child has ended. No fault in recording may reach the child."""
    from .background import BackgroundRelay

    assert plan.routes
    recorder = trouble = None
    try:
        from .recorder import Recorder

        recorder = Recorder(settings, program)
    except Exception as error:
        trouble = f"nothing was recorded: {error!r}"
    relay = BackgroundRelay(
        listener, plan.routes, plan.network, recorder.submit if recorder else lambda _: None
    )
    status = child.wait()
    relay.stop()
    try:
        if recorder:
            trouble = recorder.close(status if status >= 0 else 128 - status)
    except Exception as error:
        trouble = f"the recording may be incomplete: {error!r}"
    _say("; ".join(filter(None, [plan.notice, relay.trouble, trouble])))
    return status


def _plan_command(program: str, arguments: list[str], environ: Mapping[str, str], port: int) -> Plan:
    routes = Routes(port, environ)
    unset = contested(routes, [program, *arguments])
    plan = routed(arguments, environ, routes, environ, unset)
    if not plan.routes:
        return plan
    own_variables = (provider.variables[0] for provider in PROVIDERS.values())
    notices = [
        f"clients that read {name} are not recorded: {unset[name]}" for name in own_variables if name in unset
    ]
    if Path(program).stem == "codex":
        notices = ["Codex ignores OPENAI_BASE_URL and is not recorded; use `turnlog codex`"]
    elif reason := claude.bypass_of_variables(environ):
        notices.append(f"Claude Code is not recorded here: {reason}")
    elif not last_option(arguments, "--settings"):  # which may name a gateway
        plan = as_first_party(plan)
    return plan._replace(notice="; ".join(notices))


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port), backlog=1024)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {HOST}:{port}: {error}") from error


def _say(text: str | None) -> None:
    if text and sys.stderr:  # with stderr closed, print would fall back to stdout
        with contextlib.suppress(OSError):  # the terminal may have hung up
            print("turnlog:", *text.split(), file=sys.stderr, flush=True)
