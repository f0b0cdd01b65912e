"""The directories in which nothing is recorded, and where a request names its own."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import PurePath

from ..topics.errors import UserError
from ..topics.jsontext import as_object, dig, loads
from .plain import Plain, objects

# In the bytes of a JSON body. Each begins with a literal, which keeps the scan fast.
_CHARACTER = rb'(?:[^"\\]|\\[^n])'
IN_TEXT = (
    re.compile(rb"cwd(?:>|\\u003[eE])(%b{1,4096}?)(?:<|\\u003[cC])\\?/cwd" % _CHARACTER),  # Codex
    re.compile(rb"orking directory: (%b{1,4096})" % _CHARACTER),  # Claude Code
)
WORKSPACE_FIELDS = ("cwd", "path", "root")


class Exclusion:
    def __init__(self, folders: Sequence[object]) -> None:
        self._folders: list[str] = []
        for folder in folders:
            if not isinstance(folder, str) or not os.path.isabs(os.path.expanduser(folder)):
                raise UserError(f"exclude: {folder!r} must be an absolute path, or begin with ~")
            self._folders.append(os.path.expanduser(folder))

    def __bool__(self) -> bool:
        return bool(self._folders)

    def covers(self, directory: str) -> bool:
        """Links are resolved each time: one may have been made since the launch began."""
        return any(
            inner.is_relative_to(outer)
            for folder in self._folders
            for outer in _spellings(folder)
            for inner in _spellings(directory)
        )


def named_directories(plain: Plain) -> set[str]:
    named: list[object] = []
    for pattern in IN_TEXT:
        for escaped in set(pattern.findall(plain.request)):
            with contextlib.suppress(ValueError):
                named.append(loads(b'"%b"' % escaped).strip())
    for place in (plain.turn, as_object(plain.fields.get("metadata"))):
        listed = place.get("workspaces")
        named += [place.get("cwd"), *(listed if isinstance(listed, dict | list) else ())]
        entries = objects(list(listed.values()) if isinstance(listed, dict) else listed)
        named += [dig(entry, name) for entry in entries for name in WORKSPACE_FIELDS]
    return {each for each in named if isinstance(each, str) and os.path.isabs(each)}


def _spellings(path: str) -> set[PurePath]:
    forms = {os.path.normpath(path)}
    with contextlib.suppress(OSError, ValueError):
        forms.add(os.path.realpath(path))
    # The usual file system of macOS ignores case. On Windows, PurePath does so itself.
    return {PurePath(form.casefold() if sys.platform == "darwin" else form) for form in forms}
