"""Tries a tensor environment: the same key twice, for a few steps."""

from typing import Any

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.tree import leaves
from fnrl.envs.codecs import random_action
from fnrl.envs.pilots import Steering
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.findings import Finding, Findings
from fnrl.envs.tensor.env import EnvState, TensorBatch

STEPS, COMPARED_STEPS = 12, 2
IMPURE = (
    "the same key and actions gave different results, and compiled code would freeze whatever "
    "changes; keep all state in `state`, and draw only from `key`"
)


def try_tensor(
    batch: TensorBatch, steering: Steering, space: Any
) -> tuple[Findings, Tensor, Tensor]:
    """The findings, and the observations before and after the first step."""

    def play(steps: int) -> list[tuple[EnvState, Any]]:
        found: list[tuple[EnvState, Any]] = [(batch.start(random.key(0)), ())]
        for step in range(steps):
            state, shape = found[-1][0], (batch.num_envs,)
            if steering.is_free and step:
                action = random_action(batch.env.action_space, shape, random.key(step))
            elif (action := steering.act(state.obs)) is None:
                break
            found.append(batch.step(state, action))
        return found

    played, again = play(STEPS), play(COMPARED_STEPS)
    pairs = zip(leaves(played), leaves(again), strict=False)
    is_pure = all(((a == b) | (a != a)).all() for a, b in pairs)
    findings = Findings(
        seed=Finding(is_pure, "the same key gave the same results" if is_pure else IMPURE),
        independence=Finding(is_pure or None, "each has its own state" if is_pure else "not tried"),
        spaces=keeps_to_space(space, torch.stack([s.obs for s, _ in played]).numpy(force=True)),
        ending=Finding(True, f"its time limit is {batch.env.max_steps:,} steps"),
    )
    first = played[0][0].obs
    return findings, first, played[1][1].next_obs if played[1:] else first
