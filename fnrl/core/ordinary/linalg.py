"""Linear algebra, in which one member's failure would raise for all of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, linalg

from fnrl.core.checks import require
from fnrl.core.ordinary.forms import Form, replaces


def _checked(unchecked: Form, problem: str, *args: Any, **kwargs: Any) -> Tensor:
    if not args:
        return NotImplemented
    result, failed = unchecked(*args, **kwargs)
    require(failed == 0, problem, args[0])
    return result


replaces(linalg.cholesky)(
    partial(
        _checked, linalg.cholesky_ex, "cholesky is given a matrix that is not positive definite"
    )
)
replaces(linalg.inv, torch.inverse, Tensor.inverse)(
    partial(_checked, linalg.inv_ex, "a singular matrix has no inverse")
)


@replaces(linalg.solve)
def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """With the member's axis, torch could take a matrix `B` for a batch of vectors."""
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    columns = B[..., None] if is_vector else B
    batch = torch.broadcast_shapes(A.shape[:-2], columns.shape[:-2])
    whole = (x.expand(*batch, -1, -1) for x in (A, columns))
    found = _checked(linalg.solve_ex, "solve is given a singular matrix", *whole, left=left)
    return found[..., 0] if is_vector else found


def _unless_diverged(factorise: Form, *args: Any, **kwargs: Any) -> Any:
    """A matrix that is not finite gives NaN, where torch would raise."""
    if not args:
        return NotImplemented
    is_finite = args[0].isfinite().all()
    result = factorise(args[0].where(is_finite, 0.0), *args[1:], **kwargs)
    if isinstance(result, Tensor):
        return result.where(is_finite, torch.nan) if result.is_floating_point() else result
    return type(result)([part.where(is_finite, torch.nan) for part in result])


for _each in (torch.svd, linalg.svd, linalg.svdvals, linalg.eigh, linalg.eigvalsh, linalg.pinv):
    replaces(_each)(partial(_unless_diverged, _each))
for _each in (linalg.cond, linalg.matrix_rank):
    replaces(_each)(partial(_unless_diverged, _each))


def _norm(norm: Form, *args: Any, **kwargs: Any) -> Any:
    """Three of a matrix's norms are made of its singular values."""
    order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
    dim = args[2] if len(args) > 2 else kwargs.get("dim")
    axes = len(dim) if isinstance(dim, list | tuple) else args and dim is None and args[0].ndim
    is_matrix = norm is linalg.matrix_norm or (norm is linalg.norm and axes == 2)
    is_spectral = order == "nuc" or (is_matrix and order in (2, -2))
    return _unless_diverged(norm, *args, **kwargs) if is_spectral else NotImplemented


for _each in (linalg.matrix_norm, linalg.norm, torch.norm, Tensor.norm):
    replaces(_each)(partial(_norm, _each))
