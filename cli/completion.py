"""`turnlog completion`: a static script, so that pressing Tab starts no Python."""

from argparse import ArgumentParser, Namespace

from ..topics.settings import Settings
from . import main

SHELLS = ("bash", "zsh", "fish", "tcsh", "powershell")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=SHELLS)


def run(_: Settings, args: Namespace) -> None:
    import shtab

    print(shtab.complete(main.parser_for_completion(), args.shell))
