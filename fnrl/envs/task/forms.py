"""The forms of an environment whose wrappers shape it: one that trains, and one that is scored."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from fnrl.core.errors import FnrlError
from fnrl.envs.gymnasium.vectors import remake_each
from fnrl.envs.task.atari import pool_options, read_pool, with_lives_exposed
from fnrl.envs.task.ledger import Ledger
from fnrl.envs.task.normalizers import running, take_over
from fnrl.envs.task.single import ScoredTask, TrainedTask
from fnrl.envs.task.stack import Stack, bypass, is_a, may_change_returns
from fnrl.envs.task.vector import ScoredVector, TrainedVector

# A trial is of the form that trains, less the statistics of `NormalizeReward`.
Form = Literal["trained", "tried", "scored"]


class Wrapping(NamedTuple):
    """What an environment's wrappers ask of fnrl.

    Attributes:
        shaping: the names of what shapes rewards or endings for training alone.
        normalizes: the algorithm's settings that stand in for wrappers which are switched off.
        clips_actions: whether one of them hides the bounds of the action space.
        is_marked: whether one marks the task.
        inside: for a `SyncVectorEnv` or an `AsyncVectorEnv`, the same of its environments.
    """

    shaping: tuple[str, ...] = ()
    normalizes: tuple[str, ...] = ()
    clips_actions: bool = False
    is_marked: bool = False
    inside: "Wrapping | None" = None

    @property
    def is_plain(self) -> bool:
        return not (self.shaping or self.normalizes or self.clips_actions)

    def factory(self, make: Callable[..., Any], form: Form) -> Callable[..., Any]:
        """`make`, for that form."""
        return make if self.is_plain else partial(_make_form, make, self, form)


def read_wrapping(env: Any) -> Wrapping:
    """If the result is not plain, `env` has been changed, and serves only to be closed."""
    base, inside = env.unwrapped, None
    if isinstance(base, SyncVectorEnv):
        inside = read_wrapping(base.envs[0])
    elif isinstance(base, AsyncVectorEnv):
        with closing(base.env_fns[0]()) as one:
            inside = read_wrapping(one)
    below = inside or Wrapping()
    stack = Stack.of(with_lives_exposed(env), below.is_marked)
    for wrapper in stack.layers[1 : stack.top + 1] if below.shaping else ():
        if may_change_returns(wrapper) and not stack.is_shaper(wrapper):
            raise FnrlError(
                f"fnrl cannot tell the task's return through {type(wrapper).__name__}, since it "
                f"gets rewards that {below.shaping[0]} has shaped; wrap each sub-environment "
                "instead, or mark the task there with RecordEpisodeStatistics"
            )
    return Wrapping(
        shaping=tuple(dict.fromkeys([*below.shaping, *pool_options(env), *stack.shaping()])),
        normalizes=tuple(sorted(take_over(stack, bool(below.normalizes)))),
        clips_actions=below.clips_actions or any(is_a(x, "ClipAction") for x in stack.layers),
        is_marked=stack.mark is not None,
        inside=inside,
    )


def _make_form(make: Callable[..., Any], wrapping: Wrapping, form: Form, *args: Any) -> Any:
    env, below = make(*args), wrapping.inside or Wrapping()
    if not below.is_plain:
        remake_each(env, lambda _, make: below.factory(make, form))
    stack = Stack.of(env := with_lives_exposed(env), below.is_marked)
    take_over(stack, bool(below.normalizes))
    skipped = {"scored": stack.reward_shapers, "tried": running(stack.layers, "NormalizeReward")}
    for wrapper in skipped.get(form, ()):
        bypass(wrapper)
    if not wrapping.shaping:
        return env
    if is_a(env, "DictInfoToList"):  # nobody but fnrl reads its info
        bypass(env, in_reset_too=True)
    if isinstance(env, VectorEnv):
        return _vector_form(stack, form, is_counted=bool(below.shaping))
    return (ScoredTask if form == "scored" else TrainedTask)(stack)


def _vector_form(stack: Stack, form: Form, is_counted: bool) -> VectorEnv:
    """`is_counted`: its environments report the task's episodes themselves."""
    env = stack.layers[-1]
    if is_counted and form != "scored":
        return env
    if pool_options(env):
        return (ScoredVector if form == "scored" else TrainedVector)(env, read_pool)
    ledger = Ledger(stack)
    if form == "scored":
        return ScoredVector(env, lambda _: ledger.read())
    return TrainedVector(env, lambda _: ledger.read(), ledger.taps[0].layer)
