"""A short seeded trajectory of an environment."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium import Env, Wrapper
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from torch import Tensor

from fnrl.core import random
from fnrl.core.spaces import observation_size
from fnrl.envs.outcome import Outcome
from fnrl.envs.source import EnvSource
from fnrl.envs.trial_policies import TrialPolicy, TrialPolicyFactory, random_legal
from fnrl.experiment.store.evidence.outputs import Row, row_of
from fnrl.experiment.store.evidence.record import ACTED, Probe

STEPS = 24
FEW_STEPS = 6  # where each takes milliseconds: under vmap, or with a policy to ask
TENSOR_ENVS = 8


def probe_of_env(source: EnvSource, make_policy: TrialPolicyFactory) -> Probe:
    """Of its task, since shaping may hide an edit. `make_policy` keeps it from illegal actions."""
    trial_policy = make_policy(source.observation_space, source.action_space)
    source, built = (
        replace(source, logged=(), eval_env=None).scored().masked(trial_policy.mask),
        list[Any](),
    )
    if source.tensor:
        return Probe(partial(_tensor_rows, source, trial_policy), ACTED)

    def make(*arguments: Any) -> Any:
        assert source.make
        built.extend(_layers(env := source.make(*arguments)))
        return env

    rows = partial(_stepped_rows, replace(source, make=make), trial_policy)
    return Probe(rows, ACTED, built, may_vary=source.allow_flaws or not source.findings.seed.ok)


def _layers(env: Env | VectorEnv) -> list[Any]:
    if isinstance(env, Wrapper | VectorWrapper):
        return [env, *_layers(env.env)]
    return [env, *(_layers(env.envs[0]) if isinstance(env, SyncVectorEnv) else ())]


def _stepped_rows(source: EnvSource, trial_policy: TrialPolicy) -> Iterator[Row]:
    keys = random.keys([0, 1] if source.stepping == "batched" else [0])
    with closing(source.open(keys, source.vector_size or 1)) as envs:
        yield _row(source, (), envs.observe(), None)
        for step in range(STEPS if trial_policy.is_free or trial_policy.mask else FEW_STEPS):
            if (action := _action(source, trial_policy, envs.observe(), step)) is None:
                return
            outcome = envs.step(action, None)
            yield _row(source, action, envs.observe(), outcome)


def _tensor_rows(source: EnvSource, trial_policy: TrialPolicy) -> Iterator[Row]:
    batch = source.tensor_batch(TENSOR_ENVS)
    state = batch.start(random.key(0))
    yield _row(source, (), state.obs, None)
    for step in range(FEW_STEPS):
        if (action := _action(source, trial_policy, state.obs, step)) is None:
            return
        state, outcome = batch.step(state, action)
        yield _row(source, action, state.obs, outcome)


def _action(source: EnvSource, trial_policy: TrialPolicy, obs: Tensor, step: int) -> Any:
    if trial_policy.mask and trial_policy.mask.is_empty(obs).any():
        return None
    if trial_policy.is_free or trial_policy.mask:
        return random_legal(source.action_space, trial_policy.mask, obs, random.key(step))
    return trial_policy.act(obs)


def _row(source: EnvSource, action: Any, obs: Tensor, outcome: Outcome[Tensor] | None) -> Row:
    results = (outcome.reward, (outcome.terminated, outcome.truncated)) if outcome else ()
    return row_of([action, obs[..., : observation_size(source.observation_space)], *results])
