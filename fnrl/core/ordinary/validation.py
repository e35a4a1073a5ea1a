"""The checks for which torch reads a tensor in Python, as conditions that compiled code keeps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fnrl.core.checks import require
from fnrl.core.errors import FnrlError
from fnrl.core.ordinary.forms import caller, replaces
from fnrl.core.torch_private import IS_ALL_TRUE
from fnrl.core.user_code import user_line


@replaces(IS_ALL_TRUE)
def _distribution_check(valid: Tensor) -> Any:
    """`Distribution` asks this of each parameter, and of each value that it is to score."""
    found = caller().f_locals
    if not {"self", "value"} <= found.keys():
        return NotImplemented
    name, value = type(found["self"]).__name__, found["value"]
    constraint = found["support" if "support" in found else "constraint"]
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    bounds = [x for x in vars(constraint).values() if isinstance(x, Tensor)]
    rule = type(constraint).__name__.lstrip("_") if bounds else repr(constraint)
    if "support" in found:
        problem = f"{name} is given a value outside its support, {rule}"
    else:
        problem = f"{name} needs its {found['param']} to satisfy {rule}"
    if found.get("param") == "logits":  # minus infinity is a mask, and no sign of an overflow
        value = value.clamp(min=0)
    for bound in bounds:  # one that is not finite is a sign of divergence too
        value = value + (0 * bound.detach()).sum()
    require(valid, problem, value)
    return True


# By the function of torch that asks: the answer that lets it go on, what it checks, and why.
_QUESTIONS = {
    "_Symmetric.check": (True, "value", "a matrix must be square"),
    "_PositiveDefinite.check": (True, "value", "a positive definite matrix must be symmetric"),
    "_PositiveSemidefinite.check": (True, "value", "a semidefinite matrix must be symmetric"),
    "Geometric.__init__": (True, "value", "Geometric needs its probs to be positive"),
    "ContinuousBernoulli.__init__": (True, "probs", "ContinuousBernoulli needs probs from 0 to 1"),
    "gaussian_nll_loss": (False, "var", "gaussian_nll_loss needs a var that is not negative"),
}


@replaces(Tensor.__bool__)
def _question(answer: Tensor) -> Any:
    frame = caller()
    if not frame.f_globals.get("__name__", "").startswith("torch."):
        return NotImplemented
    if frame.f_code.co_qualname == "_detect_is_causal_mask":
        return False  # the mask itself is then applied
    if frame.f_code.co_qualname not in _QUESTIONS:
        return NotImplemented
    wanted, name, problem = _QUESTIONS[frame.f_code.co_qualname]
    require(answer if wanted else ~answer, problem, torch.as_tensor(frame.f_locals[name]))
    return wanted


@replaces(functional.binary_cross_entropy)
def _binary_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Torch's own raises for all members if one has a NaN, and compiled code would never raise."""
    safe, spoiled = [], input.new_zeros(())
    for name, x in (("input", input), ("target", target)):
        fits = (x >= 0) & (x <= 1)
        require(fits, f"binary_cross_entropy needs its {name} to be from 0 to 1", x)
        safe.append(x.where(fits, 0.5))
        spoiled = spoiled.where(x.isfinite().all(), torch.nan)
    return functional.binary_cross_entropy(safe[0], safe[1], **options) + spoiled


@replaces(functional.one_hot)
def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if input.dtype != torch.int64:
        return NotImplemented
    if num_classes == -1:
        try:
            num_classes = int(input.max()) + 1
        except RuntimeError:
            raise FnrlError(
                f"{user_line()}one_hot's shape would depend on a tensor's values; give num_classes"
            ) from None
    in_range = ((input >= 0) & (input < num_classes)).all()
    require(in_range, f"one_hot is given a class outside 0 to {num_classes - 1}")
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()
