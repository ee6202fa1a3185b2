"""Helper processes that end with their parent. Unlike multiprocessing's, they do not import the user's script again."""

import os
import pickle
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any


class Channel:
    """Messages between two of our own processes. `receive` raises `EOFError` once the other has ended."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)  # `Connection.send` would share tensors' memory
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self) -> Any:
        try:
            return pickle.loads(self._connection.recv_bytes())
        except OSError as error:
            raise EOFError(error) from error


class Child(Channel):
    """Runs a module, which calls `parent`. The terminal's Ctrl-C does not reach it."""

    def __init__(self, module: str, *descriptors: int) -> None:
        ours, theirs = Pipe()
        super().__init__(ours)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE, pass_fds=(theirs.fileno(), *descriptors), start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )  # fmt: skip

    def kill(self) -> None:
        with self.process:
            self.process.kill()


def parent() -> Channel:
    def follow() -> None:
        os.read(0, 1)  # nothing is ever written
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    return Channel(Connection(int(sys.argv[1])))
