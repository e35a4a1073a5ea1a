"""Tells the user's own code from fnrl's, and finds the line of it that is behind an error."""

import traceback
from pathlib import Path
from types import FunctionType

import gymnasium
import numpy
import optree
import torch

_PACKAGES = [Path(str(module.__file__)).parent for module in (gymnasium, numpy, optree, torch)]
_NOT_THE_USERS = (*(f"{path}/" for path in (*_PACKAGES, Path(__file__).parents[1])), "<frozen")


def user_line(error: Exception | None = None) -> str:
    """Such as `my.py:12: `, for the innermost line of `error`, or of the running code.

    It is empty if only fnrl and the libraries beneath it were running.
    """
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    if not own:
        return ""
    file, line, function, _ = own[-1]
    # Code that was sent to a worker by value may have lost its file's name.
    return f"{function}(), line {line}: " if file.startswith("<") else f"{file}:{line}: "


def is_fnrls(definition: object) -> bool:
    """Whether a class or a function was defined in this package."""
    if isinstance(definition, FunctionType):  # `functools.wraps` copies `__module__`
        module = definition.__globals__.get("__name__")
    else:
        module = getattr(definition, "__module__", None)
    return str(module).partition(".")[0] == "fnrl"
