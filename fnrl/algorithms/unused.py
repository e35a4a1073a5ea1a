"""Refuses settings that would have no effect."""

from dataclasses import fields

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError


def refuse_unused(algo: Algorithm, reason: str, *names: str) -> None:
    """Raise if one of `names` is not at its default. `reason` follows "has no effect"."""
    for entry in fields(algo):
        if entry.name in names and getattr(algo, entry.name) != entry.default:
            raise FnrlError(f"{entry.name} has no effect {reason}; leave it at its default")
