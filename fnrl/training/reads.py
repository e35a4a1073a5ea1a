"""Notes which settings the running code reads from an algorithm."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_stack
from typing import Any

from fnrl.algorithms.base import Algorithm
from fnrl.core.user_code import FNRL_DIRECTORY
from fnrl.training.extra_reach import ExtraReach
from fnrl.training.influence import Influence

# These validate, copy or compare settings, and use none.
_BOOKKEEPING: tuple[str, ...] = ("Configurable.", "Algorithm.__post_init__", "SharedPPO.for_task")
_BOOKKEEPING += ("Algorithm.setting_tensors", "MultiStage._unit_settings")
_GENERATED = ("__hash__", "__eq__", "__repr__")
# A user's code that calls one of these may use any setting, which is noted as `EVERY`.
_WHOLESALE = ("settings", "static_settings", "swept_settings")
EVERY = "*"
_WATCHING = threading.Lock()


@contextmanager
def watching(algo: Algorithm, influence: Influence, reach: ExtraReach) -> Iterator[set[str]]:
    """Gives the growing set of names, and labels each tensor of `setting_tensors` with its name.

    `algo` may work through other algorithms, so a read from one that has the same value counts.
    """
    read: set[str] = set()
    settings, thread = algo.settings(), threading.get_ident()

    def labelled(tensors: dict[str, Any]) -> dict[str, Any]:
        for name, tensor in tensors.items():
            influence.label(tensor, name)
        return tensors

    def look_up(owner: Algorithm, name: str) -> Any:
        value = object.__getattribute__(owner, name)
        if threading.get_ident() != thread:
            return value
        if name == "setting_tensors":
            return lambda: labelled(value())
        if name == "extra_term" and settings.get("extra_loss"):
            return partial(reach.follow, value)
        if name in _WHOLESALE and not sys._getframe(1).f_code.co_filename.startswith(
            FNRL_DIRECTORY
        ):
            read.update(() if _is_bookkeeping() else [EVERY])
        if name in settings and value in [settings[name]] and not _is_bookkeeping():
            read.add(name)
        return value

    with _WATCHING:
        setattr(Algorithm, "__getattribute__", look_up)  # noqa: B010
        try:
            yield read
        finally:
            del Algorithm.__getattribute__


def _is_bookkeeping() -> bool:
    codes = (frame.f_code for frame, _ in walk_stack(sys._getframe()))
    return any(c.co_qualname.startswith(_BOOKKEEPING) or c.co_name in _GENERATED for c in codes)
