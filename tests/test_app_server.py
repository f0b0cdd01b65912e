"""An app-server's messages, through the source and the fold."""

import json
import time

import pytest
from desk import spooled
from tape import fold

from turnlog.sources.notifications import EXITED, OPENED, Family, Notifications
from turnlog.sources.outlet import Outlet
from turnlog.topics import codec
from turnlog.topics.settings import Settings

PARENTS = {"child": "root", "grandchild": "child", "stray": "other", "other": None, "loop": "loop"}
SECRET = "sk-ant-api03-" + "Zq7" * 31


class Server:
    def __init__(self, folder, **variables):
        self.settings = Settings({"TURNLOG_HOME": str(folder / "home"), "TURNLOG_USER": "dev"} | variables)
        self.outlet, self.folder, self.now = Outlet(self.settings), str(folder), time.time()
        root = {"id": "root", "originator": "Codex Desktop", "cliVersion": "0.1.2", "name": "Plum jam"}
        family = Family(root, lambda name: {"parentThreadId": PARENTS[name]} if name in PARENTS else {})
        self.source = Notifications(self.outlet, family, self.folder, {})
        self.source.record(self.now, OPENED, {"thread": root})

    def say(self, method, thread="root", **params):
        self.now += 1
        self.source.record(self.now, method, {"threadId": thread, **params})

    def status(self, kind, *flags, thread="root"):
        self.say("thread/status/changed", thread, status={"type": kind, "activeFlags": list(flags)})

    @property
    def tables(self):
        return fold([spooled(self.settings)])

    def session(self, *names):
        [row] = self.tables.sessions
        return [row[name] for name in names]

    def events(self):
        return [(row["type"], row["payload"]) for row in self.tables.events][1:]

    def spool(self):
        return b"".join(codec.decode(*codec.split(each))[1] for each in spooled(self.settings)).decode()


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


def test_idle_is_no_completion_and_archiving_is_no_end(server):
    assert server.session("surface", "client_version", "title") == ["desktop", "0.1.2", "Plum jam"]
    server.status("idle")
    server.say("thread/archived")
    server.status("notLoaded")
    assert server.session("state", "archived") == ["idle", True]
    server.say("thread/unarchived")
    server.say(EXITED)
    assert server.session("state", "archived") == ["ended", False]
    assert [kind for kind, _ in server.events()] == ["session.archived", "session.restored", "session.ended"]


def test_a_compaction_is_a_state_within_a_turn(server):
    server.status("active")
    server.say("item/started", item={"type": "contextCompaction"})
    server.status("active")
    assert server.session("state") == ["compacting"]
    server.say("item/completed", item={"type": "contextCompaction"})
    assert server.session("state") == ["running"]
    server.say("turn/completed", turn={"id": "t", "status": "failed", "error": {"message": "No."}})
    assert server.session("state") == ["idle"]
    assert server.events()[-1] == ("turn.failed", {"turn_id": "t", "status": "failed", "message": "No."})


def test_a_hooks_approval_outranks_the_placeholder_and_leaving_it_settles_both(server):
    server.status("active", "waitingOnApproval")
    assert server.session("state", "approval") == ["waiting", {"kind": "approval"}]
    hook = {"source": "hook", "client": "codex", "name": "PermissionRequest"}
    server.outlet.signal("root", server.folder, server.now - 0.5, {"tool_name": "Bash"}, {}, **hook)
    assert server.session("state", "approval") == ["waiting", {"tool": "Bash"}]
    server.status("active")
    assert server.session("state", "approval") == ["running", None]


def test_only_threads_that_lead_to_the_root_are_its_subagents(server):
    for thread in (*PARENTS, "unreadable"):
        server.say("turn/started", thread, turn={"id": "t"})
    assert server.session("id", "state", "live_subagents") == ["root", "idle", 2]
    server.say("turn/completed", "child", turn={"id": "t", "status": "completed"})
    server.say("thread/archived", "child")
    assert server.session("state", "live_subagents", "archived") == ["idle", 1, False]
    assert [kind for kind, _ in server.events()] == ["subagent.started"] * 2 + ["subagent.stopped"]


def test_the_unknown_survives_and_reasoning_and_deltas_are_never_spooled(server):
    server.say("item/reasoning/textDelta", delta="hidden")
    server.say("item/agentMessage/delta", delta="hidden")
    server.say("item/completed", item={"type": "reasoning", "summary": ["hidden"]})
    server.say("turn/completed", turn={"status": "completed", "items": [{"summary": ["hidden"]}]})
    for method in ("thread/teleported", "item/song/delta", "item/song/delta"):
        server.say(method, to="hidden")
    server.say("item/completed", item={"type": "hologram", "key": SECRET, "beam": "é" * 100_000})
    assert ("hidden" in server.spool(), SECRET in server.spool()) == (False, False)
    *named, (kind, payload) = server.events()[1:]
    assert named == [("unknown", {"name": "thread/teleported"}), ("unknown", {"name": "item/song/delta"})]
    assert (kind, payload["item"]["beam"][:2], payload["truncated"]) == ("unknown_item", "éé", True)
    assert len(json.dumps(payload)) <= 64 * 1024
    drift = ["app-server item hologram", "notification item/song/delta", "notification thread/teleported"]
    assert [row["what"] for row in server.tables.drift] == drift


def test_a_usage_only_session_keeps_its_states_and_no_text(tmp_path):
    server = Server(tmp_path, TURNLOG_USAGE_ONLY="1")
    server.say("thread/name/updated", threadName="Plum")
    server.say("item/completed", item={"type": "commandExecution", "command": "Plum", "exitCode": 2})
    server.say("item/completed", item={"type": "fileChange", "changes": [{"path": "Plum"}]})
    server.say("item/completed", item={"type": "hologram", "beam": "Plum"})
    server.say("error", error={"message": "Plum"})
    server.say("item/commandExecution/requestApproval", command="Plum", reason="Plum", cwd="Plum")
    server.status("active", "waitingOnApproval")
    assert "Plum" not in server.spool()
    assert server.session("state", "title") == ["waiting", None]
    assert server.events()[0] == ("tool.completed", {"type": "commandExecution", "exit_code": 2})


@pytest.mark.parametrize("odd", [7, [{}], {"type": [], "activeFlags": [{}], "status": {}}])
def test_odd_shapes_are_no_fault(server, odd):
    for method in ("thread/status/changed", "turn/completed", "item/completed", "thread/name/updated"):
        server.say(method, **dict.fromkeys(("status", "turn", "item", "threadName"), odd))
    server.say("turn/started", odd)
    assert server.tables.dead_letters == []
