"""One laptop's credential, as one line of text. All of it is secret.

Every launch of a joined laptop reads it, so this module imports nothing slow.
"""

import base64
import codecs
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from .errors import UserError

MARK, VERSION = "turnlog-invitation-", "1"
FILE, VARIABLE = "invitation", "TURNLOG_INVITATION"  # in the home folder; in its place, for a CI job
MAX_BYTES = 2**20


class Invitation(NamedTuple):
    id: str  # what `turnlog revoke` takes
    user: str
    signing_key: str  # an Ed25519 private key, in hex
    partition: int  # of the raw topic, for all of this user's laptops
    kafka: str
    topic_prefix: str
    kafka_tls: bool
    kafka_ca: str  # as PEM. Without it, the system's authorities are trusted
    kafka_mechanism: str
    kafka_username: str
    kafka_password: str

    def __repr__(self) -> str:
        return f"<invitation {self.id} of {self.user}>"

    def settings(self) -> dict[str, Any]:
        own = ("id", "signing_key", "partition")
        return {name: value for name, value in self._asdict().items() if name not in own}

    def line(self) -> str:
        packed = zlib.compress(json.dumps(self._asdict()).encode(), 9)
        return f"{MARK}{VERSION}.{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"


def parse(text: str | bytes, source: str = "the invitation") -> Invitation:
    """Takes it as mail wraps it, or as PowerShell saves it. No error quotes it."""
    if isinstance(text, bytes):
        wide = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = text.decode("utf-16" if wide else "utf-8", errors="replace")
    mark, _, body = "".join(text.split()).strip("\ufeff\"'").partition(".")
    if not mark.startswith(MARK):
        raise UserError(f"{source} is not what `turnlog invite` prints: that starts with {MARK}")
    if mark != MARK + VERSION and mark.removeprefix(MARK).isdigit():
        raise UserError(f"{source} was made by a later release: upgrade turnlog")
    try:
        unpacker = zlib.decompressobj()
        fields = json.loads(unpacker.decompress(base64.urlsafe_b64decode(body + "=="), MAX_BYTES))
        whole = unpacker.eof and not unpacker.unused_data  # so its checksum was compared
        if whole and all(type(fields[name]) is kind for name, kind in Invitation.__annotations__.items()):
            return Invitation(*(fields[name] for name in Invitation._fields))
    except (ValueError, KeyError, TypeError, zlib.error):
        pass
    raise UserError(f"{source} is cut short or damaged: copy all of it again")


def read(path: Path) -> Invitation | None:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES), str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
