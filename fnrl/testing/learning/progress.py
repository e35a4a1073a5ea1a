"""After training on every task, each part of the state that should have moved has."""

from itertools import combinations
from typing import Any

import torch

from fnrl.algorithms.base import Algorithm
from fnrl.core.tree import leaves
from fnrl.core.user_code import users_fields
from fnrl.nets.module import learned_weights
from fnrl.nets.net import named_nets, nets_in
from fnrl.optim.learner import named_learners
from fnrl.testing.learning import roles
from fnrl.testing.learning.mistake import Mistake
from fnrl.testing.learning.states import (
    is_named_target,
    short,
    weights_of,
)


def learners(algo: Algorithm, first: Any, last: Any, targets: Any, is_discrete: bool) -> None:
    """For the stacked states before and after training, and the paths of the `targets`."""
    if not last.experience.steps.any():
        raise Mistake("state.experience counts no steps", "an `observe` that does not call super")
    before, after = named_learners(first), named_learners(last)
    for path, learner in after.items():
        old, new = weights_of(before[path]), weights_of(learner)
        still = [name for name in new if torch.equal(old[name], new[name])]
        if is_discrete:
            still = [name for name in still if not roles.has_word(f"{path}.{name}", "std|sigma")]
        if still and (nets_in(learner.params) or not _may_be_fixed(algo)):
            part = "" if len(still) == len(new) else f"the weight {still[0]} of "
            raise Mistake(
                f"{part}{short(path)} never moves",
                "a learner that is not stepped, a step whose result is dropped, or a gradient that "
                "is cut by `detach` or by a value from outside the loss",
            )
    for path in targets:
        if _is_same(*(learned_weights(named_nets(state)[path]) for state in (first, last))):
            raise Mistake(
                f"{short(path)} never moves",
                "a target that is not averaged or copied, or whose new value is dropped",
            )
    for (a, one), (b, other) in combinations(after.items(), 2):
        if (
            not is_named_target(f"{a}.{b}")
            and nets_in(one.params)
            and _is_same(one.params, other.params)
        ):
            raise Mistake(
                f"{short(a)} and {short(b)} stay identical",
                "twins that are initialised from one key, or one that overwrites the other",
            )


def _may_be_fixed(algo: Algorithm) -> bool:
    """Whether a rate of 0 or a switch could hold a learned number, such as a temperature."""
    switches = (getattr(algo, name, None) for name in users_fields(type(algo)))
    return bool(roles.RATE._replace(low=0, high=0).of(algo)) or any(x is False for x in switches)


def _is_same(first: Any, second: Any) -> bool:
    a, b = leaves(first), leaves(second)
    return len(a) == len(b) and all(map(torch.equal, a, b))
