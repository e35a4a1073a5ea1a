"""Says whether an environment can train, resume exactly and compile, by trying each."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.spaces import describe_actions, observation_size, one_line
from fnrl.core.tree import leaves, take, tree_map
from fnrl.engine.calls import make_call
from fnrl.envs.batch import EnvBatch
from fnrl.envs.outcome import Outcome
from fnrl.envs.source import EnvSource, resolve
from fnrl.envs.tensor.env import TensorBatch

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


class Finding(NamedTuple):
    """Whether something works, and a line saying how or why not."""

    ok: bool
    reason: str


NOT_TRIED = Finding(False, "not tried, since it cannot train")


@dataclass(frozen=True)
class EnvCheck:
    """What `check_env` found. `str()` gives the report."""

    name: str
    train: Finding
    resume: Finding
    compile: Finding

    def __str__(self) -> str:
        rows = {"train": self.train, "resume exactly": self.resume, "compile": self.compile}
        lines = [
            f"  {label:<15} {'yes' if ok else 'no':<4} {reason}"
            for label, (ok, reason) in rows.items()
        ]
        return "\n".join([self.name, *lines])


def check_env(env: Any, env_kwargs: Mapping[str, Any] | None = None) -> EnvCheck:
    """Drive `env` with random actions past the end of an episode, as `train` would run it."""
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    try:
        source = resolve(env, env_kwargs)
        name = source.name
        findings = _check_gymnasium(source) if source.tensor is None else _check_tensor(source)
        return EnvCheck(name, *findings)
    except FnrlError as error:
        return EnvCheck(name, Finding(False, one_line(error)), NOT_TRIED, NOT_TRIED)


def _check_gymnasium(source: EnvSource) -> Iterator[Finding]:
    num_envs, steps = source.vector_size or 1, _trial_steps(source)
    drawn = _random_actions(source.action_space, (steps + COMPARED_STEPS, MEMBERS, num_envs))
    actions = [take(drawn, t) for t in range(steps + COMPARED_STEPS)]

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* (could not|cannot) be restored")

        def new_batch() -> EnvBatch:
            return stack.enter_context(closing(source.open(torch.arange(MEMBERS), num_envs)))

        original = new_batch()
        outcomes = _play(original, actions[:steps])
        episodes = sum(int((step.terminated | step.truncated).sum()) for step in outcomes)
        resumed, later = new_batch(), actions[steps:]
        lost = resumed.restore(original.snapshot()).any()
        kind, restoring, stepping = STEPPINGS[source.stepping]
        if not lost and _same(_play(original, later), _play(resumed, later)):
            resume = Finding(True, f"{restoring} restored it bit for bit")
        elif source.stepping == "batched":
            resume = Finding(False, restoring)
        elif not _same(outcomes, _play(new_batch(), actions[:steps])):
            resume = Finding(
                False,
                "the same seed and actions gave different results; call super().reset(seed=seed) "
                "and draw only from self.np_random",
            )
        else:
            resume = Finding(
                False,
                "it or a wrapper carries state from one episode to the next, so a resumed run "
                "differs from an unbroken one",
            )
    yield _trains(source, kind, steps, episodes)
    yield resume
    yield Finding(
        False,
        f"it steps {stepping}, and only the agent compiles; a fnrl.TensorEnv would compile too",
    )


def _check_tensor(source: EnvSource) -> Iterator[Finding]:
    assert source.tensor is not None
    batch, steps = TensorBatch(source.tensor, num_envs=2), _trial_steps(source)
    actions = _random_actions(source.action_space, (MEMBERS, steps, batch.num_envs))
    outcome = _roll_out(batch, actions, compile=False)
    for name, values in (("observation", outcome.next_obs), ("reward", outcome.reward)):
        if not values.isfinite().all():
            raise FnrlError(f"the environment returned NaN or infinity in its {name}")
    kind = "a tensor twin of Gymnasium's" if source.make else "a tensor environment"
    yield _trains(source, kind, steps, int((outcome.terminated | outcome.truncated).sum()))

    opening, expected = tree_map(lambda x: x[:, :COMPARED_STEPS], (actions, outcome))
    if _same(expected, _roll_out(batch, opening, compile=False)):
        yield Finding(True, "its whole state is tensors, which a checkpoint stores")
        yield _compiles(batch, opening, expected)
    else:
        impure = "the same key and actions gave different results; keep all state in `state`"
        yield Finding(False, f"{impure}, and draw only from `key`")
        yield Finding(False, "compiling would freeze whatever changes outside `state` and `key`")


def _compiles(batch: TensorBatch, actions: Any, expected: Outcome[Tensor]) -> Finding:
    try:
        outcome = _roll_out(batch, actions, compile=True)
    except Exception as error:
        return Finding(False, f"{one_line(error)[:300]}; train it with compile=False")
    # Rounding differences grow with time in a chaotic system, so only the first step must agree.
    pairs = zip(outcome, expected, strict=True)
    if all(torch.allclose(a[:, 0], b[:, 0], rtol=1e-3, atol=1e-4) for a, b in pairs):
        return Finding(True, "it compiles to one graph, which agrees with eager")
    return Finding(False, "compiled, it gives other results than eager; use compile=False")


def _trains(source: EnvSource, kind: str, steps: int, episodes: int) -> Finding:
    reason = f"{kind} with {observation_size(source.observation_space)} features; "
    if episodes:
        return Finding(True, f"{reason}{episodes} episodes ended in {steps} random steps")
    reason += f"no episode ended in {steps} random steps"
    if source.max_steps is None:
        reason += ", so consider gymnasium.wrappers.TimeLimit: evaluation needs episodes to end"
    return Finding(True, reason)


def _trial_steps(source: EnvSource) -> int:
    """Enough to stop part of the way through a second episode."""
    return min(source.max_steps or LONGEST_TRIAL, LONGEST_TRIAL) + COMPARED_STEPS + 3


def _random_actions(space: spaces.Space, shape: tuple[int, ...], label: str = "") -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _random_actions(part, shape, name) for name, part in space.items()}
    key = random.fold_in(random.key(0), label)
    size, discrete = describe_actions(space)
    return random.randint(key, shape, size) if discrete else random.uniform(key, (*shape, size), -1)


def _play(batch: EnvBatch, actions: Sequence[Any]) -> list[Outcome[Tensor]]:
    return [tree_map(torch.clone, batch.step(action, None)) for action in actions]


def _roll_out(batch: TensorBatch, actions: Any, compile: bool) -> Outcome[Tensor]:
    start = make_call(False)(batch.start, torch.arange(MEMBERS))
    return make_call(compile).scan(batch.step, start, actions)[1]


def _same(a: Any, b: Any) -> bool:
    return all(np.array_equal(x, y) for x, y in zip(leaves(a), leaves(b), strict=True))
