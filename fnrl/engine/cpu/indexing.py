"""Torch's two styles of indexing by tensors, in the one form that gathers and scatters take.

That form is a view over the selection's axes plus one last axis for each index, and the indices.
"""

from collections.abc import Mapping, Sequence

import torch

from fnrl.engine.cpu.graph import Shape, Unsupported, View, common_shape

Selection = tuple[View, tuple[View, ...]]


def along(x: View, dim: int, index: View) -> Selection:
    """As `torch.gather`."""
    rank = len(x.shape)
    if rank != len(index.shape) or not rank:
        raise Unsupported("indexing a scalar")
    return _select(x, index.shape, {d: d for d in range(rank)}, {dim % rank: index})


def advanced(x: View, indices: Sequence[View | None]) -> Selection:
    """As `x[indices]`, with None for a whole axis."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("indexing by a mask")
    block = common_shape(list(given.values()))
    whole = [d for d in range(len(x.shape)) if d not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    sizes = tuple(x.shape[d] for d in whole)
    shape = sizes[:start] + block + sizes[start:]
    places = {d: i if i < start else i + len(block) for i, d in enumerate(whole)}
    end = start + len(block)
    laid = {
        d: index.spread(shape, range(end - len(index.shape), end)) for d, index in given.items()
    }
    return _select(x, shape, places, laid)


def _select(
    x: View, shape: Shape, places: Mapping[int, int], indices: Mapping[int, View]
) -> Selection:
    used = [d for d in indices if x.shape[d] > 1]
    dims = [
        len(shape) + used.index(d) if d in used else None if d in indices else places[d]
        for d in range(len(x.shape))
    ]
    return x.spread(shape + tuple(x.shape[d] for d in used), dims), tuple(indices[d] for d in used)
