"""What a function does with each of its names, to follow a configuration that it hands on."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

from fnrl.experiment.store.evidence.first_values import WHOLE

ADDERS = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}


class Touch(NamedTuple):
    """What it does with `name.key` or `name[key]`, or with the value itself if `key` is `WHOLE`.

    It "sets" as a counter's `+=` does, and "adds" by a method such as `append`, for no result.
    """

    how: Literal["reads", "sets", "adds"]
    key: Hashable


class Alias(NamedTuple):
    """It gives the value to another variable or attribute."""

    name: str


class Argument(NamedTuple):
    """It passes the value to a call, at a position or by a keyword."""

    callee: ast.expr
    place: int | str


Use = Touch | Alias | Argument | None  # None may read all of the value


def uses_in(definition: ast.AST) -> dict[str, list[Use]]:
    """By the last word of each name, so `self.args` and `args` are one."""
    parents = {part: node for node in ast.walk(definition) for part in ast.iter_child_nodes(node)}
    found = defaultdict[str, list[Use]](list)
    for node in parents:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            found[node.id if isinstance(node, ast.Name) else node.attr] += _uses(node, parents)
    return dict(found)


def _is_added_to(node: ast.AST, parents: Mapping[ast.AST, ast.AST]) -> bool:
    method = parents[node]
    if not (isinstance(method, ast.Attribute) and method.attr in ADDERS):
        return False
    call = parents[method]
    return getattr(call, "func", None) is method and isinstance(parents[call], ast.Expr)


def _uses(node: ast.expr, parents: Mapping[ast.AST, ast.AST]) -> list[Use]:
    parent = parents[node]
    if _is_added_to(node, parents):
        return [Touch("adds", WHOLE)]
    match parent, parents.get(parent):
        case ast.Attribute(_, "get"), ast.Call(callee, [ast.Constant(key), *_]) if callee is parent:
            return [Touch("reads", key)]
        case (ast.Attribute(_, key, how), _) | (ast.Subscript(_, ast.Constant(key), how), _):
            if not isinstance(how, ast.Load):
                return [Touch("sets", key)]
            return [Touch("adds" if _is_added_to(parent, parents) else "reads", key)]
        case ast.Compare(_, [ast.Is() | ast.IsNot()]), _:
            return []
        case ast.Assign(targets), _:
            return list(map(_alias, targets))
        case ast.AnnAssign(target, _, value), _ if value is node:
            return [_alias(target)]
        case ast.Tuple(values), ast.Assign([ast.Tuple(targets)]) if _are_plain(values + targets):
            return [_alias(t) for t, value in zip(targets, values, strict=False) if value is node]
        case ast.Call(callee, arguments), _ if node in arguments and _are_plain(arguments):
            return [Argument(callee, arguments.index(node))]
        case ast.keyword(str(name)), ast.Call(callee):
            return [Argument(callee, name)]
    return [None]


def _alias(target: ast.expr) -> Use:
    """Another object may be a library's, which reads its attributes unseen."""
    match target:
        case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
            return Alias(name)
    return None


def _are_plain(nodes: list[ast.expr]) -> bool:
    return not any(isinstance(node, ast.Starred) for node in nodes)
