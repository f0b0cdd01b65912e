"""The directories in which nothing is recorded, and where a request names its own."""

import contextlib
import html
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from ..topics.jsontext import as_object, dig, objects
from .plain import Plain
from .worktrees import counterparts

# Each begins with a literal, which keeps the scan fast.
IN_TEXT = (
    re.compile(r"cwd>(.{1,4096}?)</cwd"),  # Codex
    re.compile(r"orking directory: (.{1,4096})"),  # Claude Code
)
# A tool's result, or the model, may mention any directory.
OTHER_ROLES = ("assistant", "tool", "function")
WORKSPACE_FIELDS = ("cwd", "path", "root")


class Exclusion:
    def __init__(self, folders: Sequence[object]) -> None:
        self._folders: list[str] = []
        self.fault: str | None = None
        for folder in folders:
            if isinstance(folder, str) and os.path.isabs(os.path.expanduser(folder)):
                self._folders.append(os.path.expanduser(folder))
            else:
                self.fault = f"exclude: {folder!r} must be an absolute path, or begin with ~"

    def __bool__(self) -> bool:
        return bool(self._folders)

    def covers(self, directory: str) -> bool:
        """Links and worktrees are resolved each time: one may have been made since the launch began."""
        if not self._folders:
            return False
        inner = {form for place in (directory, *counterparts(directory)) for form in _spellings(place)}
        outer = {form for folder in self._folders for form in _spellings(folder)}
        return any(each.is_relative_to(folder) for each in inner for folder in outer)


def named_directories(plain: Plain) -> set[str]:
    found = {path.strip() for text in _own_texts(plain) for rule in IN_TEXT for path in rule.findall(text)}
    named: list[object] = [*found, *map(html.unescape, found)]  # Codex escapes it as XML
    for place in (plain.turn, as_object(plain.fields.get("metadata"))):
        listed = place.get("workspaces")
        named += [place.get("cwd"), *(listed if isinstance(listed, dict | list) else ())]
        entries = objects(list(listed.values()) if isinstance(listed, dict) else listed)
        named += [dig(entry, name) for entry in entries for name in WORKSPACE_FIELDS]
    return {each for each in named if isinstance(each, str) and os.path.isabs(each)}


def _own_texts(plain: Plain) -> Iterator[str]:
    """What the client and its user wrote. No wire family keeps a tool's result under `text`."""
    contents = [plain.fields.get(name) for name in ("system", "instructions", "input")]
    for message in objects(plain.fields.get("messages")) + objects(plain.fields.get("input")):
        if message.get("role") not in OTHER_ROLES:
            contents.append(message.get("content"))
    for content in contents:
        texts = (content, *(part.get("text") for part in objects(content)))
        yield from (text for text in texts if isinstance(text, str))


def _spellings(path: str) -> set[PurePath]:
    forms = {os.path.normpath(path)}
    with contextlib.suppress(OSError, ValueError):
        forms.add(os.path.realpath(path))
    # The usual file system of macOS ignores case. On Windows, PurePath does so itself.
    return {PurePath(form.casefold() if sys.platform == "darwin" else form) for form in forms}
