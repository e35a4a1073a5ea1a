"""A new interpreter that serves this one over a pipe, so a user's script needs no `__main__` guard.

This file is also its script: `children.py MODULE:FUNCTION DESCRIPTOR IMPORT_PATH...`.
"""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Child:
    """Runs `serve` on one thread, with this process's import path and without its input."""

    def __init__(
        self, serve: Callable[[Connection], None], new_session: bool = False, **variables: str
    ) -> None:
        """In a `new_session` it leads a process group, which no signal of the terminal reaches."""
        if sys.platform == "win32":
            from fnrl.core.errors import FnrlError  # as a script, this has no import path yet

            raise FnrlError(
                "fnrl starts no workers on Windows; install WSL (`wsl --install`) and run it "
                "there, or pass workers=1"
            )
        self.connection, theirs = Pipe()
        script = [sys.executable, "-P", __file__, f"{serve.__module__}:{serve.__name__}"]
        with theirs:
            self.process = subprocess.Popen(
                [*script, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | variables,
                start_new_session=new_session,
            )

    def post(self, pickled: bytes) -> None:
        with suppress(ConnectionError):  # reading its answer will show that it has died
            self.connection.send_bytes(pickled)


if __name__ == "__main__":
    sys.path[:] = sys.argv[3:]
    pkgutil.resolve_name(sys.argv[1])(Connection(int(sys.argv[2])))
