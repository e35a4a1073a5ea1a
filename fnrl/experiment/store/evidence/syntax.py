"""A function's source, and what that says it takes from outside itself."""

import ast
import linecache
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from fnrl.core.secrets import WITHHELD, is_secret
from fnrl.experiment.store.evidence.uses import ADDERS, Use, uses_in

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
CLASS = "__class__"
_WRITERS = {"write_text", "write_bytes", "savez", "savetxt", "to_csv", "to_json", "FileHandler"}


class Step(NamedTuple):
    """`.key`, or else `[key]`."""

    key: Hashable
    is_attribute: bool


class Access(NamedTuple):
    """A name and the fixed steps that follow it, as in `CONFIG["reward"].scale`."""

    name: str
    steps: tuple[Step, ...] = ()

    def __str__(self) -> str:
        steps = (f".{s.key}" if s.is_attribute else f"[{s.key!r}]" for s in self.steps)
        return self.name + "".join(steps)


@dataclass
class Syntax:
    """What one function says.

    Attributes:
        text: without comments, docstrings, annotations, layout or secrets.
        has_source: if not, `text` is the bytecode, and `reads` has whole names alone.
        outer: the names that may be its module's or its closure's.
        writes: the places that it sets or adds to, with no use of what they held.
        patterns: of `glob`, for the names of files that it builds as f-strings.
        outputs: the files that it writes, by their text or their variables.
        imports: the module, and any name in it, behind each name that it imports.
    """

    text: str
    has_source: bool
    outer: set[str]
    strings: list[str]
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)
    outputs: list[str | Access] = field(default_factory=list)
    imports: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    uses: dict[str, list[Use]] = field(default_factory=dict)


def syntax_of(function: FunctionType) -> Syntax:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    return _syntax(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))


@lru_cache(maxsize=10_000)
def _syntax(code: CodeType, source: str) -> Syntax:
    outer, node = {*code.co_freevars, *_global_names(code)}, _definition(code, source)
    if node is None:
        words = [x for own in _nested(code) for x in (*own.co_names, *own.co_consts)]
        strings = [word for word in words if isinstance(word, str)]
        return Syntax(_bytecode(code), False, outer, strings, [Access(n) for n in sorted(outer)])
    node = _Bare().visit(deepcopy(node))
    # The file may have been edited since it was imported.
    is_current = _outline(code) in _outlines(source)
    syntax = Syntax(ast.unparse(node) + ("" if is_current else _bytecode(code)), True, outer, [])
    _Reader(syntax).visit(node)
    syntax.uses = uses_in(node)
    return syntax


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner) - {*code.co_varnames, *code.co_cellvars}


def _outline(code: CodeType) -> str:
    """Its names and constants."""

    def text(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _outline(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    return repr((code.co_names, [text(constant) for constant in code.co_consts]))


def _bytecode(code: CodeType) -> str:
    return _outline(code) + "".join(own.co_code.hex() for own in _nested(code))


@lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.parse("")


@lru_cache(maxsize=64)
def _definitions(source: str) -> list[Definition]:
    return [node for node in ast.walk(_parsed(source)) if isinstance(node, Definition)]


@lru_cache(maxsize=64)
def _outlines(source: str) -> set[str]:
    with suppress(SyntaxError):
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return set(map(_outline, _nested(compile(_parsed(source), "", "exec", flags, True))))
    return set()


def _definition(code: CodeType, source: str) -> Definition | None:
    named = [n for n in _definitions(source) if getattr(n, "name", "<lambda>") == code.co_name]
    found = [
        node
        for node in named
        if [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    if len(found) > 1:  # lambdas on one line: the innermost whose body holds all of the code
        spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and d]
        found = [node for node in found if all(_holds(node.body, *span) for span in spans)][-1:]
    return next(iter(found or named), None) if len(found or named) == 1 else None


def _holds(node: Any, start: tuple[Any, ...], end: tuple[Any, ...]) -> bool:
    return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)


class _Bare(ast.NodeTransformer):
    """Takes out what cannot change a result, and secrets."""

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> Any:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.returns = None
        return self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> Any:
        node.value = _unless_secret(node.arg, node.value)
        return self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> Any:
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [_unless_secret(getattr(key, "value", None), x) for key, x in pairs]
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        target = node.targets[0]
        node.value = _unless_secret(getattr(target, "id", getattr(target, "attr", "")), node.value)
        return self.generic_visit(node)


def _unless_secret(name: Any, node: ast.expr) -> ast.expr:
    """A number in the source, such as `self.token = 3`, is part of what the code does."""
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return ast.Constant(WITHHELD) if is_text and is_secret(name, "") else node


class _Reader(ast.NodeVisitor):
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self._syntax.strings.append(node.value)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        text = "".join(str(x.value) if isinstance(x, ast.Constant) else "*" for x in node.values)
        if re.fullmatch(r"[\w./*-]*\*[\w-]*\.\w+", text) and "**" not in text:
            self._syntax.patterns.append(text.lstrip("./"))
        self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._syntax.imports[f"import {alias.name}"] = alias.name, None
            self._syntax.imports[alias.asname or top] = alias.name if alias.asname else top, None

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        self._syntax.imports |= {a.asname or a.name: (module, a.name) for a in node.names}

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._syntax.reads.append(Access(node.id))

    def visit_Expr(self, node: ast.Expr) -> None:
        match node.value:
            case ast.Call(ast.Attribute(_, name) as method, given, keywords) if name in ADDERS:
                if access := _access(method):
                    self._syntax.writes.append(access)
                    for part in (*given, *keywords):
                        self.visit(part)
                    return
        self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        if isinstance(node.ctx, ast.Load):
            if not self._read(node):
                self.generic_visit(node)
        elif access := _access(node):
            self._syntax.writes.append(access)
        elif isinstance(node, ast.Subscript) and (access := _access(node.value)):
            self._syntax.writes.append(Access(access.name, (*access.steps, Step(..., False))))
            self.visit(node.slice)
        else:
            self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self.visit_Attribute(node)

    def visit_Call(self, node: ast.Call) -> None:
        syntax, name = self._syntax, getattr(node.func, "attr", getattr(node.func, "id", ""))
        words = [str(x.value) for x in node.args if isinstance(x, ast.Constant)]
        modes = words + [getattr(k.value, "value", "") for k in node.keywords if k.arg == "mode"]
        is_writing = any(isinstance(m, str) and m.strip("bt+") in ("w", "a", "x") for m in modes)
        if name in _WRITERS or (name == "open" and is_writing):
            is_method = isinstance(node.func, ast.Attribute) and name.startswith(("write_", "open"))
            syntax.outputs += _path_of(
                getattr(node.func, "value", None) if is_method else next(iter(node.args), None)
            )
        if name in ("import_module", "__import__") and words:
            syntax.imports[f"import {words[0]}"] = words[0], None
            syntax.reads.append(Access(f"import {words[0]}"))
        for part in node.args[1:] if self._read(node) else ast.iter_child_nodes(node):
            self.visit(part)

    def _read(self, node: ast.expr) -> bool:
        if access := _access(node):
            self._syntax.reads.append(access)
        return bool(access)


def _path_of(node: ast.expr | None) -> list[str | Access]:
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.BinOp(_, ast.Div(), name) | ast.Call(ast.Name("Path"), [name]):
            return _path_of(name)
    return [access] if node and (access := _access(node)) else []


def _access(node: ast.expr) -> Access | None:
    match node:
        case ast.Name(name):
            return Access(name)
        case ast.Attribute(inner, name):
            step = Step(name, True)
        case ast.Call(ast.Name("type"), [ast.Name() as inner]):
            step = Step(CLASS, True)
        case ast.Subscript(inner, ast.Constant(key)):
            step = Step(key, False)
        case ast.Call(ast.Attribute(inner, "get"), [ast.Constant(key), *_]):
            step = Step(key, False)
        case _:
            return None
    access = _access(inner)
    return access and Access(access.name, (*access.steps, step))
