"""Runs a user's module on one member's weights, and finds out beforehand whether that works."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.gradients import stop_gradient
from fnrl.core.ordinary.mode import ordinary_torch
from fnrl.core.torch_private import write_count
from fnrl.core.tree import stack
from fnrl.nets.layers import PureLayers
from fnrl.nets.modes import training, training_of
from fnrl.nets.net import Weights

PREFIX = "module."  # keeps the module's names apart from those that a head adds
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    buffers = {name: x for name, x in module.named_buffers() if x.is_floating_point()}
    return dict(module.named_parameters()) | buffers


def weights_of(module: nn.Module) -> Weights:
    return {PREFIX + name: tensor.detach().clone() for name, tensor in tensors_of(module).items()}


def call_plain(module: nn.Module, weights: Weights, *inputs: Any) -> Any:
    """For a module with no randomness and no state."""
    with ordinary_torch():
        return torch.func.functional_call(module, _unprefixed(module, weights), inputs)


def call_in_mode(module: nn.Module, weights: Weights, *inputs: Any) -> Any:
    """In training mode if `fnrl.nets.modes` says so, and otherwise in evaluation mode."""
    tensors = _unprefixed(module, weights)
    stretch = training_of(weights[PREFIX + name] for name in tensors)
    buffers = {n: weights[PREFIX + n] for n, _ in module.named_buffers() if n in tensors}
    moved = stretch.moved if stretch else {}
    tensors |= {name: stop_gradient(moved.get(x, x)).clone() for name, x in buffers.items()}
    with in_mode(module, bool(stretch)), PureLayers(stretch.next_key if stretch else _no_key):
        out = torch.func.functional_call(module, tensors, inputs)
    moved.update({first: stop_gradient(tensors[name]) for name, first in buffers.items()})
    return out


@contextmanager
def in_mode(module: nn.Module, is_training: bool) -> Iterator[None]:
    """A part that the user put in evaluation mode stays there.

    Afterwards the modes are put back, and so are plain tensors, which a hook may have replaced.
    """
    parts = [
        (part, {n: x for n, x in vars(part).items() if n == "training" or isinstance(x, Tensor)})
        for part in module.modules()
    ]
    for part, _ in parts:
        part.training &= is_training
    try:
        yield
    finally:
        for part, attributes in parts:
            vars(part).update(attributes)


def drop_batch_counts(module: nn.Module) -> None:
    """BatchNorm counts its calls in an integer that all members would share, and never reads it."""
    for part in module.modules():
        if isinstance(part, _BATCH_NORMS) and part.momentum is not None:
            part.num_batches_tracked = None


def refuse_known_layers(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, nn.RNNBase):
            remedy = "use PPO's memory='gru' or 'lstm', or give it a cell such as nn.GRUCell"
            raise _refusal(part, "it keeps memory between steps", remedy)
        if getattr(part, "num_batches_tracked", None) is not None and part.training:
            remedy = "use BatchNorm1d, 2d or 3d with a momentum, or track_running_stats=False"
            raise _refusal(part, "it counts its batches", remedy)


def layer_with_modes(module: nn.Module, x: Tensor) -> str | None:
    """The name of a layer that draws random numbers or moves a buffer on `x`, if there is one."""
    tensors = {name: buffer.clone() for name, buffer in module.named_buffers()}
    # Writes are counted, since a vector that has converged is written but does not change.
    before = {name: (buffer, write_count(buffer)) for name, buffer in tensors.items()}
    drawing = []

    def next_key() -> Tensor:
        drawing.append(running[-1])
        return random.key(0)

    with _running(module) as running, in_mode(module, True), PureLayers(next_key):
        torch.func.functional_call(module, tensors, (x,))
    moving = []
    for name, (given, writes) in before.items():
        if tensors[name] is not given or write_count(given) != writes:
            moving.append(module.get_submodule(name.rpartition(".")[0]))
            if not given.is_floating_point():
                remedy = "make that a floating-point buffer"
                raise _refusal(moving[-1], f"it changes {name!r}", remedy)
    return next((type(part).__name__ for part in drawing + moving), None)


def check_vmap(module: nn.Module, x: Tensor, has_modes: bool) -> None:
    """Refuse the innermost layer that is running when `vmap` fails."""

    def member(is_training: bool, weights: Weights, x: Tensor) -> Any:
        with training(weights if is_training else (), random.key(0)):
            return (call_in_mode if has_modes else call_plain)(module, weights, x)

    for is_training in {False, has_modes}:
        with _running(module) as running:
            try:
                torch.func.vmap(partial(member, is_training))(*stack([(weights_of(module), x)] * 2))
            except (RuntimeError, FnrlError) as error:
                raise _refusal(running[-1], str(error).splitlines()[0]) from error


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


def _unprefixed(module: nn.Module, weights: Weights) -> dict[str, Tensor]:
    return {
        name: weights[PREFIX + name] if tensor.requires_grad else weights[PREFIX + name].detach()
        for name, tensor in tensors_of(module).items()
    }


def _no_key() -> Tensor:
    raise FnrlError("a network may draw random numbers only while self.training is true")


def _refusal(part: nn.Module, reason: str, remedy: str | None = None) -> FnrlError:
    remedy = remedy or (
        "of layers with randomness or state, use Dropout, BatchNorm, spectral_norm, or your own "
        "that call torch.rand_like or torch.randn_like"
    )
    return FnrlError(f"{type(part).__name__} cannot run for an ensemble ({reason}); {remedy}")
