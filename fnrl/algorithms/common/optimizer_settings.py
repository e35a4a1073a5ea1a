"""The settings that choose the optimiser of an algorithm's networks."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.core import random
from fnrl.core.losses import declarable, settings_taken
from fnrl.core.settings import Rule, added, added_value, number_rule, positive, swept, warn_unused
from fnrl.core.tree import stack, take
from fnrl.nets.net import named_nets
from fnrl.optim.equipped import Equipped
from fnrl.optim.learner import Learner, map_learners
from fnrl.optim.optimizers import RULE, UPDATE_INPUTS, as_optimizer

ADAM_NAMES = ("adam_eps", "adam_beta1", "adam_beta2")
NAMES = ("optimizer", "weight_decay", *ADAM_NAMES)
_BETA: Rule = number_rule(0.0, math.nextafter(1.0, 0.0))._replace(
    expects="a number from 0 to below 1", swept=True
)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: Any = added(RULE.field(None))  # None: Adam
    weight_decay: float | None = added(swept(None))  # decoupled, with any optimiser
    adam_eps: float | None = added(positive(None))  # None: 1e-8
    adam_beta1: float | None = added(_BETA.field(None))  # None: 0.9
    adam_beta2: float | None = added(_BETA.field(None))  # None: 0.999


def is_set(algo: Any) -> bool:
    return any(added_value(algo, name) is not None for name in NAMES)


def check_settings(algo: Any) -> None:
    warn_unused(algo, "with this optimizer", *set(ADAM_NAMES) - _taken(algo))


def equipped(algo: Any, state: Any, key: Tensor, may_owe: bool) -> Any:
    """`state`, in which each network's learner has the chosen optimiser and a stream of keys."""
    optimizer, settings = as_optimizer(added_value(algo, "optimizer")), _settings(algo)
    numbers = itertools.count()

    def equip(learner: Learner) -> Learner:
        if not named_nets(learner.params):  # such as a temperature
            return learner
        if learner.adam.steps.ndim:  # a queue of them
            return stack([equip(take(learner, i)) for i in range(len(learner.adam.steps))])
        stream = random.fold_in(random.fold_in(key, "learners"), next(numbers))
        own = {name: value.clone() for name, value in settings.items()}
        return learner._replace(
            adam=Equipped.start(learner.params, optimizer, own, stream, may_owe)
        )

    return map_learners(equip, state)


def _taken(algo: Any) -> set[str]:
    return settings_taken(as_optimizer(added_value(algo, "optimizer")).update, len(UPDATE_INPUTS))


def _settings(algo: Any) -> Settings:
    """Those that the optimiser asks for. A loss's own may be named like one of `NAMES`."""
    update = as_optimizer(added_value(algo, "optimizer")).update
    unset = {name for name in NAMES if added_value(algo, name) is None}
    names = (_taken(algo) | {"weight_decay"}) - (unset - declarable(update, UPDATE_INPUTS).keys())
    return {name: value for name, value in algo.setting_tensors().items() if name in names}
