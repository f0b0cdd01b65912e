"""Finds a Windows command, and keeps its arguments away from cmd.exe.

Windows runs a `.cmd` file through cmd.exe, which would act on `&`, `%` and quotes in a prompt.
npm's launchers only name a script or a program, so that is started directly.
"""

import errno
import os
import re
import shutil
from pathlib import Path

from ..topics.errors import UserError

NPM_TARGET = re.compile(r'"%(?:dp0%|~dp0)\\([^"%]+\.(?:exe|[cm]?js))"\s+%\*', re.IGNORECASE)
# Between double quotes, cmd.exe gives a meaning to these alone.
UNQUOTABLE = re.compile(r'["%!\r\n]')


def command_line(command: list[str]) -> list[str] | str:
    if not (found := shutil.which(command[0])):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), command[0])
    program, arguments = Path(found).absolute(), command[1:]
    if program.suffix.lower() not in (".cmd", ".bat"):
        return [found, *arguments]
    if direct := _npm_target(program):
        return [*direct, *arguments]
    words = [str(program), *arguments]
    if any(map(UNQUOTABLE.search, words)):
        raise UserError(
            f'cmd.exe would interpret ", %, ! or a line break in the arguments of {program.name}; '
            "run the program that it starts, or pass the text on standard input"
        )
    # Doubled, a backslash at the end of a word does not escape its closing quote.
    quoted = " ".join('"' + re.sub(r"(\\+)$", r"\1\1", word) + '"' for word in words)
    return f'"{os.environ.get("COMSPEC", "cmd.exe")}" /d /v:off /s /c "{quoted}"'


def _npm_target(launcher: Path) -> list[str] | None:
    named = NPM_TARGET.search(launcher.read_text("utf-8", "replace"))
    if not named or not (target := launcher.parent.joinpath(*named[1].split("\\"))).is_file():
        return None
    if target.suffix.lower() == ".exe":
        return [str(target)]
    beside = launcher.with_name("node.exe")
    node = str(beside) if beside.is_file() else shutil.which("node.exe")
    return [node, str(target)] if node else None
