"""A function's source, and what that says it takes from outside itself."""

import ast
import linecache
import re
from collections.abc import Hashable, Iterable, Iterator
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
    definitions, outlines = _file(source)
    outer, node = {*code.co_freevars, *_global_names(code)}, _definition(code, definitions)
    if node is None:
        words = [x for inner in _nested(code) for x in (*inner.co_names, *inner.co_consts)]
        strings = [word for word in words if isinstance(word, str)]
        return Syntax(_bytecode(code), False, outer, strings, [Access(n) for n in sorted(outer)])
    _strip(node := deepcopy(node))
    # The file may have been edited since it was imported.
    text = ast.unparse(node) + ("" if _outline(code) in outlines else _bytecode(code))
    _note(node, syntax := Syntax(text, True, outer, [], uses=uses_in(node)))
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
    return _outline(code) + "".join(inner.co_code.hex() for inner in _nested(code))


@lru_cache(maxsize=64)
def _file(source: str) -> tuple[list[Definition], set[str]]:
    """Its functions, and the outlines of their code, as far as it is valid."""
    definitions, outlines = [], set[str]()
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        definitions = [x for x in ast.walk(tree) if isinstance(x, Definition)]
        module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        outlines = set(map(_outline, _nested(module)))
    return definitions, outlines


def _definition(code: CodeType, definitions: list[Definition]) -> Definition | None:
    named = [node for node in definitions if getattr(node, "name", "<lambda>") == code.co_name]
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


def _strip(definition: Definition) -> None:
    """Take out what cannot change a result, and secrets."""
    for node in ast.walk(definition):
        match node:
            case ast.arg():
                node.annotation = None
            case ast.FunctionDef():
                node.returns = None
            case ast.keyword(name, value):
                _withhold(name, value)
            case ast.Assign([ast.Name(name) | ast.Attribute(_, name), *_], value):
                _withhold(name, value)
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    _withhold(getattr(key, "value", None), value)
        for _, block in ast.iter_fields(node):
            if isinstance(block, list):
                block[:] = [
                    x for x in block if not (type(x) is ast.Expr and type(x.value) is ast.Constant)
                ]


def _withhold(name: Any, node: ast.expr) -> None:
    """A number in the source, such as `self.token = 3`, is part of what the code does."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and is_secret(name, ""):
        node.value = WITHHELD


def _note(node: ast.AST, syntax: Syntax) -> None:
    """Add what `node` says, and then what those of its parts say that are left."""
    left: Iterable[ast.AST] = ast.iter_child_nodes(node)
    is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    match node:
        case ast.Constant(str(text)):
            syntax.strings.append(text)
        case ast.JoinedStr(values):
            text = "".join(str(x.value) if isinstance(x, ast.Constant) else "*" for x in values)
            if re.fullmatch(r"[\w./*-]*\*[\w-]*\.\w+", text) and "**" not in text:
                syntax.patterns.append(text.lstrip("./"))
        case ast.Import(names):
            for alias in names:
                top = alias.name.partition(".")[0]
                syntax.imports[f"import {alias.name}"] = alias.name, None
                syntax.imports[alias.asname or top] = alias.name if alias.asname else top, None
        case ast.ImportFrom(module, names, level):
            origin = "." * level + (module or "")
            syntax.imports |= {x.asname or x.name: (origin, x.name) for x in names}
        case ast.Expr(ast.Call(ast.Attribute(_, name) as method, given, keywords)):
            if name in ADDERS and (access := _access(method)):
                syntax.writes.append(access)
                left = (*given, *keywords)
        case ast.expr() if access := _access(node):
            if is_read or access.steps:
                (syntax.reads if is_read else syntax.writes).append(access)
            left = getattr(node, "args", ())[1:]
        case ast.Subscript(holder, index) if not is_read and (access := _access(holder)):
            syntax.writes.append(Access(access.name, (*access.steps, Step(..., False))))
            left = [index]
        case ast.Call():
            _note_call(node, syntax)
    for part in left:
        _note(part, syntax)


def _note_call(node: ast.Call, syntax: Syntax) -> None:
    """The file that it writes, or the module that it imports."""
    name = getattr(node.func, "attr", getattr(node.func, "id", ""))
    words = [str(x.value) for x in node.args if isinstance(x, ast.Constant)]
    modes = words + [getattr(k.value, "value", "") for k in node.keywords if k.arg == "mode"]
    is_writing = any(isinstance(m, str) and m.strip("bt+") in ("w", "a", "x") for m in modes)
    if name in _WRITERS or (name == "open" and is_writing):
        owner = getattr(node.func, "value", None) if name.startswith(("write_", "open")) else None
        syntax.outputs += _path_of(owner or next(iter(node.args), None))
    if name in ("import_module", "__import__") and words:
        syntax.imports[f"import {words[0]}"] = words[0], None
        syntax.reads.append(Access(f"import {words[0]}"))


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
