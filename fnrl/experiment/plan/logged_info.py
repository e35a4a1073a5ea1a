"""The `log_info` option: which values of `info` each environment records."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fnrl.core import random
from fnrl.core.errors import FnrlError, unknown
from fnrl.core.spaces import one_line
from fnrl.core.tree import tree_map
from fnrl.envs.source import EnvSource
from fnrl.envs.trial_policies import TrialPolicyFactory
from fnrl.experiment.plan.sweep import Sweep
from fnrl.training.untrained_policy import trial_policy_for

MAX_KEYS = 100
TRIAL_SECONDS = 1.0


def with_logged_info(sweep: Sweep, log_info: Any) -> Sweep:
    if log_info is None:
        return sweep
    by_env = log_info if isinstance(log_info, Mapping) else dict.fromkeys(sweep.envs, log_info)
    envs, make_policy = dict(sweep.envs), trial_policy_for(c.algo for c in sweep.configurations)
    for name, keys in by_env.items():
        if name not in envs:
            raise unknown("environment in log_info:", str(name), envs)
        envs[name] = tree_map(partial(_logging, checked_keys(keys), make_policy), envs[name])
    return replace(sweep, envs=envs)


def checked_keys(keys: Any) -> tuple[str, ...]:
    keys = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
    if len(keys) > MAX_KEYS or not all(isinstance(key, str) and key for key in keys):
        raise FnrlError(
            f"log_info must list up to {MAX_KEYS} keys of info, such as ['is_success']; "
            f"got {one_line(keys):.80}"
        )
    return tuple(sorted(set(keys)))


def _logging(
    keys: tuple[str, ...], make_policy: TrialPolicyFactory, source: EnvSource
) -> EnvSource:
    """`source` with those keys logged. They are tried, if an episode ends within a second."""
    source = replace(source, logged=keys)
    if not keys:
        return source
    if source.eval_env:
        _logging(keys, make_policy, source.eval_env)
    trial_policy = make_policy(source.observation_space, source.action_space)
    tried, act = replace(source, form="scored").masked(trial_policy.mask), trial_policy.act
    if tried.tensor is not None:
        tried.tensor_batch(1).start(random.key(0))
        return source
    deadline = time.monotonic() + TRIAL_SECONDS
    with closing(tried.open(torch.arange(1), source.vector_size or 1)) as envs:
        while time.monotonic() < deadline and (action := act(envs.observe())) is not None:
            outcome = envs.step(action, None)
            if (outcome.terminated | outcome.truncated).any():
                break
    return source
