"""`turnlog codex app-server`, out of the keyboard's reach: Ctrl-C must end the turn, and not the server.

It ends with its standard input, and so with the process that started it.
"""

import os
import sys

from ..proxy_edge.launch import launch
from ..topics.settings import Settings

if __name__ == "__main__":
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)  # children inherit it
    else:
        os.setsid()
    sys.exit(launch(Settings(), "codex", ["app-server", *sys.argv[1:]]))
