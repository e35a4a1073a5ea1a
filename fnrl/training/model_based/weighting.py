"""`fnrl.weigh_transitions`: TOM's weights and dynamics model, for data that you already have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fnrl.algorithms.common.dynamics import Dynamics
from fnrl.algorithms.mbpo import FEWEST_ROWS, new_model
from fnrl.algorithms.tom import TOM, Occupancy
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.settings import count_rule
from fnrl.core.spaces import one_line
from fnrl.core.tree import leaves, stack, take
from fnrl.data.replay import Ring, append, empty_rings
from fnrl.data.transition import Transition
from fnrl.engine.calls import make_call
from fnrl.engine.eager import Eager
from fnrl.training.model_based.fitting import fit_model
from fnrl.training.model_based.row_weights import weigh_rows

MOST_ROWS = 10**8
PREDICTED_AT_ONCE = 4_096

Sizes = tuple[int | str, ...]  # a word stands for any size


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """A trained dynamics ensemble."""

    _dynamics: Dynamics
    _features: int
    _actions: int

    def predict(self, obs: ArrayLike, action: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The reward `[N]` and next observation `[N, features]`, as the mean of the elites."""
        start = _checked("obs", obs, ("N", self._features))
        actions = _checked("action", action, (len(start), self._actions))
        parts = zip(start.split(PREDICTED_AT_ONCE), actions.split(PREDICTED_AT_ONCE), strict=True)
        mean = torch.cat([self._dynamics.predict(*part).mean.mean(0) for part in parts])
        return mean[:, 0].numpy(), (start + mean[:, 1:]).numpy()


class Weighting(NamedTuple):
    """Each transition's weight `[N]`, not clipped, and the model fitted with those weights."""

    weights: np.ndarray
    model: FittedModel


def weigh_transitions(
    obs: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    next_obs: ArrayLike,
    terminated: ArrayLike,
    *,
    starts: ArrayLike,
    policy: Callable[[np.ndarray], ArrayLike],
    algo: TOM | None = None,
    seed: int = 0,
    compile: bool | str = True,
) -> Weighting:
    """Weigh transitions by how often `policy` makes them, and fit a model with those weights.

    Rows come oldest first: the last `algo.recent_rows` should be the policy's own.

    Args:
        obs: `[N, features]`.
        action: `[N, size]`, in the units that `policy` gives.
        reward: `[N]`.
        next_obs: `[N, features]`.
        terminated: `[N]` booleans. A time limit is not a termination.
        starts: `[K, features]`, first observations of episodes.
        policy: gives actions `[B, size]` for a NumPy array `[B, features]`. It may be random.
            Of an object with an `act` method, such as a member's policy, that is used.
        algo: the settings of the weighting and the model; by default `TOM()`.
        seed: decides the networks' first weights and every batch.
        compile: False runs the same code eagerly.
    """
    algo = TOM() if algo is None else algo
    if not isinstance(algo, TOM):
        raise FnrlError(f"algo must be a fnrl.TOM(...); got {one_line(algo):.80}")
    key = random.key(count_rule(0, 2**63 - 1).check("seed", seed))
    rows = _transitions(obs, action, reward, next_obs, terminated)
    features, actions = rows.obs.shape[1], rows.action.shape[1]
    first = _checked("starts", starts, ("K", features))
    policy = getattr(policy, "act", policy)
    if not callable(policy):
        raise FnrlError(f"policy must be a function of observations; got {one_line(policy):.80}")

    def act(obs: Tensor, keys: Tensor) -> Tensor:
        chosen = policy(obs[0].numpy().copy())
        return _checked("the policy's result", chosen, (obs.shape[1], actions))[None]

    keys, call, replay = key[None], make_call(compile), _replay_of(rows)
    act(first[None], keys)  # a policy of the wrong shape shows before any compilation
    occupancy = Occupancy(algo)
    new = occupancy.new_dual(key, features + actions), new_model(algo, key, features, actions)
    dual, model, settings = stack([(*new, algo.setting_tensors())])
    _, weights, _ = weigh_rows(
        occupancy, call, dual, replay, _replay_of(first), act, settings, keys
    )
    model, _ = fit_model(algo, call, model, replay, weights, settings, keys, learn_ending=False)
    if not all(leaf.isfinite().all() for leaf in leaves((weights, model))):
        raise FnrlError("the fit diverged; scale the data to about 1, or lower the learning rates")
    return Weighting(weights[0].numpy(), FittedModel(take(model, 0), features, actions))


def _transitions(
    obs: ArrayLike, action: ArrayLike, reward: ArrayLike, next_obs: ArrayLike, terminated: ArrayLike
) -> Transition:
    before = _checked("obs", obs, ("N", "features"))
    count = len(before)
    if not FEWEST_ROWS <= count <= MOST_ROWS:
        raise FnrlError(f"give from {FEWEST_ROWS} to {MOST_ROWS:,} transitions; got {count:,}")
    ended = _checked("terminated", terminated, (count,))
    if not ((ended == 0) | (ended == 1)).all():
        raise FnrlError("terminated must hold only True and False, or 1 and 0")
    return Transition(
        before,
        _checked("action", action, (count, "size")),
        _checked("reward", reward, (count,)),
        _checked("next_obs", next_obs, tuple(before.shape)),
        ended.bool(),
        torch.zeros(count, dtype=torch.bool),
        {},
    )


def _checked(name: str, values: ArrayLike, sizes: Sizes) -> Tensor:
    """A copy of `values` in torch's default dtype, once it is finite and has these sizes."""
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
        tensor = torch.from_numpy(array.astype(np.float64, casting="same_kind", order="C"))
    except (TypeError, ValueError) as error:
        raise FnrlError(f"{name} must be an array of numbers: {one_line(error):.120}") from None
    pairs = zip(sizes, tensor.shape, strict=False)
    fits = all(n > 0 and (isinstance(s, str) or s == n) for s, n in pairs)
    if tensor.ndim != len(sizes) or not fits:
        expected = ", ".join(map(str, sizes))
        raise FnrlError(f"{name} must have the shape [{expected}]; got {list(tensor.shape)}")
    tensor = tensor.to(torch.get_default_dtype())
    if not tensor.isfinite().all():
        row = int((~tensor.isfinite()).nonzero()[0, 0])
        raise FnrlError(f"{name} is not finite in row {row}; give only finite numbers")
    return tensor


def _replay_of(rows: Any) -> Ring:
    """One member's replay. Its capacity is a power of two, so like sizes share compiled code."""
    capacity = 1 << len(leaves(rows)[0]).bit_length()
    empty = empty_rings(take(rows, 0), 1, capacity, torch.device("cpu"))
    return Eager().step(append, empty, stack([rows]))[0]
