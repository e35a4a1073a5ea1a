"""For a GPU, writes a batched product that has a short axis as multiplications and sums.

A network's first and last layers are such. They do little arithmetic, so their time is that of
moving the hidden activations. Inductor can fuse the sums with what comes before and after them,
where a call of cuBLAS needs a pass over memory of its own.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fnrl.engine.inductor_repairs import base_of, store_operand

THIN = 8  # the longest axis that is unrolled
WIDE = 32  # a product with no axis this long moves too little to matter


def fuse_thin_products(graph: fx.GraphModule) -> None:
    """Each `[B, M, K] @ [B, K, N]` with a thin axis becomes one of the three forms below."""
    node: Any
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
        a, b = (x.meta["val"] for x in node.args)
        sizes = rows, inner, columns = a.shape[1], a.shape[2], b.shape[2]
        if a.dtype not in (torch.float32, torch.float64):  # cuBLAS sums the others in float32
            continue
        if 0 < min(sizes) <= THIN and max(sizes) >= WIDE:
            forms = [(by_terms, (0, 1)), (by_columns, (1,)), (by_rows, (0,))]
            node.target, repeated = forms[0 if inner <= THIN else 1 if columns <= rows else 2]
            for slot in repeated:  # or it is computed again for each entry that it multiplies
                if base_of(node.args[slot]).op == "call_function":
                    store_operand(node, slot)
    graph.recompile()


def by_terms(a: Tensor, b: Tensor) -> Tensor:
    total = a[:, :, :1] * b[:, :1]
    for k in range(1, b.shape[1]):
        total = total + a[:, :, k : k + 1] * b[:, k : k + 1]
    return total.clone(memory_format=torch.contiguous_format)


def by_columns(a: Tensor, b: Tensor) -> Tensor:
    """The sums fuse into one kernel, which reads `a` once."""
    return torch.stack([(a * b[:, None, :, n]).sum(2) for n in range(b.shape[2])], 2)


def by_rows(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([(a[:, m, :, None] * b).sum(1) for m in range(a.shape[1])], 1)
