"""Starts a part of turnlog that outlives its launch."""

import os
import subprocess
import sys

from ..topics.settings import Settings


def detach(settings: Settings, module: str, *words: str) -> subprocess.Popen[bytes]:
    """The process holds no terminal, pipe or folder of its parent, so nothing waits for it."""
    place = {
        "TURNLOG_HOME": str(settings.home),
        "TURNLOG_KAFKA": settings.kafka,
        "TURNLOG_TOPIC_PREFIX": settings.topic_prefix,
    }
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *words],
        env=os.environ | place,
        cwd=settings.home.anchor,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=flags,
    )
