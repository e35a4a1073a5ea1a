"""Pytrees: tensors nested in named tuples, dicts, tuples and registered nodes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Generic, TypeVar

import optree
import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import register_torch_node

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)
Structure = optree.PyTreeSpec
IsLeaf = Callable[[Any], bool]
NAMESPACE = "fnrl"


def node(*static: str) -> Callable[[type[T]], type[T]]:
    """Make a dataclass a pytree node. The fields named in `static` belong to its structure."""

    def register(cls: Any) -> Any:
        children = tuple(field.name for field in fields(cls) if field.name not in static)

        read = attrgetter(*children, *static, "__class__")  # the last keeps the result a tuple

        def split(value: Any) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[str, ...]]:
            parts = read(value)
            return parts[: len(children)], parts[len(children) : -1], children

        def join(fixed: Any, parts: Any) -> Any:
            return cls(**dict(zip(children + static, (*parts, *fixed), strict=True)))

        optree.register_pytree_node(cls, split, join, namespace=NAMESPACE)
        register_torch_node(
            cls, lambda value: split(value)[:2], lambda parts, fixed: join(fixed, parts)
        )
        return cls

    return register


@node("value")
@dataclass(frozen=True)
class Static(Generic[H]):
    """A hashable value carried in a tree's structure. Each value compiles separately."""

    value: H


def flatten(tree: Any, is_leaf: IsLeaf | None = None) -> tuple[list[Tensor], Structure]:
    """The leaves, with dict keys in sorted order, and what `structure.unflatten` rebuilds from."""
    return optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)


def nodes(tree: Any) -> list[Any]:
    """Every container and leaf, the tree itself included."""
    found: list[Any] = []
    optree.tree_leaves(tree, lambda node: bool(found.append(node)), namespace=NAMESPACE)  # type: ignore[func-returns-value]
    return found


def leaves(tree: Any) -> list[Tensor]:
    """Its tensors, in a fixed order."""
    return optree.tree_leaves(tree, namespace=NAMESPACE)


def tree_map(
    function: Callable[..., Any], tree: T, *others: Any, is_leaf: IsLeaf | None = None
) -> T:
    """Apply `function` to the matching leaves of trees with one structure."""
    return optree.tree_map(function, tree, *others, is_leaf=is_leaf, namespace=NAMESPACE)  # type: ignore[arg-type, return-value]


def stack(trees: Sequence[T], dim: int = 0) -> T:
    """One tree whose leaves hold those of `trees` along a new axis."""
    return tree_map(lambda *parts: torch.stack(parts, dim), *trees)


def take(tree: T, index: int | slice | Tensor) -> T:
    """Index the first axis of every leaf: one member of an ensemble, or rows of a batch."""
    return tree_map(lambda leaf: leaf[index], tree)


def select(condition: Tensor, if_true: T, if_false: T) -> T:
    """`where` over two trees. `condition` covers the leading axes of every leaf."""

    def choose(a: Tensor, b: Tensor) -> Tensor:
        if a is b:
            return a
        return torch.where(condition[(..., *[None] * (a.ndim - condition.ndim))], a, b)

    return tree_map(choose, if_true, if_false)


def named_leaves(tree: Any, is_leaf: IsLeaf | None = None) -> dict[str, Any]:
    """The leaves by dotted path, such as `actor.params.weights.0.weight`."""
    accessors, values, _ = optree.tree_flatten_with_accessor(tree, is_leaf, namespace=NAMESPACE)
    return {
        ".".join(str(getattr(entry, "field", entry.entry)) for entry in accessor): value
        for accessor, value in zip(accessors, values, strict=True)
    }


def from_named(template: T, named: Mapping[str, Tensor]) -> T:
    """The inverse of `named_leaves`: copies from `named`, in `template`'s structure and place."""
    filled = []
    for path, like in named_leaves(template).items():
        if path not in named:
            raise FnrlError(f"the stored state has no {path!r}; it belongs to other settings")
        filled.append(named[path].to(like.device, copy=True))
    return flatten(template)[1].unflatten(filled)  # type: ignore[return-value]


def under(prefix: str, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries of `named` below the path `prefix`, with that part removed."""
    start = prefix + "."
    return {path.removeprefix(start): x for path, x in named.items() if path.startswith(start)}
