"""What the user's other threads may be using, as far as the names in their code tell."""

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from fnrl.core.user_code import is_installed


def names_of_threads(functions: list[FunctionType]) -> tuple[set[str], set[str]]:
    """The names that those threads mention, and those of them that only they do.

    A thread is taken to call any of `functions` whose name it mentions.
    """
    if not (stacks := [stack for stack in _stacks() if stack]):
        return set(), set()
    codes, size = {function.__code__ for function in functions}, 0
    theirs = {code for stack in stacks for code in stack}
    while size != (size := len(theirs)):
        names = _names(theirs)
        theirs |= {code for code in codes if code.co_name in names}
    ours = codes - {stack[-1] for stack in stacks}
    return names, names - _names(x for x in ours if x.co_name not in ("__init__", "__post_init__"))


def _stacks() -> Iterator[list[CodeType]]:
    """The user's code in each, innermost first. A script's top level would mention everything."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    for thread in threading.enumerate():
        if top := frames.get(thread.ident or 0):
            codes = [frame.f_code for frame, _ in traceback.walk_stack(top)]
            if code := getattr(getattr(thread, "function", None), "__code__", None):  # a timer's
                codes.append(code)
            yield [x for x in codes if x.co_name != "<module>" and not is_installed(x.co_filename)]


def _names(codes: Iterable[CodeType]) -> set[str]:
    found = set[str]()
    for code in codes:
        found.update(code.co_names, code.co_freevars, code.co_varnames[: code.co_argcount])
        found |= _names(x for x in code.co_consts if isinstance(x, CodeType))
    return found
