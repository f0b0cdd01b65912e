"""turnlog as a user gets it: outside the checkout, with unpinned dependencies, beside the Agents SDK."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

CHECKOUT = Path(__file__).parents[1]

AGENTS_IS_THEIRS = """
from importlib.metadata import distribution, packages_distributions
import agents, turnlog.agents

assert agents.Agent(name="still theirs").name == "still theirs"
assert agents.__file__ == str(distribution("openai-agents").locate_file("agents/__init__.py"))
assert packages_distributions()["agents"] == ["openai-agents"]
assert turnlog.agents.__path__[0] == str(distribution("turnlog").locate_file("turnlog/agents"))
"""


def run(*words, cwd, env=None):
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{words} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as it is now, committed to a new repository."""
    folder = tmp_path_factory.mktemp("install") / "turnlog"
    ignored = [line.strip("/") for line in (CHECKOUT / ".gitignore").read_text("utf-8").split()]
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".git", *ignored))
    env = {"PATH": os.environ["PATH"], "HOME": str(folder.parent)}
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*author, "commit", "--message", "Snapshot"]):
        run("git", *words, cwd=folder, env=env)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    """Built by way of the source archive, so that a file missing from either shows."""
    run(find_uv_bin(), "build", "--out-dir", repository.parent / "dist", cwd=repository)
    [built] = (repository.parent / "dist").glob("*.whl")
    return built


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


def test_the_wheel_holds_every_source_file_under_turnlog(repository, wheel):
    setuptools = tomllib.loads((repository / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    files = [
        path for folder in setuptools["package-dir"].values() for path in (repository / folder).rglob("*")
    ]
    expected = {f"turnlog/{path.relative_to(repository).as_posix()}" for path in files if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_demo_runs_beside_openai_agents(source, request, embedded, tmp_path):
    venv = tmp_path / "venv"
    programs = venv / ("Scripts" if os.name == "nt" else "bin")
    run(find_uv_bin(), "venv", "--python", sys.executable, venv, cwd=tmp_path)
    for requirement in ("openai-agents", request.getfixturevalue(source)):
        run(find_uv_bin(), "pip", "install", "--python", venv, requirement, cwd=tmp_path)

    embedded.program = shutil.which("turnlog", path=programs)
    shown = embedded.run("demo", env={"PATH": os.pathsep.join([str(programs), os.defpath])}).stdout

    assert {"user", "assistant", "tool", "result"} <= set(re.findall(r"^\w+", shown, re.MULTILINE)), shown
    assert any(float(amount) > 0 for amount in re.findall(r"\$(\d+\.\d+)", shown)), shown
    run(shutil.which("python", path=programs), "-I", "-c", AGENTS_IS_THEIRS, cwd=tmp_path)
