"""The table of torch's functions that have another form under `vmap`."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

Form = Callable[..., Any]
FORMS: dict[Any, Form] = {}
"""Each takes the arguments of the function that it replaces, which runs on `NotImplemented`."""

_HERE = f"{Path(__file__).parent}/"
_RELAYS = ("__torch_function__", "handle_torch_function")


def replaces(*functions: Any) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        FORMS.update(dict.fromkeys(functions, form))
        return form

    return register


def caller() -> FrameType:
    """The frame that called the function whose form is running."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_HERE) or frame.f_code.co_name in _RELAYS:
        assert frame.f_back
        frame = frame.f_back
    return frame
