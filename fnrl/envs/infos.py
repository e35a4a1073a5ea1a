"""Reads the values that `log_info` names from the `info` of an episode's last step."""

from collections.abc import Mapping, Sequence
from typing import Any

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import one_line

# Where training is shaped: `[return, length]` of the task's episode, or length 0 if that goes on.
TASK_EPISODE = "fnrl.task_episode"


def entry(info: Any, key: str, row: int | None = None) -> Any:
    """`info[key]`, or its `row` in a vector's info. `a.b` also finds `info["a"]["b"]`."""
    found = info
    for name in [key] if isinstance(info, Mapping) and key in info else key.split("."):
        if name not in (present := _present(found, row)):
            # To pass over such episodes would give a success rate of 1, if only successes have it.
            raise FnrlError(
                f"log_info names {key!r}, but an episode ended with {present!s:.300} as the keys "
                "of its info; give that value at the end of every episode, if need be by a wrapper"
            )
        found = found[name]
    return found if row is None else found[row]


def numbers(info: Any, keys: Sequence[str], row: int | None = None) -> list[float]:
    values = []
    for key in keys:
        value = entry(info, key, row)
        try:
            values.append(float(value.item() if hasattr(value, "item") else value + 0))
        except (TypeError, ValueError, RuntimeError):
            raise FnrlError(
                f"log_info records one number, but info[{key!r}] is {one_line(value):.80}"
            ) from None
    return values


def _present(info: Any, row: int | None) -> list[str]:
    """In a vector's info, `_name` says which environments gave `name`."""
    if not isinstance(info, Mapping):
        return []
    names = (name for name in info if row is None or not str(name).startswith("_"))
    return [n for n in names if row is None or f"_{n}" not in info or info[f"_{n}"][row]]


def last_of_vector(info: Any, row: int) -> tuple[Any, int | None]:
    """Under same-step autoreset: the info of the episode that ended, and its row there if any."""
    final = info.get("final_info", info)
    return (final, row) if isinstance(final, Mapping) else (final[row], None)
