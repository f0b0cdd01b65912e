"""The hook command: `python -I -S hook.py CLIENT EVENT HOME [PID]`, with the client's payload on stdin.

The client waits for it, so it runs as a plain script, imports next to nothing, and leaves the recording
to `hook_recorder`. It only keeps notes of what is open in each thread, because the next hook needs them.
A note holds a checksum, and so does its name.
"""

import os
import sys
import time

FOLDER = "hooks"  # in the home; it holds one folder for each kind of note
APPROVAL, TURN = "approval", "turn"
MAX_BYTES = 64 * 2**20
AFTER_TOOLS = ("PostToolUse", "PostToolUseFailure", "PostToolBatch")
TURN_ENDS = ("Stop", "StopFailure", "Interrupt", "SubagentStop", "SessionEnd")
FIELDS = """session_id cwd hook_event_name agent_id agent_type turn_id source reason trigger error
    notification_type is_interrupt tool_name""".split()
# What a tool acts on. The rest of its input, and all of its response, go no further than this process.
SUBJECTS = ("command", "file_path", "notebook_path", "path")


def main(client: str, event: str, home: str, pid: str = "") -> None:
    at = time.time()
    if os.path.isabs(chosen := os.path.expanduser(os.environ.get("TURNLOG_HOME", ""))):
        home = chosen  # where the client's traffic goes, if turnlog launched it
    data = sys.stdin.buffer.read(MAX_BYTES)
    while sys.stdin.buffer.read(2**20):  # a client counts a closed pipe as a failure
        data = b""
    approvals = os.path.join(home, FOLDER, APPROVAL)
    if event in ("PostToolUse", "PostToolBatch") and not (os.path.isdir(approvals) and os.listdir(approvals)):
        return
    import json

    given = json.loads(data.decode("utf-8-sig", "replace"))
    if not (payload := digest(given, home)):
        return
    message = {"client": client, "at": at, "pid": pid, "payload": payload}
    if client == "claude-code":
        message["pid"] = os.environ.get("CLAUDE_PID") or pid
        kind = {"UserPromptSubmit": TURN, "PermissionRequest": APPROVAL}.get(event)
        # A turn that no prompt began has nobody watching it yet.
        if kind and "agent_id" not in payload and not (kind == APPROVAL and payload["in_turn"]):
            message["watch"] = _watch(given.get("transcript_path"), _Note(home, kind, payload).path)
    _hand_over(json.dumps(message).encode(), home)


def _watch(transcript: object, note: str) -> tuple[str, int, str, int] | None:
    """Where `hook_interrupt` starts from."""
    if not isinstance(transcript, str) or not os.path.exists(note):
        return None
    size = os.path.getsize(transcript) if os.path.exists(transcript) else 0
    return transcript, size, note, os.stat(note).st_mtime_ns


def digest(given: dict, home: str) -> dict | None:
    """The part of a payload that is needed, with what was open in its thread. None if it is no news."""
    payload = {name: given[name] for name in FIELDS if isinstance(given.get(name), str | bool)}
    event, tool_input = payload["hook_event_name"], given.get("tool_input")
    if event in AFTER_TOOLS:
        payload.pop("error", None)  # there it is the tool's output
    tool_input = tool_input if isinstance(tool_input, dict) else {}
    subject = {name: tool_input[name] for name in SUBJECTS if isinstance(tool_input.get(name), str)}
    approval, turn = (_Note(home, kind, payload) for kind in (APPROVAL, TURN))
    # A request has no id, and other tools may finish while it waits.
    call = _checksum(payload.get("tool_name"), subject)
    payload |= {"in_approval": bool(approval.text), "in_turn": bool(turn.text)}
    compacted = event == "SessionStart" and payload.get("source") == "compact"
    if event == "PermissionRequest":
        payload["tool_input"] = _patched(subject) if payload.get("tool_name") == "apply_patch" else subject
        approval.write(call)
    elif event == "UserPromptSubmit":
        turn_id = _checksum(payload.get("turn_id"))
        payload["steers"] = "turn_id" in payload and turn.text == turn_id
        if not payload["steers"]:
            turn.write(turn_id)
            approval.remove()
    elif (
        event in TURN_ENDS
        or payload.get("is_interrupt")
        or payload.get("notification_type") == "idle_prompt"
        or (event == "SessionStart" and not compacted)
        or (event == "PreCompact" and payload.get("trigger") == "manual")
    ):
        turn.remove()
        approval.remove()
    elif event in AFTER_TOOLS:
        if not approval.text or (event != "PostToolBatch" and approval.text != call):
            return None
        approval.remove()
    return payload


def _patched(subject: dict[str, str]) -> dict[str, str]:
    """Codex gives a whole patch as the command. Its first file stands for it."""
    heads = (line.partition(" File: ") for line in subject.get("command", "").splitlines())
    return next(({"path": path} for verb, _, path in heads if path and verb.startswith("*** ")), {})


class _Note:
    """A failure here, as on a full disk, must not lose the event itself."""

    def __init__(self, home: str, kind: str, payload: dict) -> None:
        self._folders = [home, os.path.join(home, FOLDER), os.path.join(home, FOLDER, kind)]
        self.path = os.path.join(self._folders[-1], _checksum(payload["session_id"], payload.get("agent_id")))
        try:
            with open(self.path, "rb") as file:
                self.text = file.read(64).decode(errors="replace")
        except OSError:
            self.text = ""

    def write(self, text: str) -> None:
        try:
            for folder in self._folders:
                os.makedirs(folder, 0o700, exist_ok=True)
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(text.encode())
        except OSError:
            return

    def remove(self) -> None:
        try:
            os.remove(self.path)
        except OSError:
            return


def _checksum(*values: object) -> str:
    from zlib import crc32

    return f"{crc32(ascii(values).encode()):08x}"


def _hand_over(message: bytes, home: str) -> None:
    """Through a pipe, since the text is not yet redacted."""
    if sys.platform != "win32":
        gone, going = os.pipe()
        if os.fork():
            os.close(going)
            os.read(gone, 1)  # from here on, the end of the client's process group spares the child
            return
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nothing, stream)
        os.closerange(3, 1024)
    import subprocess

    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    recorder = subprocess.Popen(
        [sys.executable, "-E", "-P", "-m", "turnlog.sources.hook_recorder"],
        env=os.environ | {"TURNLOG_HOME": home},
        cwd=os.path.abspath(os.sep),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        creationflags=flags,
    )
    assert recorder.stdin
    with recorder.stdin as pipe:
        pipe.write(message)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:5])
    finally:
        os._exit(0)  # whatever happened: any other status would reach the agent
