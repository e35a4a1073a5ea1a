"""The table of torch's functions that have another form under `vmap`."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from fnrl.core.torch_private import transform_level

Form = Callable[..., Any]
FORMS: dict[Any, Form] = {}
"""Each takes the arguments of the function that it replaces, which runs on `NotImplemented`."""

_HERE = f"{Path(__file__).parent}/"
_RELAYS = ("__torch_function__", "handle_torch_function")


def replaces(*functions: Any, always: bool = False) -> Callable[[Form], Form]:
    """Unless it is for `always`, a form is used only under a transform of `torch.func`."""

    def register(form: Form) -> Form:
        def where_needed(*args: Any, **kwargs: Any) -> Any:
            is_needed = (always or transform_level()) and kwargs.get("out") is None
            return form(*args, **kwargs) if is_needed else NotImplemented

        FORMS.update(dict.fromkeys(functions, where_needed))
        return form

    return register


def caller() -> FrameType:
    """The frame that called the function whose form is running."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_HERE) or frame.f_code.co_name in _RELAYS:
        assert frame.f_back
        frame = frame.f_back
    return frame
