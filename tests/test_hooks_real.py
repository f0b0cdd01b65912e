"""The real clients with the hooks and no proxy. The test answers approvals, as a person would."""

import contextlib
import json
import re
import subprocess

import offline
from fake_provider import FakeProvider, Reply, ToolCall
from harness import wait_for
from test_real_clients import Claude, Codex, client_path, namespace  # noqa: F401

from turnlog.proxy_edge.spool import waiting
from turnlog.topics.settings import Settings

APPROVED = "session.started turn.started approval.requested approval.settled"
COMPACTED = "turn.completed compaction.started compaction.completed session.ended"


class Talk:
    def __init__(self, process):
        self.process = process

    def send(self, **message):
        self.process.stdin.write(json.dumps(message) + "\n")
        self.process.stdin.flush()

    def until(self, **wanted):
        for line in self.process.stdout:
            if wanted.items() <= (message := json.loads(line)).items():
                return message
        raise AssertionError(f"the client ended before {wanted}")

    def ask(self, method, **params):
        self.send(id=method, method=method, params=params)
        return self.until(id=method)["result"]


@contextlib.contextmanager
def talking(client, provider, *words):
    env = client.laptop.env | client.env | {"TERM_PROGRAM": "kitty"}
    del env["TURNLOG_HOME"]  # the hooks must bring it along
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    options = {"env": env, "cwd": client.project, "start_new_session": True}  # and so without a tty
    with (
        offline.only_reaching(provider.port) as under,
        subprocess.Popen([*under, client.name, *words], **options, **pipes) as process,
    ):
        yield Talk(process)
        process.communicate(timeout=120)


def check_waiting(client, terminal):
    wait_for(lambda: waiting(Settings(client.laptop.env), "embedded") >= 3, "start, prompt and request")
    [session] = client.laptop.export("sessions")
    assert (session["state"], session["approval"]) == ("waiting", {"tool": "Bash", "command": "touch made"})
    assert (session["directory"], session["terminal"]) == (str(client.project), terminal)
    with open(f"/proc/{session['pid']}/comm") as name:
        assert name.read().strip() == client.name
    assert not (client.project / "made").exists(), "the hook answered"


def check_ended(client, types):
    def check():
        events = sorted(client.laptop.export("events"), key=lambda event: event["at"])
        assert [event["type"] for event in events] == types.split()
        return True

    wait_for(check)
    [session] = client.laptop.export("sessions")
    assert (session["state"], session["approval"], session["live_subagents"]) == ("ended", None, 0)
    assert (client.project / "made").exists()


def test_claude(client_path, embedded):  # noqa: F811
    claude = Claude(embedded, client_path)
    embedded.run("hooks", "install", "claude", env=claude.env)
    task = {"description": "Look", "prompt": "Look.", "subagent_type": "Explore", "run_in_background": False}
    calls = [ToolCall("Bash", {"command": "touch made"}), ToolCall("Agent", task)]
    replies = [*(Reply(tool_calls=[call]) for call in calls), *(Reply("Done.") for _ in range(6))]
    words = "-p --verbose --input-format stream-json --output-format stream-json"
    words += " --permission-mode default --permission-prompt-tool stdio"
    with FakeProvider(replies) as provider:
        claude.env["ANTHROPIC_BASE_URL"] = provider.url
        with talking(claude, provider, *words.split()) as talk:
            talk.send(type="user", message={"role": "user", "content": "Make it."})
            asked = talk.until(type="control_request")
            check_waiting(claude, {"program": "kitty"})
            answer = {"behavior": "allow", "updatedInput": asked["request"]["input"]}
            response = {"subtype": "success", "request_id": asked["request_id"], "response": answer}
            talk.send(type="control_response", response=response)
            talk.until(type="result")
            talk.send(type="user", message={"role": "user", "content": "/compact"})
            talk.until(type="result")
    assert not re.search(r"hook (success|error|feedback)", json.dumps(provider.requests[-1].body["messages"]))
    check_ended(claude, f"{APPROVED} subagent.started subagent.stopped {COMPACTED}")


def test_codex(client_path, embedded):  # noqa: F811
    codex = Codex(embedded, client_path)
    embedded.run("hooks", "install", "codex")
    arguments = '{cmd: "touch made", sandbox_permissions: "require_escalated", justification: "May I?"}'
    call = ToolCall("exec", f"text((await tools.exec_command({arguments})).output)")
    hello = {"clientInfo": {"name": "turnlog", "version": "0"}}
    with FakeProvider([Reply(tool_calls=[call]), Reply("Done."), Reply("In short.")]) as provider:
        config = f'{codex.quiet}model_provider = "fake"\n[model_providers.fake]\nname = "fake"\n'
        codex.configure(".codex/config.toml", f'{config}base_url = "{provider.url}/v1"\n')
        with talking(codex, provider, "app-server") as talk:
            talk.ask("initialize", **hello)
            [found] = talk.ask("hooks/list", cwds=[str(codex.project)])["data"]
            assert (found["warnings"], found["errors"]) == ([], [])
            assert [each["trustStatus"] for each in found["hooks"]] == ["untrusted"] * 11
            trust = {each["key"]: {"trusted_hash": each["currentHash"]} for each in found["hooks"]}
            talk.ask("config/value/write", keyPath="hooks.state", value=trust, mergeStrategy="upsert")
            assert "codex: installed" in embedded.run("hooks", "status", "codex").stdout
            thread = talk.ask("thread/start", approvalPolicy="on-request", sandbox="read-only")["thread"][
                "id"
            ]
            talk.ask("turn/start", threadId=thread, input=[{"type": "text", "text": "Make it."}])
            asked = talk.until(method="item/commandExecution/requestApproval")
            check_waiting(codex, None)  # a server's variables are of no session's terminal
            talk.send(id=asked["id"], result={"decision": "accept"})
            talk.until(method="turn/completed")
            talk.ask("thread/compact/start", threadId=thread)
            talk.until(method="turn/completed")
    check_ended(codex, f"{APPROVED} {COMPACTED}")
