"""The real Claude Code and Codex programs under turnlog, offline, against the fake provider."""

import json
import os
import re
import shutil
import subprocess
from decimal import Decimal
from pathlib import Path

import offline
import pytest
import real_clients
from fake_provider import FakeProvider, Reply, ToolCall
from harness import wait_for

KEY = "dummy-key-for-tests"
PROMPTS = ["What is in the pantry and the fridge?", "Merci! And what is in the cellar? 🍷"]
FILES = {"pantry.txt": "seven jars of quince", "fridge.txt": "half a pumpkin", "cellar.txt": "two rosés"}
TOKENS = [f"{kind}_tokens" for kind in ("input", "output", "cache_read", "cache_write_5m", "cache_write_1h")]
# US dollars for a million of each of TOKENS.
RATES = {"claude-opus-5-6": ["4", "20", "0.2", "5", "8"], "gpt-6.3-astra": ["8", "40", "0.4", "0", "0"]}


@pytest.fixture(scope="session")
def namespace():
    if not offline.unshare_command():
        pytest.skip("the real clients run only in a network namespace, and `unshare` cannot make one here")


@pytest.fixture(scope="session")
def client_path(namespace):
    """A PATH on which the pinned clients come first."""
    folders = [real_clients.install(), Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
    return os.pathsep.join(map(str, folders))


class Client:
    name: str

    def __init__(self, laptop, path):
        self.laptop = laptop
        self.project = laptop.folder / "kitchen"
        self.project.mkdir()
        for name, text in FILES.items():
            (self.project / name).write_text(f"{text}\n", "utf-8")
        subprocess.run(["git", "init", "--quiet"], cwd=self.project, env=laptop.env, check=True)
        self.env = {"PATH": path, "SHELL": "/bin/bash"}
        self.replies = [
            Reply("I will open both.", [self.cat("pantry.txt"), self.cat("fridge.txt")], "Two places."),
            Reply("Preserves, and a vegetable."),
            Reply(tool_calls=[self.cat("cellar.txt")]),
            Reply("Wine, at 9 € a bottle."),
        ]

    def configure(self, file, text):
        path = self.laptop.folder / file
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")

    def converse(self, provider):
        """One prompt, then a second one in a new process that resumes the session."""
        ports = [provider.port]
        if broker := self.laptop.env.get("TURNLOG_KAFKA"):
            ports.append(int(broker.rpartition(":")[2]))
        with offline.only_reaching(*ports) as words:
            for arguments, last in zip(self.commands(), self.replies[1::2], strict=True):
                done = self.laptop.run(self.name, *arguments, env=self.env, cwd=self.project, under=words)
                assert done.stdout.strip() == last.text
                assert not re.search("^turnlog", done.stderr, re.MULTILINE), "capture was degraded"
        assert not provider.replies


class Claude(Client):
    name = "claude"
    version = real_clients.CLAUDE_VERSION

    def __init__(self, laptop, path):
        super().__init__(laptop, path)
        self.env |= {
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_TMPDIR": str(laptop.folder / "tmp"),
            "DISABLE_AUTOUPDATER": "1",
        }

    def cat(self, file):
        return ToolCall("Bash", {"command": f"cat {file}"})

    def commands(self):
        tools = ["--allowedTools", "Bash"]
        return [["-p", PROMPTS[0], *tools], ["-p", PROMPTS[1], "--continue", *tools]]


class Codex(Client):
    name = "codex"
    version = real_clients.CODEX_VERSION
    quiet = "analytics.enabled = false\n"  # or each exit waits five seconds for the network

    def __init__(self, laptop, path):
        super().__init__(laptop, path)
        self.env["CODEX_API_KEY"] = KEY
        self.configure(".codex/config.toml", self.quiet)

    def cat(self, file):
        return ToolCall("exec", f'text((await tools.exec_command({{cmd: "cat {file}"}})).output)')

    def commands(self):
        start = ["exec", "--sandbox", "danger-full-access"]
        return [[*start, PROMPTS[0]], [*start, "resume", "--last", PROMPTS[1]]]


def cost(bill):
    rates = zip(TOKENS, RATES[bill["model"]], strict=True)
    return sum(bill[tokens] * Decimal(rate) for tokens, rate in rates) / 1_000_000


def check_calls(laptop, provider):
    fields = ["response_id", "model", *TOKENS]
    charged = [call for call in laptop.export("calls") if any(call[tokens] for tokens in TOKENS)]
    charged.sort(key=lambda call: call["started_at"])
    assert [{name: call[name] for name in fields} for call in charged] == provider.billed
    assert [Decimal(str(call["cost_usd"])) for call in charged] == [cost(bill) for bill in provider.billed]


def check_items(client):
    items = sorted(client.laptop.export("items"), key=lambda item: item["position"])
    calls = [call for reply in client.replies for call in reply.tool_calls]

    def of(kind):
        return [item for item in items if item["kind"] == kind]

    assert [item["text"] for item in of("prompt")] == PROMPTS
    assert [item["text"] for item in of("assistant")] == [r.text for r in client.replies if r.text]
    assert [item["text"] for item in of("reasoning")] == [r.reasoning for r in client.replies if r.reasoning]
    assert [(item["call_id"], item["name"]) for item in of("tool_call")] == [(c.id, c.name) for c in calls]
    assert sorted(item["call_id"] for item in of("tool_result")) == sorted(call.id for call in calls)
    results = {item["call_id"]: item["text"] for item in of("tool_result")}
    for call, content in zip(calls, FILES.values(), strict=True):
        assert content in results[call.id]


def check_show(client, provider):
    shown = client.laptop.run("show", "latest", "--user", client.laptop.user).stdout
    answers = [reply.text for reply in client.replies if reply.text]
    once = [*PROMPTS, *answers, *(f"cat {name}" for name in FILES), *FILES.values()]
    assert {text: shown.count(text) for text in once} == dict.fromkeys(once, 1), shown
    in_order = [PROMPTS[0], answers[0], "cat pantry.txt", FILES["pantry.txt"], answers[1]]
    in_order += [PROMPTS[1], "cat cellar.txt", FILES["cellar.txt"], answers[2]]
    assert sorted(in_order, key=shown.index) == in_order, shown
    # Each call's cost, then the total, as exact as the digits shown allow.
    costs = [cost(bill) for bill in provider.billed]
    amounts = [amount for amount in map(Decimal, re.findall(r"\$(\d+\.\d\d+)", shown)) if amount]
    assert len(amounts) == len(costs) + 1, shown
    for amount, exact in zip(amounts, [*costs, sum(costs)], strict=True):
        assert abs(amount - exact) <= Decimal("0.5").scaleb(amount.as_tuple().exponent), shown


def check_recorded(client, provider):
    """There is no `turnlog flush` here: a launch must deliver its own records."""

    def check():
        check_calls(client.laptop, provider)
        check_items(client)
        [session] = client.laptop.export("sessions")
        assert (session["directory"], session["client_version"]) == (str(client.project), client.version)
        check_show(client, provider)
        return True

    wait_for(check, seconds=60 if "TURNLOG_KAFKA" in client.laptop.env else 0)


def test_the_namespace_has_no_route_out(namespace):
    with offline.only_reaching() as words:
        table = subprocess.check_output([*words, "cat", "/proc/self/net/route"], text=True)
    assert table.splitlines()[1:] == []


def test_claude(client_path, laptop):
    claude = Claude(laptop, client_path)
    with FakeProvider(claude.replies) as provider:
        claude.env["ANTHROPIC_BASE_URL"] = provider.url
        claude.converse(provider)
    assert {request.headers["x-api-key"] for request in provider.requests} == {KEY}
    assert {request.headers["x-claude-code-request-class"] for request in provider.requests} == {"main"}
    check_recorded(claude, provider)


@pytest.mark.parametrize(
    ("websocket", "transports"),
    [(True, {"websocket"}), (False, {"refused", "sse"})],
    ids=["websocket", "sse"],
)
def test_codex(client_path, laptop, websocket, transports):
    codex = Codex(laptop, client_path)
    with FakeProvider(codex.replies, websocket=websocket) as provider:
        codex.env["OPENAI_BASE_URL"] = f"{provider.url}/v1"
        codex.converse(provider)
    assert {request.transport for request in provider.requests} == transports
    assert {request.headers["authorization"] for request in provider.requests} == {f"Bearer {KEY}"}
    assert any(request.body.get("generate") is False for request in provider.requests) == websocket
    check_recorded(codex, provider)


def test_a_gateway_in_claudes_settings_stays_the_upstream(client_path, embedded):
    claude = Claude(embedded, client_path)
    with FakeProvider(claude.replies, prefix="/gateway/anthropic") as provider:
        claude.configure(".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": provider.url}}))
        claude.converse(provider)
    assert {request.path for request in provider.requests} == {"/gateway/anthropic/v1/messages"}
    check_recorded(claude, provider)


def test_a_gateway_in_codexs_config_stays_the_upstream(client_path, embedded):
    codex = Codex(embedded, client_path)
    with FakeProvider(codex.replies, prefix="/gateway/openai") as provider:
        codex.configure(".codex/config.toml", f'{codex.quiet}openai_base_url = "{provider.url}/v1"\n')
        codex.converse(provider)
    assert {request.path for request in provider.requests} == {"/gateway/openai/v1/responses"}
    check_recorded(codex, provider)
