"""Tries a tensor environment: the same key twice, and one step over and over."""

import time
from typing import Any

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.tree import leaves, take, tree_map
from fnrl.envs.codecs import action_decoder, random_action
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.findings import Finding, Findings, ending_of, flaw
from fnrl.envs.soundness.traces import MOST_STEPS, PLAY_SECONDS
from fnrl.envs.tensor.env import EnvState, TensorBatch, TensorEnv
from fnrl.envs.trial_policies import TrialPolicy

STEPS = 12
_REMEDY = "keep all state in `state`, and draw only from `key`, by fnrl.random"
IMPURE = flaw(
    "it is not pure: the same state, action and key gave different results, and compiled code "
    f"would freeze whatever changes; {_REMEDY}"
)
_PURE = Findings(
    Finding(True, "the same key gave the same results"), Finding(True, "each has its own state")
)


def try_tensor(
    batch: TensorBatch, trial_policy: TrialPolicy, space: Any
) -> tuple[Findings, Tensor, Tensor]:
    """The findings, and the observations before and after the first step."""

    def play() -> list[tuple[EnvState, Any]]:
        found: list[tuple[EnvState, Any]] = [(batch.start(random.key(0)), ())]
        for step in range(STEPS):
            state, shape = found[-1][0], (batch.num_envs,)
            if trial_policy.is_free and step:
                action = random_action(batch.env.action_space, shape, random.key(step))
            elif (action := trial_policy.act(state.obs)) is None:
                break
            found.append(batch.step(state, action))
        return found

    try:
        played, again = play(), play()
    except RuntimeError as error:
        if "vmap: called random operation" not in str(error):
            raise
        raise FnrlError(f"it draws from a generator of torch's; {_REMEDY}") from error
    first = played[0][0].obs
    is_pure = _same(played, again) and _step_repeats(batch.env, trial_policy.act(first))
    findings = (_PURE if is_pure else Findings(IMPURE))._replace(
        spaces=keeps_to_space(space, torch.stack([s.obs for s, _ in played]).numpy(force=True)),
        ending=ending_of(batch.env.max_steps, 0, STEPS),
    )
    return findings, first, played[1][1].next_obs if played[1:] else first


def _step_repeats(env: TensorEnv, actions: Any) -> bool:
    """With no reset between, since that would hide a clock which is kept on `self`."""
    if actions is None:
        return True
    state, action = env.reset(random.key(0)), action_decoder(env.action_space)(take(actions, 0))
    key, deadline = random.bits(random.key(0), (1,))[0], time.monotonic() + PLAY_SECONDS

    def step() -> Any:
        after, reward, terminated = env.step(tree_map(torch.clone, state), action, key)
        return after, env.observe(after), torch.as_tensor(reward), torch.as_tensor(terminated)

    expected = step()
    for _ in range(min(env.max_steps, MOST_STEPS)):
        if not _same(expected, step()):
            return False
        if time.monotonic() > deadline:
            break
    return True


def _same(a: Any, b: Any) -> bool:
    return all(((x == y) | (x != x)).all() for x, y in zip(leaves(a), leaves(b), strict=False))
