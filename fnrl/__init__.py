"""Train many reinforcement-learning agents in one batched call.

Names load on first use, so that `fnrl --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fnrl._public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(f"module 'fnrl' has no attribute {name!r}")
    try:
        return getattr(import_module("fnrl._public"), name)
    except AttributeError:
        raise AttributeError(f"module 'fnrl' has no attribute {name!r}") from None


def __dir__() -> list[str]:
    return list(import_module("fnrl._public").__all__)
