"""Runs the functions of `diagnose` at each log, beside training: it only reads the loop state."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.diagnostics import Diagnostic, norms
from fnrl.core import random
from fnrl.core.call import Call, Masked
from fnrl.core.errors import FnrlError, unknown
from fnrl.core.losses import Metrics
from fnrl.core.ordinary.draws import drawing_from
from fnrl.core.tree import Static, take, tree_map
from fnrl.core.user_code import is_fnrls
from fnrl.data.frames import with_flat_observations
from fnrl.data.transition import Transition
from fnrl.engine.faults import Ledger, is_error, problem_of
from fnrl.engine.precision import current_precision, phases_in
from fnrl.nets.net import nets_in
from fnrl.optim.learner import named_learners
from fnrl.training.diagnosed_views import View, network_name, views
from fnrl.training.gradient_norms import gradient_norms
from fnrl.training.loop_state import LoopState
from fnrl.training.loops.base import Learned, Loop
from fnrl.training.loops.on_policy import OnPolicyLoop
from fnrl.training.loops.replay import ReplayLoop, as_rows

INPUTS = ("nets", "batch", "key")
MOST_ROWS = 1024  # of a rollout, for an algorithm that has no `batch_size`


@dataclass(frozen=True, eq=False)
class Measures:
    algo: Algorithm
    functions: tuple[Diagnostic, ...]

    def diagnose(
        self, nothing: tuple[()], state: Any, batch: Any, key: Tensor
    ) -> tuple[tuple[()], Metrics]:
        """The phase. Each function gets copies, so that nothing which it writes to is kept."""
        found: Metrics = {}
        key = random.fold_in(key, "functions")
        for function in self.functions:
            for view in views(self.algo, *tree_map(torch.clone, (state, batch)), key):
                metrics = _measured(function, view, state.settings, key)
                for name in found.keys() & metrics.keys():
                    raise FnrlError(f"two functions of diagnose give {name!r}; rename one")
                found |= metrics
        return (), found


def _measured(function: Diagnostic, view: View, settings: Metrics, key: Tensor) -> Metrics:
    """Each is `[]`: the mean of the entries that are not NaN, as an update's metric becomes."""
    label = getattr(function, "__name__", "the function")
    taken = {}
    for name in settings_asked_by(function):
        if name not in settings:
            lacking = unknown("swept setting", name, settings)
            raise FnrlError(f"{label} takes (nets, batch, key), and then only settings: {lacking}")
        taken[name] = settings[name].clone()
    with drawing_from(key, "diagnose"):
        result = function(view.nets, view.batch, key.clone(), **taken)
    if not isinstance(result, Mapping) or not result:
        got = "an empty one" if isinstance(result, Mapping) else f"a {type(result).__name__}"
        raise FnrlError(f'{label} must return a dict such as {{"name": tensor}}; got {got}')
    metrics, dtype = {}, torch.get_default_dtype()
    for name, x in result.items():
        if not (isinstance(name, str) and name and isinstance(x, Tensor | Real)):
            raise FnrlError(
                f"{label} must return tensors or numbers, under names that are text; got a "
                f"{type(x).__name__} under {name!r:.80}"
            )
        x = x.detach().to(dtype) if isinstance(x, Tensor) else key.new_full((), x, dtype=dtype)
        mean = x.flatten().nanmean()
        is_ready = view.is_ready
        metrics[view.prefix + name] = mean if is_ready is None else mean.where(is_ready, torch.nan)
    return metrics


def settings_asked_by(function: Diagnostic) -> list[str]:
    """Its parameters after the three inputs that have no default."""
    signature = inspect.signature(function)
    given = signature.bind_partial(*INPUTS).arguments
    later = (x for name, x in signature.parameters.items() if name not in given)
    named = (x for x in later if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY))
    return [x.name for x in named if x.default is x.empty]


def some_rows(rollout: Any, estimates: Metrics, frames: Any, key: Tensor, size: Static[int]) -> Any:
    """`[size]` different rows of a `[T, E]` rollout, or of each task's."""
    if isinstance(rollout, dict):
        return {task: some_rows(each, {}, (), key, size) for task, each in rollout.items()}
    rows: Transition = as_rows(rollout._replace(extras=rollout.extras | estimates))
    order = random.permutations(random.fold_in(key, "diagnose"), 1, len(rows.reward))
    return with_flat_observations(take(rows, order[0, : size.value]), frames)


def keep_rows(before: Any, *arguments: Any) -> tuple[Any, tuple[()]]:
    return some_rows(*arguments), ()


def keep_copy(before: Any, tree: Any) -> tuple[Any, tuple[()]]:
    return tree_map(torch.clone, tree), ()


class Diagnosis:
    """Its random stream is its own, and follows from a member's seed and the step."""

    def __init__(self, functions: Sequence[Diagnostic], loop: Loop[Any], call: Call) -> None:
        self.measures, self._loop, self._call = Measures(loop.algo, (*functions,)), loop, call
        self._rows: Any = None  # of the latest rollout. Recordings write to these very tensors.
        self._ledger, self._warned = Ledger(call), set[str]()
        self._repeats = norms in functions and not is_fnrls(type(loop.algo).run_update)
        self._update: Any = None  # the state, batch and noise for the update that it repeats
        self._logged, self._precision = set[str](), current_precision()

    def watching(self, learn: Callable[..., Any]) -> Callable[..., Any]:
        """A stage's `learn`. On-policy it also keeps a batch, since a rollout does not last."""
        if isinstance(self._loop, OnPolicyLoop):
            learn = partial(learn, before_update=self._keep)

        def watched(*arguments: Any) -> Learned:
            loop, logs = learn(*arguments)
            self._logged.update(*logs)
            self._precision = current_precision()
            return loop, logs

        return watched

    def arguments(self, loop: LoopState, keys: Tensor, decisions: int) -> Any:
        """The state, a batch and a key; or None if nothing has been learned yet."""
        keys = random.fold_in(random.fold_in(keys, "diagnose"), decisions)
        if not isinstance(self._loop, ReplayLoop):
            return None if self._rows is None else (loop.state, self._rows, keys)
        if decisions <= self._loop.algo.learning_starts:
            return None
        own = loop._replace(sampling=keys.clone())
        _, batch, noise = self._loop.draw(self._call, own, loop.alive)
        self._update = loop.state, batch, noise
        return loop.state, batch, keys

    def unlogged_norms(self, loop: LoopState) -> Metrics:
        """After `arguments`: those of the gradients that the user's own update does not report."""
        names = {}
        for path, learner in named_learners(loop.state).items() if self._repeats else ():
            name, whole = (network_name(loop.state, x) for x in (path, path.partition(".")[0]))
            is_logged = self._logged & {f"{name}_grad_norm", f"{whole}_grad_norm"}
            if nets_in(learner.params) and not is_logged:
                names[path] = f"{name}_grad_norm"
        if not names:
            return {}
        call = Masked(self._call, loop.alive)
        with phases_in(self._precision):
            return gradient_norms(self._loop.algo, call, names, *self._update)

    def measure(self, loop: LoopState, keys: Tensor, decisions: int) -> Metrics:
        """`[members]` each. A member that is frozen, or that fails a check here, gets NaN."""
        with self._ledger.open():
            if (arguments := self.arguments(loop, keys, decisions)) is None:
                return {}
            _, metrics = self._call.step(self.measures.diagnose, (), *arguments, where=loop.alive)
            metrics = self.unlogged_norms(loop) | metrics
        if (codes := self._ledger.codes) is None:
            return {name: x.to(torch.float32, copy=True) for name, x in metrics.items()}
        failed = codes != 0
        errors = codes[is_error(codes, failed)]
        for problem in {problem_of(code, self._ledger.problems) for code in errors} - self._warned:
            self._warned.add(problem)
            message = f"{problem}; so diagnose gives that member NaN, and training goes on"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        codes.zero_()
        return {name: x.float().masked_fill(failed, torch.nan) for name, x in metrics.items()}

    def _keep(self, call: Call, loop: LoopState, rollout: Any, batch: Any, noise: Any) -> None:
        assert isinstance(self._loop, OnPolicyLoop)
        if self._repeats:
            update = loop.state, batch, noise
            kept = self._update or tree_map(torch.clone, update)
            self._update, _ = call.step(keep_copy, kept, update)
        size = Static(getattr(self._loop.algo, "batch_size", None) or MOST_ROWS)
        given = rollout, self._loop.estimates(call, loop, batch), loop.frames, loop.sampling, size
        if self._rows is None:
            self._rows = call(some_rows, *given)
        else:
            self._rows, _ = call.step(keep_rows, self._rows, *given)
