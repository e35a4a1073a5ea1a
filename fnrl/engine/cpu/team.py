"""The threads that share one member's large loops. `include/team.h` has their code."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fnrl.engine.cpu import build
from fnrl.engine.cpu.arena import arena
from fnrl.engine.toolchain import find_compiler


class _Team(threading.local):
    threads = 1
    _closing: ExitStack | None = None  # until the helpers have started

    @contextmanager
    def of(self, threads: int) -> Iterator[None]:
        """Meanwhile this thread's phases may use that many. The helpers start when one does."""
        with ExitStack() as closing:
            closing.callback(vars(self).clear)
            self.threads, self._closing = threads, closing if threads > 1 else None
            yield

    def start(self) -> None:
        closing, self._closing = self._closing, None
        if closing:
            library, _ = build.load('#include "team.h"\n', find_compiler())
            library.open_team.restype = ctypes.c_void_p
            if address := library.open_team(ctypes.c_long(self.threads)):
                closing.callback(library.close_team, ctypes.c_void_p(address))
                closing.callback(arena.set_team, arena.team)
                arena.set_team(address)


team = _Team()
