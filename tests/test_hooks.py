"""The hook command, and what its payloads come to mean."""

import json
import os
import random
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from harness import wait_for

from turnlog.agents.session import SessionFold
from turnlog.cli.access import tables
from turnlog.proxy_edge.privacy import Privacy
from turnlog.proxy_edge.spool import Spool, waiting
from turnlog.sources import hook, hook_entries, hook_interrupt, hook_recorder, hook_settings
from turnlog.topics import codec
from turnlog.topics.records import Provenance, Signal
from turnlog.topics.rows import Drift, Event, Session
from turnlog.topics.settings import Settings

SECRET = "ghp_" + "a1B2c3D4e5F6" * 3
PUSH = {"tool_name": "Bash", "tool_input": {"command": "git push", "description": "Publish"}}
READ = {"tool_name": "Read", "tool_input": {"file_path": "/shop/cart.py"}}
PATCH = {"tool_name": "apply_patch", "tool_input": {"command": "*** Begin Patch\n*** Add File: a b.py\n+x"}}
KID = {"agent_id": "kid", "agent_type": "Explore"}
IDLE = {"notification_type": "idle_prompt"}
AUTO, MANUAL, COMPACT = {"trigger": "auto"}, {"trigger": "manual"}, {"source": "compact"}
# Each step: the hook and its fields; then the state, the live subagents and the new events.
STORIES = {
    "claude-code": [
        ("SessionStart", {"source": "startup"}, "idle", 0, "session.started"),
        ("UserPromptSubmit", {}, "running", 0, "turn.started"),
        ("PostToolUse", READ, "running", 0, ""),
        ("PermissionRequest", PUSH, "waiting", 0, "approval.requested"),
        ("PostToolUse", READ, "waiting", 0, ""),
        ("PostToolUse", PUSH | KID, "waiting", 0, ""),
        ("PostToolUseFailure", PUSH, "running", 0, "approval.settled"),
        ("PermissionRequest", PUSH, "waiting", 0, "approval.requested"),
        ("PostToolBatch", {}, "running", 0, "approval.settled"),
        ("PreCompact", AUTO, "compacting", 0, "compaction.started"),
        ("SubagentStop", {"agent_id": "side", "agent_type": ""}, "compacting", 0, ""),
        ("SessionStart", COMPACT, "running", 0, ""),
        ("PostCompact", AUTO, "running", 0, "compaction.completed"),
        ("SubagentStart", KID, "running", 1, "subagent.started"),
        ("Stop", {}, "idle", 1, "turn.completed"),
        ("PreCompact", AUTO | KID, "idle", 1, "compaction.started"),
        ("SessionStart", COMPACT | KID, "idle", 1, ""),
        ("PermissionRequest", READ | KID, "waiting", 1, "approval.requested"),
        ("Notification", IDLE, "waiting", 1, ""),
        ("SubagentStop", KID, "idle", 0, "approval.settled subagent.stopped"),
        ("UserPromptSubmit", {}, "running", 0, "turn.started"),
        ("PermissionRequest", PUSH, "waiting", 0, "approval.requested"),
        ("Notification", {"notification_type": "permission_prompt"}, "waiting", 0, ""),
        ("Notification", IDLE, "idle", 0, "approval.settled turn.interrupted"),
        ("UserPromptSubmit", {}, "running", 0, "turn.started"),
        ("PostToolUseFailure", PUSH | {"is_interrupt": True}, "idle", 0, "turn.interrupted"),
        ("Notification", IDLE, "idle", 0, ""),
        ("UserPromptSubmit", {}, "running", 0, "turn.started"),
        ("PreCompact", MANUAL, "compacting", 0, "compaction.started"),
        ("SessionStart", COMPACT, "idle", 0, ""),
        ("UserPromptSubmit", {}, "running", 0, "turn.started"),
        ("StopFailure", {"error": "rate_limit"}, "idle", 0, "turn.failed"),
        ("SubagentStart", KID, "idle", 1, "subagent.started"),
        ("SessionEnd", {"reason": "clear"}, "ended", 0, "session.ended"),
        ("SessionStart", {"source": "resume"}, "idle", 0, "session.started"),
    ],
    "codex": [
        ("PermissionRequest", PATCH, "waiting", 0, "approval.requested"),
        ("PostToolUse", PATCH, "running", 0, "approval.settled"),
        ("UserPromptSubmit", {"turn_id": "1"}, "running", 0, "turn.started"),
        ("UserPromptSubmit", {"turn_id": "1"}, "running", 0, ""),
        ("SubagentStart", KID, "running", 1, "subagent.started"),
        ("SubagentStop", KID, "running", 0, "subagent.stopped"),
        ("PermissionRequest", PUSH, "waiting", 0, "approval.requested"),
        ("Interrupt", {}, "idle", 0, "approval.settled turn.interrupted"),
        ("UserPromptSubmit", KID | {"turn_id": "2"}, "idle", 1, ""),
        ("Interrupt", KID, "idle", 0, ""),
        ("PreCompact", MANUAL, "compacting", 0, "compaction.started"),
        ("PostCompact", MANUAL, "idle", 0, "compaction.completed"),
        ("UserPromptSubmit", {"turn_id": "3"}, "running", 0, "turn.started"),
        ("SessionStart", COMPACT, "running", 0, ""),
        ("Stop", {}, "idle", 0, "turn.completed"),
        ("SessionEnd", {}, "ended", 0, "session.ended"),
    ],
}


def payload(name, fields=(), cwd="/shop"):
    return {"session_id": "s1", "cwd": str(cwd), "hook_event_name": name, **dict(fields)}


class Follower:
    def __init__(self):
        self.fold, self.rows = SessionFold("ann", "s1"), {}

    def take(self, client, number, digested):
        """Returns the new rows."""
        at = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=number)
        place = Provenance(launch_id=f"hook{number}", host="desk", directory="/shop")
        name = digested["hook_event_name"]
        record = Signal(provenance=place, started_at=at, source="hook", client=client, name=name)
        head = codec.Head(user="ann", stream=place.launch_id, seq=1, session="s1", kind="signal", at=at)
        [message] = codec.encode(head, record, json.dumps(digested).encode())
        rows = self.fold.fold(*codec.split(message), lambda _: {}).rows
        self.rows |= rows
        return list(rows.values())

    def of(self, kind):
        return [row for row in self.rows.values() if isinstance(row, kind)]

    def summary(self):
        events = sorted(self.of(Event), key=lambda event: event.id)
        return self.of(Session)[0].model_dump(exclude={"refused"}), events


@pytest.mark.parametrize("client", STORIES)
def test_each_hook_gives_the_right_state_in_any_order_of_delivery(tmp_path, client):
    follower, sent, chance = Follower(), [], random.Random(7)
    for number, (name, fields, state, subagents, events) in enumerate(STORIES[client]):
        new = []
        if digested := hook.digest(payload(name, fields), str(tmp_path)):
            sent.append((client, number, digested))
            new = follower.take(*sent[-1])
        [session] = follower.of(Session)
        types = " ".join(row.type for row in new if isinstance(row, Event))
        assert (number, session.state, session.live_subagents, types) == (number, state, subagents, events)
        assert bool(session.approval) == (state == "waiting")
        times = [event.at for event in follower.of(Event)]
        assert times == sorted(set(times)), "time alone must put the events in order"
        for _ in range(3):
            other = Follower()
            for each in chance.sample(sent, len(sent)):
                other.take(*each)
            assert other.summary() == follower.summary()
    assert len(follower.rows) == 1 + len(follower.of(Event)), "there is drift, or a fault"
    assert not any(path.is_file() for path in tmp_path.rglob("*")), "a note was left behind"


@pytest.mark.parametrize(
    ("fields", "approval"),
    [
        (PUSH, {"tool": "Bash", "command": "git push"}),
        (READ, {"tool": "Read", "path": "/shop/cart.py"}),
        (PATCH, {"tool": "apply_patch", "path": "a b.py"}),
        ({"tool_name": "mcp__db__ask", "tool_input": [1]}, {"tool": "mcp__db__ask"}),
    ],
)
def test_an_approval_names_what_the_tool_acts_on(tmp_path, fields, approval):
    follower = Follower()
    follower.take("codex", 0, hook.digest(payload("PermissionRequest", fields), str(tmp_path)))
    assert follower.of(Session)[0].approval == follower.of(Event)[0].payload == approval


def test_the_output_of_a_failed_tool_is_not_kept(tmp_path):
    failed = payload("PostToolUseFailure", PUSH | {"is_interrupt": True, "error": "Exit code 1: its output"})
    assert "error" not in hook.digest(failed, str(tmp_path))
    assert (
        hook.digest(payload("StopFailure", {"error": "rate_limit"}), str(tmp_path))["error"] == "rate_limit"
    )


def test_an_unknown_hook_is_drift_and_makes_no_session():
    [row] = Follower().take("codex", 0, payload("Daydream"))
    assert isinstance(row, Drift)
    assert row.what == "hook Daydream"


def stored(settings):
    """All that the spool holds, decoded."""
    with Spool(settings) as spool:
        messages = [each.message for batch in spool.batches() for each in batch]
    return [codec.decode(*codec.split(message))[:2] for message in messages]


def record(settings, given, environ=()):
    message = {"client": "codex", "at": datetime.now().timestamp(), "pid": ""}
    hook_recorder.record(
        settings, message | {"payload": hook.digest(given, str(settings.home))}, dict(environ)
    )


def test_only_what_is_needed_is_kept_and_a_secret_is_never_cut_in_half(embedded):
    settings = Settings(embedded.env)
    command = f"{'x ' * (hook_recorder.TEXT_LENGTH // 2 - 10)}{SECRET} and more"
    private = {"prompt": "quince", "tool_response": "quince", "last_assistant_message": "quince"}
    fields = private | {"tool_name": "Bash", "tool_input": {"command": command, "content": "quince"}}
    record(settings, payload("PermissionRequest", fields), {"TMUX_PANE": "%3", "PASSWORD": "quince"})
    [(signal, body)] = stored(settings)
    assert signal.terminal == {"tmux_pane": "%3"}
    assert len(json.loads(body)["tool_input"]["command"]) == hook_recorder.TEXT_LENGTH
    assert b"quince" not in body
    assert SECRET[:12].encode() not in body


def test_the_privacy_settings_hold(embedded):
    asked = payload("PermissionRequest", PUSH, embedded.folder)
    settings = Settings(embedded.env)
    record(Settings(embedded.env | {"TURNLOG_USAGE_ONLY": "1"}), asked)
    [(_, body)] = stored(settings)
    assert json.loads(body) == {"tool_name": "Bash", "in_approval": False, "in_turn": False}
    record(Settings(embedded.env | {"TURNLOG_EXCLUDE": str(embedded.folder)}), asked)
    Privacy(settings).pause()
    record(settings, asked | {"session_id": "s2"})
    assert stored(settings) == []


def fire(laptop, name, data, home=None, change=lambda command: command):
    """As a client does it. Nothing may stay in its process group, which the client may kill."""
    command = change(hook_entries.handler("claude-code", name, home or laptop.home)["command"])
    env = {key: value for key, value in laptop.env.items() if key != "TURNLOG_HOME"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, shell=True, env=env, start_new_session=True, **pipes) as shell:
        shell.stdin.write(data if isinstance(data, bytes) else json.dumps(data).encode())
        assert (*shell.communicate(timeout=60), shell.returncode) == (b"", b"", 0)
    with pytest.raises(ProcessLookupError):
        os.killpg(shell.pid, 0)


def test_a_hook_returns_while_the_spool_is_locked_and_loses_nothing(embedded):
    home = embedded.folder / 'it\'s a "home" $HOME `x` é'
    settings = Settings(embedded.env | {"TURNLOG_HOME": str(home)})
    command = f"deploy {SECRET} " + "x " * 100_000  # more than a pipe holds
    with Spool(settings) as spool, spool._db:
        spool._db.execute("BEGIN IMMEDIATE")
        fire(
            embedded,
            "PermissionRequest",
            payload("PermissionRequest", PUSH | {"tool_input": {"command": command}}),
            home,
        )
    wait_for(lambda: waiting(settings, "embedded"), "the record")
    with tables(settings):
        assert not any(SECRET.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())
    embedded.env["TURNLOG_HOME"] = str(home)
    [session] = embedded.export("sessions")
    assert (session["state"], session["pid"], session["sources"]) == ("waiting", os.getpid(), ["hook"])
    assert session["approval"]["command"].startswith("deploy ")


@pytest.mark.parametrize("name", ["UserPromptSubmit", "PermissionRequest"])
def test_an_interrupt_is_read_from_claudes_transcript(embedded, name):
    def row(kind, text):
        message = {"content": [{"type": "text", "text": text}]}
        return (
            json.dumps({"type": kind, "message": message, "timestamp": datetime.now(UTC).isoformat()}) + "\n"
        )

    refusal, transcript = "[Request interrupted by user for tool use]", embedded.folder / "s1.jsonl"
    late = row("user", refusal)  # of the turn before
    fire(embedded, name, payload(name, PUSH | {"transcript_path": str(transcript)}))
    with transcript.open("a") as file:
        file.write(late + row("assistant", refusal) + row("user", f"What is {refusal}?"))
        file.write(last := row("user", refusal))
    wait_for(lambda: waiting(Settings(embedded.env), "embedded") == 2, "the hook and the interrupt")
    [session] = embedded.export("sessions")
    assert (session["state"], session["approval"]) == ("idle", None)
    assert session["state_at"] == json.loads(last)["timestamp"]


def test_the_wait_for_an_interrupt_ends_with_the_turn_or_the_client(tmp_path):
    transcript, note = str(tmp_path / "s1.jsonl"), tmp_path / "note"
    assert hook_interrupt.wait(transcript, 0, str(note), 0, 0, None) is None
    note.touch()
    assert hook_interrupt.wait(transcript, 0, str(note), note.stat().st_mtime_ns - 1, 0, None) is None
    with subprocess.Popen(["true"]) as client:
        pass
    assert hook_interrupt.wait(transcript, 0, str(note), note.stat().st_mtime_ns, 0, client.pid) is None


@pytest.mark.parametrize(
    "data", [b"", b"\xff{", b"[]", b"{}", b"[" * 100_000], ids=["none", "bytes", "list", "empty", "deep"]
)
def test_a_bad_payload_fails_nothing(embedded, data):
    fire(embedded, "Stop", data)
    assert not embedded.home.exists()


def test_a_huge_payload_is_read_to_its_end(embedded):
    fire(embedded, "Stop", b" " * (hook.MAX_BYTES + 2**21))
    assert not embedded.home.exists()


@pytest.mark.parametrize("part", ["hook.py", "python"])
def test_a_hook_outlives_turnlog_harmlessly(embedded, part):
    fire(embedded, "Stop", b" " * 2**20, change=lambda command: command.replace(part, "gone"))
    assert not embedded.home.exists()


def test_a_broken_home_fails_nothing(embedded):
    embedded.home.write_text("a file")
    fire(embedded, "UserPromptSubmit", payload("UserPromptSubmit"))
    assert embedded.home.read_text() == "a file"


def test_a_broken_config_shows_in_the_status_until_a_hook_gets_through(embedded):
    settings = Settings(embedded.env)
    environ = {"CLAUDE_CONFIG_DIR": str(embedded.folder), "PATH": ""}
    hook_settings.install(settings, "claude-code", environ)

    def status():
        return hook_settings.status(settings, "claude-code", environ)

    settings.config_file.write_text("excluded = []")
    fire(embedded, "Stop", payload("Stop"))
    wait_for(lambda: "unknown setting 'excluded'" in status().advice, "the failure")
    settings.config_file.unlink()
    fire(embedded, "Stop", payload("Stop"))
    wait_for(lambda: status().state == "installed", "the recovery")
    assert len(stored(settings)) == 1
