"""Installing and removing the hooks."""

import json
import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnlog.sources import hook_entries
from turnlog.sources.hook_settings import CLIENTS, install, settings_file, status, uninstall
from turnlog.topics.errors import UserError
from turnlog.topics.settings import Settings

THEIRS = {"matcher": "", "hooks": [{"type": "command", "command": 'say "finí ]}"'}]}
USUAL = {"env": {"KEY": "quince-sesame"}, "hooks": {"Stop": [THEIRS], "PreToolUse": [THEIRS]}, "n": 1.50}
PRETTY = json.dumps(USUAL, indent=2, ensure_ascii=False) + "\n"
SAVED = {
    "pretty": PRETTY,
    "windows": "\ufeff" + PRETTY.replace("\n", "\r\n"),
    "tabs, no last newline": json.dumps(USUAL, indent="\t"),
    "one line": json.dumps(USUAL, separators=(",", ":")),
    "no hooks": '{ "model" : "opus", "big": 1e400 }\n\n',
    "empty object": "{ }\n",
    "empty hooks": '{\n  "hooks": {\n  }\n}',
    "empty event": '{"hooks": {"Stop": [ ]}}',
    "repeated key": '{"hooks": {}, "hooks": {"Stop": []}}',
    "empty": "",
    "blank": "\ufeff\r\n",
}


class Machine:
    def __init__(self, folder, client):
        self.folder, self.client = folder, client
        self.environ = {
            "TURNLOG_HOME": str(folder / "home"),
            "CLAUDE_CONFIG_DIR": str(folder / "config"),
            "CODEX_HOME": str(folder / "config"),
            "PATH": str(folder),
        }
        self.file = settings_file(client, self.environ)

    def do(self, action):
        return action(Settings(self.environ), self.client, self.environ)

    def save(self, text):
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_bytes(text.encode())

    def load(self):
        return json.loads(self.file.read_bytes())

    def has_claude(self, version):
        (self.folder / "claude").write_text(f"#!/bin/sh\necho '{version} (Claude Code)'\n")
        (self.folder / "claude").chmod(0o755)


@pytest.fixture(params=CLIENTS)
def machine(request, tmp_path):
    return Machine(tmp_path, request.param)


def check_round_trip(machine, text):
    machine.save(text)
    before = json.loads(text.strip("\ufeff\r\n") or "{}")
    assert machine.do(install)
    installed, after = machine.file.read_bytes(), machine.load()
    for event, groups in before.pop("hooks", {}).items():
        assert after["hooks"][event][: len(groups)] == groups
    for event in hook_entries.EVENTS[machine.client]:
        assert hook_entries.is_ours(after["hooks"][event][-1]["hooks"][0])
    assert after == before | {"hooks": after["hooks"]}
    assert not machine.do(install)
    assert machine.file.read_bytes() == installed
    assert not any(b"quince" in path.read_bytes() for path in (machine.folder / "home").iterdir())
    assert machine.do(uninstall)
    assert not machine.do(uninstall)
    assert machine.file.read_bytes() == text.encode()
    assert os.listdir(machine.file.parent) == [machine.file.name]


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_uninstall_restores_every_byte(machine, text):
    check_round_trip(machine, text)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from(["Stop", "SessionEnd", "Other"]), st.lists(st.just(THEIRS), max_size=2)),
    st.dictionaries(st.text('a"\\{]:,', max_size=3), st.text() | st.lists(st.none()), max_size=3),
    st.sampled_from([None, 0, 3]),
    st.sampled_from([(",", ":"), (" , ", " : ")]),
)
def test_any_layout_is_restored(tmp_path_factory, hooks, others, indent, separators):
    text = json.dumps({"hooks": hooks} | others, indent=indent, separators=separators, sort_keys=True)
    check_round_trip(Machine(tmp_path_factory.mktemp("layout"), "codex"), text)


def test_a_file_that_install_made_goes_unless_the_user_added_to_it(machine):
    machine.do(install)
    assert stat.S_IMODE(machine.file.stat().st_mode) == 0o600
    machine.do(uninstall)
    assert not machine.file.parent.exists()
    machine.do(install)
    machine.save(json.dumps(machine.load() | {"model": "opus"}))
    machine.do(uninstall)
    assert machine.load() == {"model": "opus"}


def test_later_hooks_of_the_user_stay_and_codex_finds_them_in_their_places(machine):
    machine.save(PRETTY)
    machine.do(install)
    value = machine.load()
    value["hooks"]["Stop"].append(THEIRS)
    value["hooks"]["PreCompact"][0]["hooks"].insert(0, THEIRS["hooks"][0])
    machine.save(json.dumps(value))
    machine.do(uninstall)
    gap = [{"hooks": []}] if machine.client == "codex" else []
    added = {"Stop": [THEIRS, *gap, THEIRS], "PreCompact": [{"hooks": THEIRS["hooks"]}]}
    assert machine.load() == USUAL | {"hooks": USUAL["hooks"] | added}


def test_hooks_of_another_home_are_replaced_in_place(machine):
    machine.save(PRETTY)
    assert machine.do(status).state == "absent"
    machine.do(install)
    machine.environ["TURNLOG_HOME"] = str(machine.folder / "other")
    assert machine.do(status).state == "outdated"
    assert machine.do(install)
    theirs, ours = machine.load()["hooks"]["Stop"]
    assert theirs == THEIRS
    assert machine.environ["TURNLOG_HOME"] in ours["hooks"][0]["command"]
    assert machine.do(status).state == {"codex": "untrusted", "claude-code": "installed"}[machine.client]
    machine.do(uninstall)
    assert machine.file.read_text("utf-8") == PRETTY


def test_links_and_modes_stay(machine):
    target = machine.folder / "dotfile"
    target.write_text(PRETTY, "utf-8")
    target.chmod(0o640)
    machine.file.parent.mkdir()
    machine.file.symlink_to(target)
    for action in (install, uninstall):
        assert machine.do(action)
        assert machine.file.is_symlink()
        assert stat.S_IMODE(target.stat().st_mode) == 0o640
    target.chmod(0o444)
    with pytest.raises(UserError, match="read-only"):
        machine.do(install)
    assert target.read_text("utf-8") == PRETTY


@pytest.mark.parametrize(
    "data",
    [b'{"a": 1,}', b"// why\n{}", b"[]", b'{"hooks": []}', b'{"hooks": {"Stop": {}}}', "{}".encode("utf-16")],
)
def test_a_file_that_cannot_be_understood_is_left_alone(machine, data):
    machine.save("")
    machine.file.write_bytes(data)
    for action in (install, uninstall):
        with pytest.raises(UserError, match=f"{machine.file.name}.* left as it is"):
            machine.do(action)
    assert machine.do(status).state == "unreadable"
    assert machine.file.read_bytes() == data


def test_claude_gets_only_the_events_that_its_version_knows(tmp_path):
    machine = Machine(tmp_path, "claude-code")

    def newer():
        machine.do(install)
        return machine.load()["hooks"].keys() - hook_entries.EVENTS["claude-code"]

    assert newer() == set()
    machine.has_claude("2.1.104")
    assert newer() == {"StopFailure", "PostCompact"}
    (tmp_path / "claude").unlink()
    assert newer() == {"StopFailure", "PostCompact"}
    machine.has_claude("2.0.77")
    assert machine.do(status).state == "outdated"
    assert newer() == set()
    machine.save(json.dumps(machine.load() | {"disableAllHooks": True}))
    assert machine.do(status).state == "disabled"


def test_powershell_takes_every_path_as_text():
    words = ["C:/O'Neil $x/python.exe", "-I", "-S", "C:/a\u2019b/sources/hook.py", "codex", "Stop", "C:/h h"]
    command = hook_entries.for_powershell(words)
    assert (
        "& 'C:/O''Neil $x/python.exe' -I -S 'C:/a\u2019\u2019b/sources/hook.py' codex Stop 'C:/h h'"
        in command
    )
    assert hook_entries.is_ours({"command": command})


def test_the_command_serves_one_client_though_the_others_file_is_broken(embedded):
    broken = embedded.folder / ".claude" / "settings.json"
    broken.parent.mkdir()
    broken.write_text("{")
    done = embedded.run("hooks", "install", check=False)
    assert done.returncode == 1
    assert f"{broken} is not valid JSON" in done.stderr
    assert "Hooks need review" in done.stdout
    assert "TURNLOG_USER" in done.stdout
    assert "codex: untrusted" in embedded.run("hooks", "status").stdout
    assert "removed" in embedded.run("hooks", "uninstall", "codex").stdout
    assert not (embedded.folder / ".codex").exists()
