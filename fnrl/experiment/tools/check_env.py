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
from fnrl.engine.calls import make_call
from fnrl.envs.batch import Outcome
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.findings import NOT_TRIED, Finding, Findings, ending_of
from fnrl.envs.soundness.plays import Play, Trace, episodes, observations, same
from fnrl.envs.soundness.tensors import impure
from fnrl.envs.source import EnvSource, resolve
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
        policy = make_policy(source.observation_space, source.action_space)
        return (_check_tensor if source.tensor else _check_stepped)(source, policy)
    except FnrlError as error:
        return EnvCheck(name, Finding(False, one_line(error)), CANNOT_TRAIN, CANNOT_TRAIN)


def _offered_mask(source: EnvSource) -> MaskSpan | None:
    with suppress(FnrlError):
        masked = source.masked(MaskSpan.of(source.observation_space, source.action_space))
        if not masked.tensor:
            masked.open_few().close()
        return masked.mask
    return None


def _trial_policy(mask: MaskSpan, _: spaces.Space, action_space: spaces.Space) -> TrialPolicy:
    act = partial(random_legal, action_space, mask, key=random.key(0))
    return TrialPolicy(action_space, act, mask)


def _check_stepped(source: EnvSource, policy: TrialPolicy) -> EnvCheck:
    def going_on(envs: Any) -> Trace:
        return Play(envs, policy, len(trace), stops=False).played(COMPARED_STEPS)

    # One instance at a time, so that any `max_envs` will do.
    envs: Any
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* (could not|cannot) be restored")
        with closing(source.open_few()) as envs:
            trace = Play(envs, policy, stops=False).played(_trial_steps(source))
            snapshot, expected = envs.snapshot(), going_on(envs)
        with closing(source.open_few()) as envs:
            is_exact = not envs.restore(snapshot).any() and same(going_on(envs), expected)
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
    return _report(source, kind, trace, resume, Finding(False, why))


def _check_tensor(source: EnvSource, policy: TrialPolicy) -> EnvCheck:
    trace, opening = (
        Play(source.open_few(), policy, stops=False).played(steps)
        for steps in (_trial_steps(source), COMPARED_STEPS)
    )
    for name, columns in (("observation", slice(-3)), ("reward", -3)):
        if not all(np.isfinite(given[..., columns]).all() for given in trace[1:]):
            raise FnrlError(f"the environment returned NaN or infinity in its {name}")
    kind = "a tensor twin of Gymnasium's" if source.make else "a tensor environment"
    if source.findings.seed.harm or not same(trace[: len(opening)], opening):
        flaw = source.findings.seed if source.findings.seed.harm else impure()
        source = replace(source, findings=source.findings._replace(seed=flaw))
        frozen = Finding(False, "compiling would freeze whatever changes outside `state` and `key`")
        return _report(source, kind, trace, flaw, frozen)
    resume = Finding(True, "its whole state is tensors, which a checkpoint stores")
    return _report(source, kind, trace, resume, _compiles(source))


def _compiles(source: EnvSource) -> Finding:
    """Only the first step must agree, since rounding differences grow in a chaotic system."""
    batch = source.tensor_batch(2)

    def first_step(compile: bool) -> Outcome[Tensor]:
        start = make_call(False)(batch.start, torch.arange(MEMBERS))
        action = random_legal(source.action_space, source.mask, start.obs, random.key(0))
        return make_call(compile).step(batch.step, start, action)[1]

    expected = first_step(compile=False)
    try:
        pairs = zip(first_step(compile=True), expected, strict=True)
    except Exception as error:
        return Finding(False, f"{one_line(error)[:300]}; train it with compile=False")
    if all(torch.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in pairs):
        return Finding(True, "it compiles to one graph, which agrees with eager")
    return Finding(False, "compiled, it gives other results than eager; use compile=False")


def _report(
    source: EnvSource, kind: str, trace: Trace, resume: Finding, compiles: Finding
) -> EnvCheck:
    """The findings of the trial that training makes, with what the longer play adds to them."""
    findings, ended, steps = source.findings, episodes(trace), len(trace) - 1
    if findings.spaces != NOT_TRIED:
        later = keeps_to_space(source.observation_space, observations(trace))
        findings = findings._replace(
            spaces=later if later.harm or findings.spaces.ok else findings.spaces,
            ending=ending_of(source.max_steps, ended, steps),
        )
    reason = f"{kind} with {observation_size(source.observation_space)} features; "
    reason += "it has an action mask, so set action_mask=True; " if source.mask else ""
    train = Finding(True, f"{reason}{counted(ended, 'episode')} ended in {steps} random steps")
    if (worst := findings.worst_first()[0]).harm == "results":
        train = Finding(False, worst.refusal("it"))
    return EnvCheck(source.name, train, resume, compiles, findings)


def _trial_steps(source: EnvSource) -> int:
    """Enough to stop part of the way through a second episode."""
    return min(source.max_steps or LONGEST_TRIAL, LONGEST_TRIAL) + COMPARED_STEPS + 3
