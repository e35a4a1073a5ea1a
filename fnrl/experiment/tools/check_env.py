"""Says whether an environment can train, resume exactly and compile, by trying each."""

import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.masks import MaskSpan
from fnrl.core.spaces import observation_size, one_line
from fnrl.core.tree import leaves, stack, tree_map
from fnrl.engine.calls import make_call
from fnrl.envs.batch import EnvBatch
from fnrl.envs.outcome import Outcome
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.findings import NOT_TRIED, Finding, Findings, ending_of
from fnrl.envs.soundness.tensors import IMPURE
from fnrl.envs.source import EnvSource, resolve
from fnrl.envs.tensor.env import EnvState, TensorBatch
from fnrl.envs.trial_policies import TrialPolicy, constant, no_step, random_legal
from fnrl.experiment.plan.sweep import MAX_ENVS
from fnrl.experiment.text import counted

MEMBERS = 2
LONGEST_TRIAL = 2000  # steps, for an environment with a longer time limit or none
COMPARED_STEPS = 20
# What each is called, how it is restored, and where it steps.
STEPPINGS = {
    "gymnasium": ("a Gymnasium environment", "replaying an episode's actions", "in Python"),
    "mujoco.batch": ("a batched MuJoCo task", "its physics state", "in mujoco.batch"),
    "batched": (
        "a batched environment",
        "no checkpoint holds its state, so a resume starts new episodes",
        "by itself",
    ),
}


CANNOT_TRAIN = Finding(False, "not tried, since it cannot train")
_ANSWERS = {True: "yes", False: "no", None: "?"}


@dataclass(frozen=True)
class EnvCheck:
    """What `check_env` found. `str()` gives the report."""

    name: str
    train: Finding
    resume: Finding
    compile: Finding
    findings: Findings = Findings()

    def __str__(self) -> str:
        rows = {"train": self.train, "resume exactly": self.resume, "compile": self.compile}
        labels = "follow its seed", "independent", "keep to spaces", "end episodes"
        rows |= {k: x for k, x in zip(labels, self.findings[:4], strict=True) if x != NOT_TRIED}
        lines = [f"  {label:<15} {_ANSWERS[ok]:<4} {why}" for label, (ok, why, _) in rows.items()]
        return "\n".join([self.name, *lines])


def check_env(
    env: Any, env_kwargs: Mapping[str, Any] | None = None, max_envs: int | None = None
) -> EnvCheck:
    """Drive `env` with random actions that any mask allows, past the end of an episode."""
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    max_envs = MAX_ENVS.check("max_envs", max_envs)
    try:
        mask = _offered_mask(resolve(env, env_kwargs, no_step, max_envs))
        make_policy = partial(_trial_policy, mask) if mask else constant
        source = resolve(env, env_kwargs, make_policy, max_envs).masked(mask)
        name = source.name
        return _check_tensor(source) if source.tensor else _check_gymnasium(source)
    except FnrlError as error:
        return EnvCheck(name, Finding(False, one_line(error)), CANNOT_TRAIN, CANNOT_TRAIN)


def _offered_mask(source: EnvSource) -> MaskSpan | None:
    with suppress(FnrlError):
        masked = source.masked(MaskSpan.of(source.observation_space, source.action_space))
        if not masked.tensor:
            masked.open(torch.arange(1), source.vector_size or 1).close()
        return masked.mask
    return None


def _trial_policy(mask: MaskSpan, _: spaces.Space, action_space: spaces.Space) -> TrialPolicy:
    return TrialPolicy(partial(random_legal, action_space, mask, key=random.key(0)), mask)


def _check_gymnasium(source: EnvSource) -> EnvCheck:
    num_envs, steps = source.vector_size or 1, _trial_steps(source)
    keys = random.bits(random.key(0), (steps + COMPARED_STEPS,))

    def play(batch: EnvBatch, keys: Tensor) -> list[Outcome[Tensor]]:
        actions = (random_legal(source.action_space, source.mask, batch.observe(), k) for k in keys)
        return [tree_map(torch.clone, batch.step(action, None)) for action in actions]

    # One instance at a time, so that any `max_envs` will do.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* (could not|cannot) be restored")
        with closing(source.open(torch.arange(1), num_envs)) as original:
            outcomes = play(original, keys[:steps])
            snapshot, expected = original.snapshot(), play(original, keys[steps:])
        with closing(source.open(torch.arange(1), num_envs)) as resumed:
            lost = resumed.restore(snapshot).any()
            is_exact = not lost and _same(expected, play(resumed, keys[steps:]))
    kind, restoring, stepping = STEPPINGS[source.stepping]
    seed, independence = source.findings[:2]
    if source.stepping == "batched":
        resume = Finding(False, restoring)
    elif seed.ok is False:
        resume = Finding(False, seed.reason)
    elif not is_exact or independence.ok is False:
        late = "a later episode depends on more than its seed and actions; set all state in reset"
        resume = Finding(False, independence.reason if independence.ok is False else late)
    else:
        resume = Finding(True, f"{restoring} restored it bit for bit")
    why = f"it steps {stepping}, and only the agent compiles; a fnrl.TensorEnv would compile too"
    return _report(source, kind, stack(outcomes), resume, Finding(False, why))


@dataclass(frozen=True)
class _Driven:
    envs: TensorBatch
    mask: MaskSpan | None

    def step(self, before: EnvState, key: Tensor) -> tuple[EnvState, Outcome[Tensor]]:
        action = random_legal(self.envs.env.action_space, self.mask, before.obs, key)
        return self.envs.step(before, action)


def _check_tensor(source: EnvSource) -> EnvCheck:
    batch, steps = _Driven(source.tensor_batch(2), source.mask), _trial_steps(source)
    keys = random.bits(random.key(0), (MEMBERS, steps))
    outcome = _roll_out(batch, keys, compile=False)
    for name, values in (("observation", outcome.next_obs), ("reward", outcome.reward)):
        if not values.isfinite().all():
            raise FnrlError(f"the environment returned NaN or infinity in its {name}")
    kind = "a tensor twin of Gymnasium's" if source.make else "a tensor environment"
    opening, expected = tree_map(lambda x: x[:, :COMPARED_STEPS], (keys, outcome))
    if source.findings.seed.harm or not _same(expected, _roll_out(batch, opening, compile=False)):
        source = replace(source, findings=source.findings._replace(seed=IMPURE))
        frozen = Finding(False, "compiling would freeze whatever changes outside `state` and `key`")
        return _report(source, kind, outcome, IMPURE, frozen)
    resume = Finding(True, "its whole state is tensors, which a checkpoint stores")
    return _report(source, kind, outcome, resume, _compiles(batch, opening, expected))


def _compiles(batch: _Driven, keys: Tensor, expected: Outcome[Tensor]) -> Finding:
    try:
        outcome = _roll_out(batch, keys, compile=True)
    except Exception as error:
        return Finding(False, f"{one_line(error)[:300]}; train it with compile=False")
    # Rounding differences grow with time in a chaotic system, so only the first step must agree.
    pairs = zip(outcome, expected, strict=True)
    if all(torch.allclose(a[:, 0], b[:, 0], rtol=1e-3, atol=1e-4) for a, b in pairs):
        return Finding(True, "it compiles to one graph, which agrees with eager")
    return Finding(False, "compiled, it gives other results than eager; use compile=False")


def _report(
    source: EnvSource, kind: str, played: Outcome[Tensor], resume: Finding, compiles: Finding
) -> EnvCheck:
    """The findings of the trial that training makes, with what the longer play adds to them."""
    ended, steps, findings = (
        played.terminated | played.truncated,
        _trial_steps(source),
        source.findings,
    )
    episodes = int(ended.sum())
    if findings.spaces != NOT_TRIED:
        later = keeps_to_space(source.observation_space, played.next_obs[~ended].numpy(force=True))
        findings = findings._replace(
            spaces=later if later.harm or findings.spaces.ok else findings.spaces,
            ending=ending_of(source.max_steps, episodes, steps),
        )
    reason = f"{kind} with {observation_size(source.observation_space)} features; "
    reason += "it has an action mask, so set action_mask=True; " if source.mask else ""
    train = Finding(True, f"{reason}{counted(episodes, 'episode')} ended in {steps} random steps")
    if (worst := findings.worst_first()[0]).harm == "results":
        train = Finding(False, worst.refusal("it"))
    return EnvCheck(source.name, train, resume, compiles, findings)


def _trial_steps(source: EnvSource) -> int:
    """Enough to stop part of the way through a second episode."""
    return min(source.max_steps or LONGEST_TRIAL, LONGEST_TRIAL) + COMPARED_STEPS + 3


def _roll_out(batch: _Driven, keys: Tensor, compile: bool) -> Outcome[Tensor]:
    start = make_call(False)(batch.envs.start, torch.arange(MEMBERS))
    last, outcome = make_call(compile).scan(batch.step, start, keys)
    batch.envs.check(last)
    return outcome


def _same(a: Any, b: Any) -> bool:
    return all(np.array_equal(x, y) for x, y in zip(leaves(a), leaves(b), strict=True))
