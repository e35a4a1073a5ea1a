"""A tensor environment plays the same key twice, and one step over and over."""

import time
from collections.abc import Callable
from typing import Any

import torch

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.holders import Change
from fnrl.core.reachable import Reachable, line_of_change
from fnrl.core.tree import leaves, take, tree_map
from fnrl.core.user_code import is_fnrls
from fnrl.envs.codecs import action_decoder, given_dtypes
from fnrl.envs.driver import EagerBatch
from fnrl.envs.gymnasium.maker import failure
from fnrl.envs.soundness.findings import Finding, Findings, flaw
from fnrl.envs.soundness.plays import MOST_STEPS, PLAY_SECONDS, Play, Trace, same
from fnrl.envs.soundness.trial import EnvTrial, Subject
from fnrl.envs.tensor.env import TensorBatch, TensorEnv

MOST_NAMED = 3
STEPS = 12  # each takes milliseconds under vmap
_REMEDY = "keep all state in `state`, and draw only from `key`, by fnrl.random"
_DIFFERS = "the same state, action and key gave different results"


def impure(cause: str = _DIFFERS) -> Finding:
    why = f"it is not pure: {cause}, and compiled code would freeze whatever changes"
    return flaw(f"{why}; {_REMEDY}")


class TensorTrial(EnvTrial[Play]):
    sound = Findings(
        Finding(True, "the same key gave the same results"), Finding(True, "each has its own state")
    )

    def __init__(self, env: TensorEnv, subject: Subject) -> None:
        super().__init__(subject)
        self._env = env

    def run(self, to_an_end: bool = False) -> Findings:
        try:
            return super().run()
        except FnrlError as error:
            raise FnrlError(f"{self.subject.name}: {error}") from error
        except Exception as error:
            if "vmap: called random operation" in str(error):
                why = f"it draws from a generator of torch's; {_REMEDY}"
                raise FnrlError(f"{self.subject.name}: {why}") from error
            raise failure(f"in a trial of {self.subject.name} under vmap", error) from error

    def open(self) -> Play:
        self._envs = EagerBatch(TensorBatch(self._env, 2))
        obs = self._env.observe(take(self._envs.state.state, 0))
        self.dtypes = given_dtypes(self._env.observation_space, obs)
        return Play(self._envs, self.policy)

    def play_first(self, to_an_end: bool) -> Trace:
        return self.first.played(STEPS)

    def repeats(self) -> bool:
        last_state, again = self._envs.state, self.open()
        action = take(self.policy.act(self._envs.state.obs), 0)
        is_same = same(again.played(STEPS), self.expected) and _same(last_state, self._envs.state)
        self._action = action_decoder(self.policy.space)(action)
        is_same = is_same and _step_repeats(self._env, self._action)
        return is_same and not self._lines(Reachable.draws, "")  # a rare one changes no result here

    def diagnose(self) -> Findings:
        if draws := self._lines(Reachable.draws, "draws from"):
            return Findings(impure(draws))
        changes = self._lines(Reachable.changes, "changes")
        return Findings(impure(f"{_DIFFERS} ({changes})" if changes else _DIFFERS))

    def _lines(self, changes_of: Callable[[Reachable], list[Change]], verb: str) -> str:
        """Those of the user's that make such changes each time."""
        env, key = self._env, random.key(0)

        def play() -> None:
            env.observe(env.step(env.reset(key), self._action, key)[0])

        if is_fnrls(type(env)):
            return ""
        play()
        before = Reachable(env)
        play()
        found = []
        for change in changes_of(before)[:MOST_NAMED]:
            before.restore()
            if line := line_of_change(change, play).removesuffix(": "):
                found.append(f"{line} {verb} {change.name}")
        return " and ".join(found)


def _step_repeats(env: TensorEnv, action: Any) -> bool:
    """With no reset between, since that would hide a clock which is kept on `self`."""
    state = env.reset(random.key(0))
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
