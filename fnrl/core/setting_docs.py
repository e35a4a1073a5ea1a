"""What each setting means, for `help`, the command line and the manual.

The one source is the string on the line after a field, which editors show too. It is read only
when someone asks.
"""

import ast
import dataclasses
import inspect
import sys
import textwrap
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from itertools import pairwise
from typing import Any, NamedTuple

WIDTH = 92


class SettingDoc(NamedTuple):
    """`default` is as it is typed, with a function by its name; empty if there is none."""

    name: str
    default: str
    swept: bool
    meaning: str

    def __str__(self) -> str:
        head = self.name + f"={self.default}" * bool(self.default) + " (swept)" * self.swept
        return "\n    ".join([head, *textwrap.wrap(self.meaning, WIDTH - 4)])


def setting_docs(cls: Any) -> list[SettingDoc]:
    """A field that is declared again keeps the meaning and the rule that it does not replace."""
    meanings = {f.name: "" for f in fields(cls)}
    swept = dict.fromkeys(meanings, False)
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        meanings |= attribute_docstrings(base)
        swept |= {f.name: f.metadata["rule"].swept for f in fields(base) if "rule" in f.metadata}
    return [
        SettingDoc(f.name, as_typed(default_of(f)), swept[f.name], meanings[f.name])
        for f in fields(cls)
        if f.init and not f.name.startswith("_")
    ]


def attribute_docstrings(cls: Any) -> dict[str, str]:
    found = {}
    with suppress(OSError, TypeError, SyntaxError):  # a class from a prompt has no source
        source = inspect.getsource(cls)
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
        for pair in pairwise(next(n for n in ast.walk(tree) if isinstance(n, ast.ClassDef)).body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found


def default_of(entry: Field[Any]) -> Any:
    return entry.default if entry.default_factory is MISSING else entry.default_factory()


def as_typed(value: Any) -> str:
    return "" if value is MISSING else getattr(value, "__name__", None) or repr(value)


class ClassDoc(str):
    """A class's docstring, which reads as that and then its settings."""

    owner: Any

    @classmethod
    def attach(cls, owner: Any) -> None:
        owner.__doc__ = doc = cls(vars(owner).get("__doc__") or "")
        doc.owner = owner

    def __get__(self, *_: Any) -> str:
        if sys._getframe(1).f_globals is vars(dataclasses):  # it only asks whether there is one
            return self.owner.__name__
        return self.expandtabs()

    def expandtabs(self, tabsize: Any = 8) -> str:
        """`help` passes over `__get__`, but begins with this."""
        listed = textwrap.indent("\n".join(map(str, setting_docs(self.owner))), "    ")
        title = "Settings, with their defaults. Members of one shard may differ in a swept one:"
        return f"\n{inspect.cleandoc(str(self))}\n\n{title}\n\n{listed}".strip().expandtabs(tabsize)


class Keywords:
    """A class's `__signature__`: that of its `__init__`, less what is private."""

    def __get__(self, instance: Any, owner: Any) -> inspect.Signature | None:
        parameters = list(inspect.signature(owner.__init__).parameters.values())[1:]
        public = [each for each in parameters if not each.name.startswith("_")]
        return inspect.Signature(public) if instance is None else None
