"""`check_algorithm`: what the engine and the loops assume of every update."""

from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.core.tree import named_leaves, select, stack, take, tree_map
from fnrl.data.transition import Transition
from fnrl.engine.reproducible import reproducible
from fnrl.testing.examples import Inputs, example_inputs, suitable_envs
from fnrl.training.ensemble import ensemble
from fnrl.training.sources import resolve_sources

TOLERANCE = 1e-6  # between ways of running; their sums differ in order


def check_algorithm(algo: Algorithm, env: Any = None, *, compile: bool | str = True) -> None:
    """Raise an `AssertionError` that names the first promise that `algo.update` breaks.

    The update must change no input and use no global randomness; keep the state's shapes, and
    keep it finite; read swept settings from the state; ignore the next observation of a
    terminated step; give the same result eagerly, vmapped and compiled; and be unaffected by
    other members. Everything runs in float64.

    Args:
        algo: small settings make the check quick.
        env: gives the spaces, as `fnrl.train` takes it. By default, small continuous and
            discrete ones are both tried. Data always come from the algorithm's own `act`.
        compile: False leaves out the compiled run.
    """
    with reproducible("float64"):
        for sources in suitable_envs(algo) if env is None else [resolve_sources(env)]:
            members = example_inputs(algo, sources, members=2)
            results = [_check_pure(algo, inputs) for inputs in members]
            _check_state(members[0].state, results[0][0])
            _check_swept_settings(algo, members[0], results[0])
            _check_termination(algo, members[0])
            _check_ensemble(algo, members, results, compile=False)
            if compile:
                _check_ensemble(algo, members, results, compile)


def _check_pure(algo: Algorithm, inputs: Inputs) -> Any:
    copy, generator = tree_map(torch.clone, inputs), torch.get_rng_state()
    result = algo.update(*copy)
    _require_same("the update changes its input", copy, inputs)
    if not torch.equal(generator, torch.get_rng_state()):
        raise AssertionError("the update draws from torch's generator; use `update_noise`")
    _require_same("two equal calls differ", _named(algo.update(*copy)), _named(result))
    return result


def _check_state(before: Any, after: Any) -> None:
    _require_alike("the update changes the state's form", after, before)
    for path, leaf in named_leaves(after).items():
        if not leaf.isfinite().all():
            raise AssertionError(f"the update leaves {path} not finite")


def _check_swept_settings(algo: Algorithm, inputs: Inputs, result: Any) -> None:
    for name, value in algo.swept_settings().items():
        try:
            other = algo.replace(**{name: 0.7 * value or 0.1})
        except FnrlError:
            continue
        fault = f"the update reads the swept setting {name!r} from self, not from state.settings"
        _require_same(fault, _named(other.update(*inputs)), _named(result))


def _check_termination(algo: Algorithm, inputs: Inputs) -> None:
    def update(shift: float) -> dict[str, Any]:
        def terminate(part: Any) -> Any:
            if not isinstance(part, Transition):
                return part
            row = torch.arange(part.reward.numel()).reshape(part.reward.shape)
            ends = part.terminated | (row % 2 == 0)
            next_obs = select(ends, part.next_obs + shift, part.next_obs)
            return part._replace(terminated=ends, next_obs=next_obs)

        batch = tree_map(terminate, inputs.batch, is_leaf=lambda x: isinstance(x, Transition))
        return _named(algo.update(inputs.state, batch, inputs.noise))

    _require_same("a terminated step's next observation is used", update(0.25), update(0.0))


def _check_ensemble(
    algo: Algorithm, members: list[Inputs], results: list[Any], compile: bool | str
) -> None:
    way = "compiled" if compile else "vmapped"
    update, inputs = ensemble(algo, compile=compile), stack(members)
    together = _named(update(*inputs))
    _require_same(f"the {way} update changes its input", inputs, stack(members))
    _require_same(f"{way} and eager differ", together, _named(stack(results)), TOLERANCE)
    broken = tree_map(lambda x: x * torch.nan if x.is_floating_point() else x, members[1])
    beside_nan = _named(update(*stack([members[0], broken])))
    _require_same(f"a {way} member depends on another", take(beside_nan, 0), take(together, 0))


def _named(result: tuple[Any, Any]) -> dict[str, Any]:
    state, metrics = result
    return {"state": state, "metrics": metrics}


def _require_alike(fault: str, actual: Any, expected: Any) -> None:
    def forms(tree: Any) -> dict[str, str]:
        return {
            path: f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            for path, x in named_leaves(tree).items()
        }

    got, wanted = forms(actual), forms(expected)
    for path in got | wanted:
        if got.get(path) != wanted.get(path):
            raise AssertionError(f"{fault}: {path} is {got.get(path)}, not {wanted.get(path)}")


def _require_same(fault: str, actual: Any, expected: Any, tolerance: float = 0.0) -> None:
    _require_alike(fault, actual, expected)
    wanted = named_leaves(expected)
    for path, value in named_leaves(actual).items():
        if not torch.allclose(value, wanted[path], tolerance, tolerance, equal_nan=True):
            gap = (value.double() - wanted[path].double()).abs().max()
            raise AssertionError(f"{fault}: {path} is off by {gap:.3g}")
