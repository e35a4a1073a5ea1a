"""Notes which settings the running code reads from an algorithm."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from traceback import walk_stack
from typing import Any

from fnrl.algorithms.base import Algorithm, Settings
from fnrl.training.influence import Influence

# These read every setting, and use none.
_BOOKKEEPING = ("Configurable.", "Algorithm.__post_init__", "Algorithm.setting_tensors")
_BOOKKEEPING += ("SharedPPO.for_task",)
_GENERATED = ("__hash__", "__eq__", "__repr__")
# Code that calls one of these may use any setting.
_WHOLESALE = ("settings", "static_settings", "swept_settings")
_WATCHING = threading.Lock()


@contextmanager
def watching(algo: Algorithm, influence: Influence) -> Iterator[set[str]]:
    """Gives the growing set of names, and labels each tensor of `setting_tensors` with its own.

    Every algorithm object in this thread counts, since `algo` may work through others. A field
    whose metadata has a `unit` is known there by another name.
    """
    read: set[str] = set()
    settings, thread = algo.settings().keys(), threading.get_ident()
    renamed = {f.metadata["unit"]: f.name for f in fields(algo) if "unit" in f.metadata}

    def name_in_algo(owner: Algorithm, name: str) -> str:
        return renamed.get((type(owner).__name__.lower(), name), name)

    def labelled(owner: Algorithm, tensors: Settings) -> Settings:
        for name, tensor in tensors.items():
            influence.label(tensor, label := name_in_algo(owner, name))
            influence.homes[label] = name
        return tensors

    def look_up(owner: Algorithm, name: str) -> Any:
        value = object.__getattribute__(owner, name)
        if threading.get_ident() != thread:
            return value
        if name == "setting_tensors":
            return lambda: labelled(owner, value())
        if (name in settings or name in _WHOLESALE) and not _is_bookkeeping():
            read.update([name_in_algo(owner, name)] if name in settings else settings)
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
