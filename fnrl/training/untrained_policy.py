"""Lets an untrained policy take an environment's trial step, where some actions may be illegal."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Algorithm, memory_for
from fnrl.algorithms.common.action_masks import has_mask, span_of
from fnrl.core import random
from fnrl.core.spaces import choice_counts
from fnrl.core.tree import tree_map
from fnrl.core.user_code import is_fnrls
from fnrl.envs.trial_policies import TrialPolicy, TrialPolicyFactory, constant


def trial_policy_for(algos: Iterable[Algorithm]) -> TrialPolicyFactory:
    """The first with a mask, or else with code of the user's that could rule actions out."""
    single = [algo for algo in algos if not algo.multi_task]
    masked = [algo for algo in single if has_mask(algo)]
    custom = [a for a in single if a.actor_network or a.critic_network or not is_fnrls(type(a))]
    return partial(_trial_policy, (masked + custom)[0]) if masked or custom else constant


def _trial_policy(algo: Algorithm, observation_space: Space, action_space: Space) -> TrialPolicy:
    mask = span_of(algo, observation_space, action_space)
    if not (mask or choice_counts(action_space)):
        return constant(observation_space, action_space)

    def act(obs: Tensor) -> Any:
        rows = obs.flatten(0, -2)
        try:
            with warnings.catch_warnings(action="ignore"):
                state = algo.init(random.key(0), observation_space, action_space)
                action, _ = algo.greedy_with_memory(state, memory_for(algo, state, len(rows)), rows)
            return tree_map(lambda x: x.detach().unflatten(0, obs.shape[:-1]), action)
        except Exception:  # the algorithm's own trial reports it
            return None

    return TrialPolicy(action_space, act, mask)
