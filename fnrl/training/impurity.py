"""Refuses before training what the engine would refuse, or do slowly, once a phase came to run."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core import random
from fnrl.core.call import Carry, Out, Step
from fnrl.core.tree import flatten, stack
from fnrl.core.user_code import is_fnrls
from fnrl.engine.phase import Mode, Phase
from fnrl.engine.purity import IN_THE_STATE, Guard, Impure
from fnrl.envs.codecs import random_action
from fnrl.envs.generators import generators_kept
from fnrl.envs.tensor.env import TensorBatch
from fnrl.training.dry_run import made_up, rehearse
from fnrl.training.influence import Influence, Rehearsal
from fnrl.training.sources import Sources, by_task
from fnrl.training.trainer import Trainer

ROUNDS = 3  # one to compile a phase, and two to see that a change is not the only one


def refuse_impure(algo: Algorithm, env: Sources, is_compiled: bool) -> None:
    """Uncompiled code keeps Python state as Python does, so only its draws are refused."""
    call = _Guarded(is_compiled)
    with (
        _only_impurity(),
        made_up(algo, env) as (algo, env),
        closing(Trainer([algo], [0], env, call)) as trainer,
    ):
        for _ in range(ROUNDS if is_compiled else 1):
            rehearse(trainer, call)


def refuse_impure_envs(envs: Mapping[str, Sources]) -> None:
    """For compiled code. A tensor environment's trial cannot show what comes after many steps."""
    sources = [source for env in envs.values() for source in by_task(env).values()]
    for source in (*sources, *(source.eval_env for source in sources if source.eval_env)):
        if (env := source.tensor) and not is_fnrls(type(env)):
            with _only_impurity(), generators_kept():
                batch, key = TensorBatch(env, 2), random.key(0)
                inputs = batch.start(key), random_action(env.action_space, (2,), key)
                _Guarded(is_compiled=True).step(batch.step, *stack([inputs]))


@contextmanager
def _only_impurity() -> Iterator[None]:
    """Another error may come of the made-up data. The engine asks again with the real ones."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Impure):
            raise


class _Guarded(Rehearsal):
    def __init__(self, is_compiled: bool) -> None:
        super().__init__(Influence({}), ())
        self._is_compiled, self._renewals = is_compiled, Counter[Hashable]()
        self._guards: dict[Hashable, Guard | None] = {}

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        guard = self._checked(phase, "call", (None, None, args))
        result = super().__call__(phase, *args)
        if guard:
            guard.settle()
        return result

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Tensor | None = None
    ) -> tuple[Carry, Out]:
        guard = self._checked(phase, "step", (carry, None, args))
        result = super().step(phase, carry, *args, where=where)
        if guard:
            guard.settle()
        return result

    def _checked(self, function: Callable[..., Any], mode: Mode, tree: Any) -> Guard | None:
        inputs, structure = flatten(tree)
        phase, key = Phase(function, mode, structure), (function, structure, *map(_form, inputs))
        guard = self._guards.get(key)
        if guard and self._is_compiled and guard.has_changed() and (cause := guard.follows(inputs)):
            self._renewals[key] += 1
            if self._renewals[key] == ROUNDS - 1:
                raise Impure(
                    f"{cause} changes at each update, outside {phase.name}, which reads it and "
                    f"would have to be compiled again each time; {IN_THE_STATE}"
                )
            del self._guards[key]
        if key not in self._guards:
            self._guards[key] = guard = Guard.of(phase, inputs)
            if guard:
                guard.refuse_impurity(inputs, only_draws=not self._is_compiled)
        return guard


def _form(x: Tensor) -> Hashable:
    return x.shape, x.dtype
