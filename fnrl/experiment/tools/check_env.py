"""Says whether an environment can train, resume exactly and compile, by trying each."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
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
from fnrl.core.tree import leaves, tree_map
from fnrl.engine.calls import make_call
from fnrl.envs.batch import EnvBatch
from fnrl.envs.outcome import Outcome
from fnrl.envs.pilots import Steering, constant, no_step, random_legal
from fnrl.envs.soundness.findings import NOT_TRIED, Finding, Findings
from fnrl.envs.source import EnvSource, resolve
from fnrl.envs.tensor.env import EnvState, TensorBatch
from fnrl.experiment.plan.sweep import MAX_ENVS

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
        lines = [f"  {label:<15} {_ANSWERS[ok]:<4} {why}" for label, (ok, why) in rows.items()]
        return "\n".join([self.name, *lines])


def check_env(
    env: Any, env_kwargs: Mapping[str, Any] | None = None, max_envs: int | None = None
) -> EnvCheck:
    """Drive `env` with random actions that any mask allows, past the end of an episode."""
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    max_envs = MAX_ENVS.check("max_envs", max_envs)
    try:
        mask = _offered_mask(resolve(env, env_kwargs, no_step, max_envs))
        pilot = partial(_steering, mask) if mask else constant
        source = resolve(env, env_kwargs, pilot, max_envs).masked(mask)
        name = source.name
        train, resume, compiles = (
            _check_tensor(source) if source.tensor else _check_gymnasium(source)
        )
        return EnvCheck(name, train, resume, compiles, source.findings)
    except FnrlError as error:
        return EnvCheck(name, Finding(False, one_line(error)), CANNOT_TRAIN, CANNOT_TRAIN)


def _offered_mask(source: EnvSource) -> MaskSpan | None:
    with suppress(FnrlError):
        masked = source.masked(MaskSpan.of(source.observation_space, source.action_space))
        if not masked.tensor:
            masked.open(torch.arange(1), source.vector_size or 1).close()
        return masked.mask
    return None


def _steering(mask: MaskSpan, _: spaces.Space, action_space: spaces.Space) -> Steering:
    return Steering(partial(random_legal, action_space, mask, key=random.key(0)), mask)


def _check_gymnasium(source: EnvSource) -> Iterator[Finding]:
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
    episodes = sum(int((step.terminated | step.truncated).sum()) for step in outcomes)
    kind, restoring, stepping = STEPPINGS[source.stepping]
    seed, independence = source.findings[:2]
    if source.stepping == "batched":
        resume = Finding(False, restoring)
    elif seed != NOT_TRIED and not seed.ok:
        resume = Finding(False, seed.reason)
    elif not is_exact or independence.ok is False:
        late = "a later episode depends on more than its seed and actions; set all state in reset"
        resume = Finding(False, independence.reason if independence.ok is False else late)
    else:
        resume = Finding(True, f"{restoring} restored it bit for bit")
    yield _trains(source, kind, steps, episodes)
    yield resume
    yield Finding(
        False,
        f"it steps {stepping}, and only the agent compiles; a fnrl.TensorEnv would compile too",
    )


@dataclass(frozen=True)
class _Driven:
    envs: TensorBatch
    mask: MaskSpan | None

    def step(self, before: EnvState, key: Tensor) -> tuple[EnvState, Outcome[Tensor]]:
        action = random_legal(self.envs.env.action_space, self.mask, before.obs, key)
        return self.envs.step(before, action)


def _check_tensor(source: EnvSource) -> Iterator[Finding]:
    batch, steps = _Driven(source.tensor_batch(2), source.mask), _trial_steps(source)
    keys = random.bits(random.key(0), (MEMBERS, steps))
    outcome = _roll_out(batch, keys, compile=False)
    for name, values in (("observation", outcome.next_obs), ("reward", outcome.reward)):
        if not values.isfinite().all():
            raise FnrlError(f"the environment returned NaN or infinity in its {name}")
    kind = "a tensor twin of Gymnasium's" if source.make else "a tensor environment"
    yield _trains(source, kind, steps, int((outcome.terminated | outcome.truncated).sum()))

    opening, expected = tree_map(lambda x: x[:, :COMPARED_STEPS], (keys, outcome))
    if _same(expected, _roll_out(batch, opening, compile=False)):
        yield Finding(True, "its whole state is tensors, which a checkpoint stores")
        yield _compiles(batch, opening, expected)
    else:
        impure = "the same key and actions gave different results; keep all state in `state`"
        yield Finding(False, f"{impure}, and draw only from `key`")
        yield Finding(False, "compiling would freeze whatever changes outside `state` and `key`")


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


def _trains(source: EnvSource, kind: str, steps: int, episodes: int) -> Finding:
    reason = f"{kind} with {observation_size(source.observation_space)} features; "
    reason += "it has an action mask, so set action_mask=True; " if source.mask else ""
    if episodes:
        return Finding(True, f"{reason}{episodes} episodes ended in {steps} random steps")
    reason += f"no episode ended in {steps} random steps"
    if source.max_steps is None:
        reason += ", so consider gymnasium.wrappers.TimeLimit: evaluation needs episodes to end"
    return Finding(True, reason)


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
