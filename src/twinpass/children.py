"""Child processes that end with their parent. Unlike multiprocessing's, they do not import the user's script again."""

import os
import pickle
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any


class Channel:
    """One end of a pipe between two of our processes. Messages are pickled, so the other end must be trusted."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()

    def send(self, message: Any) -> None:
        """Send a copy of the message. Several threads may send at once."""
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)  # `Connection.send` would share tensors' memory
        with self._send_lock:
            self._connection.send_bytes(pickled)

    def receive(self) -> Any:
        """Wait for the next message. Raise `EOFError` once the other process has ended."""
        try:
            return pickle.loads(self._connection.recv_bytes())
        except OSError as error:
            raise EOFError(error) from error


class Child(Channel):
    """A process that runs `python -m module`, and the channel to it. The module must call `parent`.

    The child inherits the given file descriptors. It has a session of its own, so the terminal's Ctrl-C misses it.
    """

    def __init__(self, module: str, *descriptors: int) -> None:
        parent_end, child_end = Pipe()
        super().__init__(parent_end)
        # The child imports from exactly where this process does: -P keeps its working directory off the path.
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(child_end.fileno())],
                stdin=subprocess.PIPE,  # closes when this process ends, however it ends
                pass_fds=(child_end.fileno(), *descriptors),
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": python_path},
            )

    def kill(self) -> None:
        """Kill the process, and wait until it has ended."""
        with self.process:
            self.process.kill()


def parent() -> Channel:
    """In a `Child`'s process, return the channel to the parent, and arrange to exit when the parent does."""

    def exit_with_parent() -> None:
        os.read(0, 1)  # the parent never writes to standard input, so this returns only when the pipe closes
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    return Channel(Connection(int(sys.argv[1])))
