"""Runs a command in a Linux network namespace that has only loopback.

Chosen loopback ports of the outside stay reachable under the same numbers. Each is carried in by a Unix
socket, which belongs to the file system and not to a namespace. This file is also the inner half:

    python offline.py SOCKET_FOLDER COMMAND...
"""

import contextlib
import functools
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


@functools.cache
def unshare_command():
    """The words that make a namespace here, or None. Anyone but root needs a user namespace too."""
    if not shutil.which("unshare"):
        return None
    for words in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        with tempfile.TemporaryDirectory() as nothing:
            trial = subprocess.run([*words, sys.executable, __file__, nothing, "true"], capture_output=True)
        if trial.returncode == 0:
            return [shutil.which("unshare"), *words[1:]]
    return None


@contextlib.contextmanager
def only_reaching(*ports):
    """Yields the words to put before a command."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as listeners:
        for port in ports:
            listener = listeners.enter_context(
                socket.create_server(f"{folder}/{port}", family=socket.AF_UNIX)
            )
            listeners.callback(listener.shutdown, socket.SHUT_RDWR)  # wakes the thread in accept()
            _in_background(_forward, listener, socket.AF_INET, ("127.0.0.1", port))
        yield [*unshare_command(), sys.executable, __file__, folder]


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _forward(listener, family, address):
    with contextlib.suppress(OSError):
        while True:
            _in_background(_join, listener.accept()[0], family, address)


def _join(near, family, address):
    with near, socket.socket(family) as far, contextlib.suppress(OSError):
        far.connect(address)
        answers = _in_background(_copy, far, near)
        _copy(near, far)
        answers.join()


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _inside(folder, *command):
    import fcntl

    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    for path in Path(folder).iterdir():
        listener = socket.create_server(("127.0.0.1", int(path.name)))
        _in_background(_forward, listener, socket.AF_UNIX, str(path))
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(_inside(*sys.argv[1:]))
