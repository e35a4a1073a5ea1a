"""Whether flat observations keep to their space."""

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from fnrl.core.spaces import choice_ranges, describe_place, observation_spans, one_line
from fnrl.envs.soundness.findings import Finding, flaw

_ROUNDING = 1e-5


def keeps_to_space(space: Space, obs: np.ndarray) -> Finding:
    """For `obs` `[..., features]`, on which an agent is to act."""
    found = Finding(True, "its observations stayed inside")
    for path, leaf, span in observation_spans(space):
        values, what = obs[..., span], f"its {describe_place(path)} leaves {one_line(leaf):.120}"
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            if (values.sum(-1) < len(choice_ranges(leaf))).any():
                return flaw(
                    f"{what}. Such a value becomes all zeros, so the agent cannot tell it from "
                    "others outside the space; make the space larger, or set its start"
                )
            continue
        bounds = (leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else (0, 1)
        low, high = (np.ravel(bound).astype(float) for bound in bounds)
        slack = _ROUNDING * (1 + np.abs(values))
        if (outside := (values + slack < low) | (values - slack > high)).any():
            value = f"{values[outside][0]:.6g}"
            found = Finding(False, f"{what}, with the value {value}; training uses it as it is")
    return found


class ChoiceWatch:
    """Notices a discrete observation outside its space while training, at little cost."""

    def __init__(self, space: Space, name: str, allow_flaws: bool) -> None:
        self._name, self._allow_flaws = name, allow_flaws
        self._space, self._entries, places = space, 0, list[int]()
        for _, leaf, span in observation_spans(space):
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                self._entries += len(choice_ranges(leaf))
                places += range(span.start, span.stop)
        self._places = torch.tensor(places)

    def check(self, obs: Tensor) -> None:
        """Refuse `obs` `[..., features]`, or warn if flaws are allowed. It speaks only once."""
        if self._entries and (obs[..., self._places].sum(-1) < self._entries).any():
            self._entries = 0
            keeps_to_space(self._space, obs.numpy(force=True)).heed(self._name, self._allow_flaws)
