"""Users' modules that ran otherwise when formats 1 and 2 were written."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fnrl.nets.module import FromModule, modules_in
from fnrl.nets.module_modes import has_own_switch
from fnrl.nets.module_tensors import registered
from fnrl.nets.module_trials import differing


def other_meanings(state: Any) -> Iterator[str]:
    """What the earlier fnrl did with each such module among the networks of `state`."""
    for body in modules_in(state):
        template = body.template
        for part in filter(has_own_switch, template.module.modules()):
            yield f"never called the train or eval of {type(part).__name__}"
        if template.moded_layer and not template.impure_layer:
            yield f"kept {template.moded_layer} in training mode, even to act"
        for name in _drawn_outside_torch(body):
            yield f"did not store {name!r}, which comes from NumPy's or Python's generator"


def _drawn_outside_torch(body: FromModule) -> list[str]:
    def after_other_draws(inputs: int, outputs: int) -> nn.Module:
        np.random.seed(1)
        random.seed(1)
        return body.factory(inputs, outputs)

    module = body.template.module
    if plain := [name for name in body.template.attributes if name not in registered(module)]:
        return differing(module, replace(body, factory=after_other_draws).template.module, plain)
    return []
