"""`turnlog export parquet`."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from ..sinks import parquet
from ..sinks.parquet_folder import Folder
from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output
from .access import tables
from .output import plural


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="new, empty, or that of an earlier export")
    parser.add_argument("--user", help="only this user's rows")
    parser.add_argument("--no-text", action="store_true", help="only what the analyst role can read")
    parser.add_argument("--group-readable", action="store_true", help="default: only you can read the files")


def run(settings: Settings, args: Namespace) -> None:
    if not find_spec("pyarrow"):
        raise UserError("this needs pyarrow: install turnlog with its extra, as in pip install '.[parquet]'")
    path = args.folder.expanduser()
    with tables(settings) as db:
        done = parquet.export(db, Folder(path, args.group_readable), args.user, not args.no_text)
    wrote = f"Wrote {plural(done['rows'], 'row')} in {plural(done['files'], 'file')}"
    removed = f", and removed {plural(done['removed'], 'file')}" * bool(done["removed"])
    output.lines([f"{wrote}{removed}." if done.total() else f"{path} is up to date."])
