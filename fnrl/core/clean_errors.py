"""For a long call: each warning is shown once, and the user's errors come without our frames."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from fnrl.core.errors import FnrlError, causes
from fnrl.core.secrets import without_secrets

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_clean_errors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """An error in the user's code keeps its type. Its traceback starts at their line."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        show, seen = warnings.showwarning, set()

        def show_once(message: Any, *others: Any, **named: Any) -> None:
            if str(message) not in seen:
                seen.add(str(message))
                show(message, *others, **named)

        warnings.showwarning = show_once
        try:
            return function(*args, **kwargs)
        except Exception as error:
            for each in causes(error):  # the traceback will show their messages
                if not isinstance(each, FnrlError):
                    hidden = (without_secrets(x, 0) if isinstance(x, str) else x for x in each.args)
                    each.args = tuple(hidden)
            if isinstance(error, FnrlError):
                raise
            from fnrl.core.user_code import shorten  # it imports torch

            if line := shorten(error):
                vars(error)["user_line"] = line
            raise error.with_traceback(error.__traceback__)  # noqa: B904
        finally:
            warnings.showwarning = show

    return wrapper
