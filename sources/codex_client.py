"""A connection to a Codex app-server, through the official SDK. Importing this needs the extra `task`."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

from openai_codex.client import CodexClient, CodexConfig
from openai_codex.errors import CodexError, JsonRpcError
from pydantic import RootModel

from .waiting import Refusal, within

Json = dict[str, Any]
Hear = Callable[[float, Json | None], object]  # when, and what; None once the server has gone

ANSWER_S = 60


class Connection(CodexClient):
    """Hands on each notification and request of the server as it came, in order.

    The SDK's own router drops the turns of subagents, and reads no reply while a person is asked.
    """

    def __init__(self, command: Sequence[str], hear: Hear, env: dict[str, str] | None = None) -> None:
        # No request gets as far as the handler, but the default one would accept it.
        config = CodexConfig(launch_args_override=tuple(command), env=env)
        super().__init__(config, approval_handler=lambda *_: {"decision": "decline"})
        self._hear = hear

    def open(self, seconds: float = ANSWER_S) -> None:
        self._bounded("initialize", seconds, lambda: (self.start(), self.initialize()))

    def ask(self, method: str, params: Json, seconds: float = ANSWER_S) -> Json:
        """Untyped, because the SDK's models refuse a thread that holds an item of a newer type."""
        return self._bounded(
            method, seconds, lambda: self.request(method, params, response_model=RootModel[Json]).root
        )

    def reply(self, request: Json, result: Json | None) -> None:
        unknown = {"error": {"code": -32601, "message": "turnlog does not serve this request"}}
        with contextlib.suppress(CodexError, OSError, ValueError):  # the reader reports a dead server
            self._write_message({"id": request["id"], **(unknown if result is None else {"result": result})})

    def finish(self, seconds: float) -> list[str]:
        """Lets the server end by itself, which the SDK does not wait for. Returns its last stderr lines."""
        if (process := self._proc) and process.stdin:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(seconds)
        with contextlib.suppress(OSError):
            self.close()
        return list(self._stderr_lines)

    def _bounded(self, method: str, seconds: float, call: Callable[[], Any]) -> Any:
        try:
            return within(seconds, call)
        except TimeoutError:
            raise Refusal("no_answer", f"Codex did not answer {method} within {seconds:g} s") from None
        except JsonRpcError as error:
            raise Refusal("refused", f"Codex refused {method}: {error.message}") from error
        except (CodexError, OSError, ValueError) as error:
            raise Refusal("codex_exited", f"Codex ended before it answered {method}") from error

    def _read_message(self) -> Json:
        try:
            while "method" in (message := super()._read_message()):
                self._hear(time.time(), message)
        except Exception:
            self._hear(time.time(), None)
            raise
        return message
