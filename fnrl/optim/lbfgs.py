"""L-BFGS (Nocedal and Wright 2006, algorithm 7.5), as a pure init and update pair.

An update evaluates the loss exactly once, whether that continues a line search or starts the next
one. So members of an ensemble stay in step, and the loss appears once in the compiled graph.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnrl.core.flat import dot
from fnrl.core.gradients import divided_where, grad_and_aux, safe_sqrt
from fnrl.core.tree import select, tree_map

MEMORY = 10
DECREASE, FLATTENING = 1e-4, 0.9  # the constants of the two Wolfe conditions
GROWTH = 2.0


class Pairs(NamedTuple):
    """Steps `s` and changes of gradient `y`, `[MEMORY, P]`, newest first, with `1 / s.y`.

    Unused rows are zero, which makes them drop out of the recursion.
    """

    s: Tensor
    y: Tensor
    inverse: Tensor


class LBFGSState(NamedTuple):
    """`point` `[P]` is the best so far. The next trial is `point + length * direction`."""

    point: Tensor
    value: Tensor
    gradient: Tensor
    direction: Tensor
    length: Tensor
    pairs: Pairs


def lbfgs_init(point: Tensor) -> LBFGSState:
    """A state whose first update measures `point` without moving it."""
    zero, rows = torch.zeros_like(point), point.new_zeros(MEMORY, len(point))
    pairs = Pairs(rows, rows, point.new_zeros(MEMORY))
    return LBFGSState(point, point.new_full((), torch.inf), zero, zero, point.new_ones(()), pairs)


def lbfgs_update(loss: Callable[[Tensor], Tensor], state: LBFGSState) -> LBFGSState:
    """Try one point. The loss at `state.point` never rises.

    A trial that is not low enough, or not finite, shortens the step. One that is low enough
    becomes the point. If the slope there is still steep, the search goes on with a longer step;
    otherwise both Wolfe conditions hold, and the new pair gives the next direction.
    """
    step = state.length * state.direction
    point = state.point + step
    [gradient], value = grad_and_aux(lambda at: (loss(at),) * 2, point)
    slope, new_slope = dot(state.gradient, step).clamp(max=0.0), dot(gradient, step)
    low_enough = (value <= state.value + DECREASE * slope) & (value + new_slope).isfinite()

    pairs = _remember(state.pairs, step, gradient - state.gradient)
    turned = LBFGSState(
        point, value, gradient, _direction(pairs, gradient), torch.ones_like(value), pairs
    )
    onward = LBFGSState(point, value, gradient, state.direction, GROWTH * state.length, state.pairs)
    # The minimum of the parabola through the two values and the first slope, as a share of `step`.
    share = divided_where(~low_enough, -0.5 * slope, value - state.value - slope)
    shorter = state._replace(
        length=state.length * torch.where(share > 0.1, share, 0.1).clamp(max=0.5)
    )
    return select(low_enough, select(new_slope < FLATTENING * slope, onward, turned), shorter)


def _remember(pairs: Pairs, s: Tensor, y: Tensor) -> Pairs:
    """Put a pair first and drop the oldest, unless it is too small to divide by."""
    curvature = dot(s, y)
    is_large = torch.minimum(curvature, dot(y, y)) > _floor(s)
    pair = Pairs(s, y, divided_where(is_large, 1.0, curvature))
    shifted = tree_map(lambda rows, new: torch.cat([new[None], rows[:-1]]), pairs, pair)
    return select(is_large, shifted, pairs)


def _direction(pairs: Pairs, gradient: Tensor) -> Tensor:
    """`-H gradient` by the two-loop recursion. With no pairs, a unit step down the gradient."""
    s, y, inverse = pairs
    direction, weights = -gradient, []
    for i in range(MEMORY):
        weights.append(inverse[i] * dot(s[i], direction))
        direction = direction - weights[i] * y[i]
    stiffness = torch.where(
        inverse[0] > 0, inverse[0] * dot(y[0], y[0]), safe_sqrt(dot(gradient, gradient))
    )
    direction = direction / stiffness.clamp(min=_floor(gradient))
    for i in reversed(range(MEMORY)):
        direction = direction + (weights[i] - inverse[i] * dot(y[i], direction)) * s[i]
    return direction


def _floor(like: Tensor) -> float:
    return float(torch.finfo(like.dtype).tiny ** 0.5)
