"""Finds out by trial calls what a user's module does, and whether an ensemble can run it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import DispatchMode, storage_id
from fnrl.core.tree import leaves, stack
from fnrl.nets.modes import training
from fnrl.nets.module_calls import Template, refusal, run
from fnrl.nets.module_tensors import held, registered
from fnrl.nets.net import Weights

Build = Callable[[int], nn.Module]
"""From a seed. The template's is 0."""

OTHER_SEEDS = range(1, 5)  # enough to tell nearly all that is drawn; `init` refuses the rest
MORE_SEEDS = range(1, 9)  # for a check that is made once for a run
_START_IN_INIT = "set it in __init__, or follow the data in a buffer while self.training is true"
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Trial(NamedTuple):
    """One call in one mode.

    Attributes:
        steps: each operator with its arguments, after the name of the layer that ran it.
        used, changed: the tensors that it computed with, and those of them that it changed.
        drawing: the layers that drew random numbers.
    """

    steps: list[tuple[str, Any]]
    used: list[str]
    changed: list[str]
    drawing: list[str]


def drop_batch_counts(module: nn.Module) -> None:
    """BatchNorm with a momentum counts its calls, and never reads the count."""
    for part in module.modules():
        if isinstance(part, _BATCH_NORMS) and part.momentum is not None:
            part.num_batches_tracked = None


def refuse_known_layers(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise refusal(part, "it is TorchScript", "pass the module itself, which fnrl compiles")
        if isinstance(part, nn.RNNBase):
            remedy = "use PPO's memory='gru' or 'lstm', or give it a cell such as nn.GRUCell"
            raise refusal(part, "it keeps memory between steps", remedy)
        if getattr(part, "num_batches_tracked", None) is not None and part.training:
            remedy = "use BatchNorm1d, 2d or 3d with a momentum, or track_running_stats=False"
            raise refusal(part, "it counts its batches", remedy)


def tried_template(module: nn.Module, build: Build, x: Tensor) -> Template:
    """That of a module which takes `x`."""
    loose, frozen = _loose(module), [n for n, p in module.named_parameters() if not p.requires_grad]
    evaluating, learning = _trials(module, x)
    used = [name for name in loose if name in evaluating.used + learning.used]
    changed = [name for name in used + frozen if name in evaluating.changed + learning.changed]
    usable = {*used, *_not_of_hooks(module)} - {*changed}  # another input may need the rest
    drawn = _drawn(module, build, [name for name in loose if name in usable])
    constants = (*(name for name in used if name not in changed + drawn),)
    moving = [_layer_of(module, name) for name in learning.changed]
    impure = next(iter(learning.drawing + moving), None)
    moded = impure or _first_difference(evaluating, learning)
    template = Template(module, (*changed, *_ownable(module, drawn)), constants, moded, impure)
    try:
        _check_vmap(template, x)
    except FnrlError:
        if not drawn:
            raise
        _check_vmap(template := template._replace(attributes=(*changed,)), x)  # see `shared_draw`
    return template


def untried_template(module: nn.Module, build: Build) -> Template:
    """That of a module whose inputs are not known. It may do anything."""
    loose, name = _not_of_hooks(module), type(module).__name__
    drawn = _drawn(module, build, loose)
    constants = (*(each for each in loose if each not in drawn),)
    return Template(module, (*_ownable(module, drawn),), constants, name, name)


def shared_draw(template: Template, build: Build, x: Tensor | None) -> str | None:
    """Why members would share what each should have for itself, and the remedy; or None.

    Without an `x` to try it on, any number that differs by seed counts.
    """
    module = build(0)
    tensors, own = held(module), template.tensors(module)
    first = _trials(module, x, own) if x is not None else []
    used = [n for trial in first for n in trial.used] if first else _not_of_hooks(module)
    for name in (name for name in _loose(module) if name in used):
        if _is_view(module, name):
            return f"{name!r} is a view of a parameter or a buffer; take that view in forward"
    steady = [n for n in template.attributes if not any(n in trial.changed for trial in first)]
    for name in differing(template.module, module, steady):
        return (
            f"{name!r} differs between two modules of one seed; draw it in the factory, from the "
            "global generator of torch, NumPy or Python"
        )
    left = [name for name in _loose(module) if name in used and name in tensors.keys() - own.keys()]
    if x is not None and any(map(_first_difference, first, _trials(module, x, own))):
        first = []  # it keeps or draws something in Python as it runs, so its calls tell nothing
    for other in map(build, MORE_SEEDS):
        if names := differing(module, other, left):
            return (
                f"{names[0]!r} differs by seed, but cannot be a member's own; keep it finite, and "
                "neither read its value in Python nor select by it as a mask"
            )
        numbers = _differing_numbers(module, other)
        trials = _trials(other, x, own) if x is not None else []
        if layer := next(filter(None, map(_first_difference, first, trials)), None):
            numbers = [*numbers, f"something in {layer}"]
        if layer or (x is None and numbers):
            return (
                f"{numbers[0]} differs by seed, but only tensors can be a member's own; keep what "
                "is drawn in a tensor that __init__ assigns to self"
            )
    return None


def lost_change(build: Build, x: Tensor) -> str | None:
    """Why a change that a call makes would not reach the member, and the remedy; or None."""

    def after(first_input: Tensor) -> tuple[list[Trial], list[Trial]]:
        """A new module's first calls, and its next ones."""
        module = build(0)
        first = [_trial(module, first_input, is_training, ()) for is_training in (False, True)]
        return first, _trials(module, x, ())

    first, later = after(x)
    for name in first[0].changed + first[1].changed:
        if name not in later[0].changed + later[1].changed:
            return f"only the first call changes {name!r}, and that is a trial; {_START_IN_INIT}"
    for name in (name for name in later[0].changed if name in _loose(build(0))):
        return (
            f"{name!r} changes in evaluation mode too, where changes are not kept; "
            "change it under `if self.training`"
        )
    other = after(torch.linspace(0, 0.9, x.numel()).reshape(x.shape))[1]
    layer = next(filter(None, map(_first_difference, later, other)), None)
    if layer and not any(map(_first_difference, later, after(x)[1])):  # or no two calls are alike
        return f"{layer} keeps something of its first input, which is made up; {_START_IN_INIT}"
    return None


def differing(module: nn.Module, other: nn.Module, names: Iterable[str]) -> list[str]:
    """Those of the tensors `names` that two modules do not hold alike."""
    ours, theirs = held(module), held(other)
    return [n for n in names if n not in theirs or _value(ours[n]) != _value(theirs[n])]


def _differing_numbers(module: nn.Module, other: nn.Module) -> list[str]:
    ours, theirs = (held(each, int | float | np.ndarray | np.number) for each in (module, other))
    alike = (n for n in ours.keys() & theirs.keys() if "_hooks" not in n)
    return sorted(
        repr(n) for n in alike if np.asarray(ours[n]).tobytes() != np.asarray(theirs[n]).tobytes()
    )


def _loose(module: nn.Module) -> list[str]:
    """A name for each tensor that is neither a parameter nor a floating-point buffer."""
    taken = set(registered(module).values())
    return [*{x: name for name, x in reversed(held(module).items()) if x not in taken}.values()]


def _not_of_hooks(module: nn.Module) -> list[str]:
    """Less those that `weight_norm`, `spectral_norm` and pruning work out anew for each call."""
    names = registered(module).keys()
    return [name for name in _loose(module) if not {f"{name}_g", f"{name}_orig"} & names]


def _drawn(module: nn.Module, build: Build, names: list[str]) -> list[str]:
    """Those of the tensors `names` that differ by seed."""
    same = names
    for seed in OTHER_SEEDS:
        if same:
            different = differing(module, build(seed), same)
            same = [name for name in same if name not in different]
    return [name for name in names if name not in same]


def _ownable(module: nn.Module, names: list[str]) -> list[str]:
    tensors = held(module)
    return [name for name in names if tensors[name].isfinite().all() and not _is_view(module, name)]


def _is_view(module: nn.Module, name: str) -> bool:
    return storage_id(held(module)[name]) in map(storage_id, registered(module).values())


def _layer_of(module: nn.Module, name: str) -> str:
    """The class of the innermost layer that holds the tensor `name`."""
    around = (part for path, part in module.named_modules() if name.startswith(path + "."))
    return type([module, *around][-1]).__name__


def _trials(module: nn.Module, x: Tensor, own: Collection[str] | None = None) -> list[Trial]:
    """In evaluation mode and in training mode, once it has made any tensors that it makes late.

    Steps name the tensors that are `own`, by default all, and give the values of others.
    """
    known = len(held(module))
    first = [_trial(module, x, is_training, own) for is_training in (False, True)]
    if len(held(module)) <= known:
        return first
    second = [_trial(module, x, is_training, own) for is_training in (False, True)]
    if second[1].drawing != first[1].drawing:
        raise refusal(module, "it keeps what its first call draws", "draw that in __init__")
    return second


def _trial(module: nn.Module, x: Tensor, is_training: bool, own: Collection[str] | None) -> Trial:
    tensors, drawing = held(module), []
    parameters = {each for each in module.parameters() if each.requires_grad}
    given = {each: each if each in parameters else each.clone() for each in tensors.values()}
    names = {given[each]: name for name, each in tensors.items() if own is None or name in own}

    def next_key() -> Tensor:
        drawing.append(type(running[-1]).__name__)
        return random.key(0)

    watched, x = given.keys() - parameters, x.clone()
    with _running(module) as running, _Steps(names | {x: "input"}, running) as steps:
        try:
            ran = run(module, given, next_key if is_training else None, (x,), watched)
        except FnrlError as error:
            raise refusal(running[-1], str(error)) from error
    steps.note("output", ran.out)
    return Trial(steps.steps, ran.used, ran.changed, drawing)


def _first_difference(one: Trial, other: Trial) -> str | None:
    """The layer in which two calls part ways. Each has its output as its last step."""
    pairs = zip(one.steps, other.steps, strict=False)
    return next((b[0] for a, b in pairs if a[1] != b[1]), None)


class _Steps(DispatchMode):
    """Lists the operators. A tensor is given by its name, the step that made it, or its value."""

    def __init__(self, names: dict[Tensor, Any], running: list[nn.Module]) -> None:
        super().__init__()
        self.steps: list[tuple[str, Any]] = []
        self._names, self._running = names, running

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note(func, (args, kwargs))
        out = func(*args, **(kwargs or {}))
        for place, x in enumerate(leaves(out)):
            if isinstance(x, Tensor):
                self._names.setdefault(x, (len(self.steps), place))
        return out

    def note(self, action: Any, arguments: Any) -> None:
        words = [
            (self._names.get(x) or _value(x)) if isinstance(x, Tensor) else repr(x)
            for x in leaves(arguments)
        ]
        self.steps.append((type(self._running[-1]).__name__, (action, words)))


def _value(x: Tensor) -> Any:
    """Equal for equal tensors, NaN or not."""
    entries = x.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return x.shape, x.dtype, entries.view(torch.uint8).numpy(force=True).tobytes()


def _check_vmap(template: Template, x: Tensor) -> None:
    """Refuse the innermost layer that is running when `vmap` fails."""

    def member(is_training: bool, weights: Weights, x: Tensor) -> Any:
        with training(weights if is_training else (), random.key(0)):
            return template(weights, x)

    for is_training in {False, bool(template.moded_layer)}:
        two = stack([(template.weights(template.module), x)] * 2)
        with _running(template.module) as running:
            try:
                torch.func.vmap(partial(member, is_training))(*two)
            except RuntimeError as error:
                raise refusal(running[-1], str(error).splitlines()[0]) from error


@contextmanager
def _running(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The layers that are running, from the outermost in."""
    running = [module]

    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as hooks:
        for part in module.modules():
            enter = part.register_forward_pre_hook(lambda it, _: running.append(it), prepend=True)
            hooks.enter_context(enter)
            hooks.enter_context(part.register_forward_hook(leave))
        yield running
