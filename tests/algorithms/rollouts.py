"""Made-up rollouts for the on-policy algorithms, acted by the member that will learn from them."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from fnrl import Transition, random
from fnrl.core.tree import leaves, stack

OBSERVATIONS = Box(-1, 1, (3,), np.float64)
CONTINUOUS, DISCRETE = Box(-1, 1, (2,), np.float64), Discrete(3)
SMALL = {"hidden": (5,), "num_envs": 4, "rollout_steps": 4}


def rollout(algo, state, seed=0, features=3):
    steps = []
    for key in random.bits(random.key(seed), (algo.rollout_steps,)):
        obs, next_obs = random.normal(random.fold_in(key, "obs"), (2, algo.num_envs, features))
        reward = random.normal(random.fold_in(key, "reward"), (algo.num_envs,))
        terminated, truncated = random.uniform(key, (2, algo.num_envs)) < 0.2
        noise = algo.act_noise(state, random.fold_in(key, "act"))
        action, _, extras = algo.act(state, (), obs, noise)
        steps.append(Transition(obs, action, reward, next_obs, terminated, truncated, extras))
    return stack(steps)


def member(algo, actions=CONTINUOUS, seed=0):
    """The arguments of one update: state, rollout and noise."""
    state = algo.init(random.key(seed), OBSERVATIONS, actions)
    return state, rollout(algo, state, seed), algo.update_noise(state, random.key(seed))


def same_bits(one, other):
    return all(torch.equal(a, b) for a, b in zip(leaves(one), leaves(other), strict=True))
