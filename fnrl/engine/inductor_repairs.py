"""Changes to a graph without which Inductor compiles it wrongly, or for minutes.

Importing this loads Inductor, which takes seconds.
"""

import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fnrl.core.torch_private import (
    inductor_pass_class,
    inductor_store,
    is_view,
    out_of_place,
    written_arguments,
)
from fnrl.engine.cpu.graph import dense_strides

aten = torch.ops.aten


def repaired(graph: fx.GraphModule) -> dict[str, Any]:
    """Adapts `graph` in place, and gives the options to compile it with."""
    options: dict[str, Any] = {"post_grad_custom_post_pass": KeepCopies()}
    _keep_layouts(graph.graph)
    for fill in (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor):
        for node in graph.graph.find_nodes(op="call_function", target=fill):
            node.target = index_fill
    if any(node.target is aten.bitwise_xor.Tensor for node in graph.graph.nodes):
        _store_ranges(graph)
        # A value is inlined once for each use, which is exponential in the rounds of a hash.
        options["realize_opcount_threshold"] = 12
    graph.recompile()
    return options


def _keep_layouts(graph: fx.Graph) -> None:
    """`x.op_()` becomes `x.copy_(x.op())`, where `x` is a view such as a transpose.

    Torch would give the base of `x` the layout of `x.op()`, on which a later `view` may fail.
    """
    for node in list(graph.nodes):
        if node.target is aten.copy_.default or not hasattr(node.target, "is_view"):
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        written = written_arguments(node.target, args, kwargs)
        is_fill = node.target.overloadpacket is aten.index_fill_  # so that it is repaired too
        needs_it = written and (is_fill or not written[0].is_contiguous())
        if needs_it and (pure := out_of_place(node.target)):
            with graph.inserting_before(node):
                result = graph.call_function(pure, node.args, node.kwargs)
            node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], result), {}


def index_fill(x: Tensor, *args: Any) -> Tensor:
    """Torch 2.11 fails on its own decomposition, unless `x` is row-major."""
    dense = x.clone(memory_format=torch.contiguous_format)
    return torch.empty_like(x).copy_(dense.index_fill(*args))


def store_operand(node: Any, slot: int) -> None:
    """Has Inductor keep it in memory, where it would inline the formula for each entry."""
    operand = node.args[slot]
    strides = dense_strides(operand.meta["val"].shape)
    with node.graph.inserting_before(node):
        node.update_arg(slot, node.graph.call_function(inductor_store(), (operand, strides)))


def _store_ranges(graph: fx.GraphModule) -> None:
    """Inductor folds `arange * constant` into index arithmetic, which must not wrap."""
    for node in list(graph.graph.nodes):
        if getattr(node.target, "overloadpacket", None) is aten.arange:
            graph.register_buffer(node.name, node.target(*node.args, **node.kwargs))
            with graph.graph.inserting_before(node):
                node.replace_all_uses_with(graph.graph.get_attr(node.name), propagate_meta=True)
            graph.graph.erase_node(node)


class KeepCopies(inductor_pass_class()):  # type: ignore[misc]
    """Copies an old value of the carry where Inductor would overwrite it before reading it.

    Inductor deletes a clone, or `x * 1`, as doing nothing, even where the input behind it is
    overwritten before it is read (pytorch issue 198131). This runs after those deletions.
    A new value that is a view gets computed within the write, whatever places that reads.
    Once it has scattered into an input, it also fuses a later write to that with reads at other
    places (issue 198270). So a scatter is in place only if it gives the carry's new value.
    It would also scatter in place into an expanded tensor, whose rows all members share.
    An output would share memory with an equal one, an input or a carry, which get overwritten.
    """

    def __call__(self, graph: fx.Graph) -> None:
        writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
        overwritten = {base_of(write.args[0]) for write in writes}
        for write in writes:
            if base_of(write.args[1]) in overwritten:
                write.update_arg(1, _copy(write.args[1], before=writes[0]))
            elif (base := base_of(write.args[1])) is not write.args[1] and not _scatters(base):
                write.update_arg(1, _copy(write.args[1], before=write))
        computed = {base_of(w.args[0]) for w in writes if not _scatters(base_of(w.args[1]))}
        for node in list(filter(_scatters, graph.nodes)):
            if base_of(node.args[0]) in computed or _overlaps(node.args[0]):
                node.update_arg(0, _copy(node.args[0], before=node))
        in_carry = filter(_scatters, (base_of(write.args[1]) for write in writes))
        _part_outputs(graph.output_node(), {*in_carry}, (*writes, graph.output_node())[0])
        for flip in graph.find_nodes(op="call_function", target=torch.ops.prims.rev.default):
            store_operand(flip, 0)  # or a reversed index may go below zero within a C remainder

    def uuid(self) -> bytes:
        """Part of the key of Inductor's cache."""
        return Path(__file__).read_bytes()


def _copy(source: Any, before: fx.Node) -> fx.Node:
    with before.graph.inserting_before(before):
        saved = before.graph.call_function(aten.clone.default, (source,))
    with source.meta["val"].fake_mode:
        saved.meta["val"] = source.meta["val"].clone()
    return saved


def _part_outputs(output: fx.Node, seen: set[fx.Node], first_write: fx.Node) -> None:
    def apart(node: fx.Node) -> fx.Node:
        if base_of(node).op != "call_function":
            return _copy(node, before=first_write)
        is_shared = base_of(node) in seen
        seen.add(base_of(node))
        return _copy(node, before=output) if is_shared else node

    output.args = fx.map_arg(output.args, apart)


def _scatters(node: fx.Node) -> bool:
    is_call = node.op == "call_function"
    return is_call and any(word in str(node.target) for word in ("scatter", "index_put"))


def _overlaps(node: Any) -> bool:
    """Whether two of its entries may lie in one place."""
    x, reach = node.meta["val"], 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def base_of(node: fx.Node) -> fx.Node:
    """The node that `node` is a view of, or itself."""
    while node.target is operator.getitem or (
        hasattr(node.target, "is_view") and is_view(node.target)
    ):
        node = node.all_input_nodes[0]
    return node
