"""The names that tools share across clients, and what a call's input says."""

import re
from collections import defaultdict
from itertools import takewhile
from urllib.parse import unquote

from ..topics.jsontext import as_object
from .wire.model import Block, string
from .wire.request import Message

# Claude Code's names are the common ones. A tool that is not listed keeps its own.
COMMON_NAMES = {
    "Bash": ("exec_command", "write_stdin", "shell", "shell_command", "local_shell", "container.exec"),
    "Edit": ("apply_patch", "MultiEdit"),
    "Read": ("read_mcp_resource", "read_file", "view_image"),
    "Grep": ("grep_files",),
    "Glob": ("list_dir",),
    "Agent": ("Task", "spawn_agent"),
    "SendMessage": ("send_message", "send_input", "followup_task"),
    "ToolSearch": ("tool_search",),
    "TodoWrite": ("update_plan",),
    "AskUserQuestion": ("request_user_input",),
    "WebSearch": ("web_search",),
    "WebFetch": ("web_fetch",),
}
_COMMON = {name: common for common, names in COMMON_NAMES.items() for name in names}
# In Codex's code mode, every tool is called from a script.
SCRIPT_TOOL, SCRIPTED_CALL = "exec", re.compile(r"\btools\.(\w+)\s*\(")
DURATION = re.compile(r"([^;=\s]+)=([0-9]{1,12})(?=\s*;|\s*\Z)")


def common_name(call: Block) -> str | None:
    """None for a skill, which is counted apart from tools."""
    name = call.name or ""
    if name == SCRIPT_TOOL and (scripted := SCRIPTED_CALL.search(call.text)):
        name = scripted[1]
    return None if skill_of(call) else _COMMON.get(name, name) or None


def skill_of(block: Block) -> str | None:
    return block.skill or (_argument(block, "skill", "command") if block.name == "Skill" else None)


def task_of(call: Block) -> str | None:
    """What a call that starts a subagent asks of it."""
    return (
        _argument(call, "prompt", "message") if _COMMON.get(call.name or "", call.name) == "Agent" else None
    )


def agent_type_of(call: Block) -> str | None:
    return _argument(call, "subagent_type", "agent_type")


def time_results(history: list[Message], hint: str) -> None:
    """Gives the last tool results the times in Claude Code's hint, such as `Bash=742;Read=9`."""
    times: dict[str | None, list[int]] = defaultdict(list)
    for name, milliseconds in DURATION.findall(hint):
        times[unquote(name)].append(int(milliseconds))
    after = len(list(takewhile(lambda message: message.role != "assistant", reversed(history))))
    blocks = [block for message in history[-after - 1 :] for block in message.blocks]
    names = {block.call_id: block.name for block in blocks if block.kind == "tool_call"}
    for name, measured in times.items():
        results = [each for each in blocks if each.kind == "tool_result" and names.get(each.call_id) == name]
        if len(results) == len(measured):  # a call that never ran has no entry, and shifts the others
            for result, milliseconds in zip(results, measured, strict=True):
                result.duration_ms = milliseconds


def _argument(call: Block, *names: str) -> str | None:
    arguments = as_object(call.text)
    return next((value for name in names if (value := string(arguments.get(name)).strip())), None)
