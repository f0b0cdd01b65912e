"""Installs the pinned Claude Code and Codex programs into a cache. Run as a script, it does only that."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kafka_jars import cache_folder

CLAUDE_VERSION = "2.1.358"
CODEX_VERSION = "0.177.4"


def install():
    """Returns a folder for PATH that holds `claude` and `codex`."""
    folder = cache_folder() / f"claude-{CLAUDE_VERSION}-codex-{CODEX_VERSION}"
    if not folder.is_dir():
        print(f"Installing Claude Code and Codex into {folder}", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _install_into(Path(scratch, "clients")).rename(folder)
    return folder / "bin"


def _install_into(stage):
    npm = shutil.which("npm")
    assert npm, "the real clients are installed with npm, which is not on PATH"
    packages = [f"@anthropic-ai/claude-code@{CLAUDE_VERSION}", f"@openai/codex@{CODEX_VERSION}"]
    options = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
    (stage / "bin").mkdir(parents=True)
    subprocess.run([npm, "install", "--prefix", stage, *options, *packages], check=True)
    # Claude Code's install script would only pick this platform's binary.
    claude = min(stage.glob("node_modules/@anthropic-ai/claude-code-*/claude"), key=lambda p: len(str(p)))
    (stage / "bin" / "claude").symlink_to(".." / claude.relative_to(stage))
    (stage / "bin" / "codex").symlink_to("../node_modules/.bin/codex")
    return stage


if __name__ == "__main__":
    install()
