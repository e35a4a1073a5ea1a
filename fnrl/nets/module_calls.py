"""Runs a user's module on one member's weights, in training mode or in evaluation mode."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from fnrl.core.errors import FnrlError
from fnrl.core.gradients import stop_gradient
from fnrl.core.ordinary.draws import NextKey
from fnrl.core.torch_private import gradient_hooks, write_count
from fnrl.nets.layers import PureLayers
from fnrl.nets.modes import training_of
from fnrl.nets.module_modes import in_mode
from fnrl.nets.module_tensors import Uses, held, registered, swap
from fnrl.nets.net import Weights

PREFIX = "module."  # keeps the module's names apart from those that a head adds


class Template(NamedTuple):
    """One module that lends its code to every member.

    Attributes:
        attributes: the tensors that belong to the member as its floating-point buffers do.
        constants: those that it computes with, and that all members share.
        moded_layer: the name of a layer that does something else in training mode.
        impure_layer: that of one which draws random numbers or changes a tensor.
    """

    module: nn.Module
    attributes: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    moded_layer: str | None = None
    impure_layer: str | None = None

    def tensors(self, module: nn.Module) -> dict[str, Tensor]:
        """The member's own, in this module or in another from its factory."""
        every = held(module) if self.attributes else {}
        return registered(module) | {name: every[name] for name in self.attributes if name in every}

    def weights(self, module: nn.Module) -> Weights:
        return {PREFIX + name: x.detach().clone() for name, x in self.tensors(module).items()}

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        """In training mode if `fnrl.nets.modes` says so, and otherwise in evaluation mode."""
        likes, parameters = self.tensors(self.module), dict(self.module.named_parameters())
        own = {like: weights[PREFIX + name] for name, like in likes.items()}
        if stretch := training_of(own.values()):
            _copy_hooks(own)
        moved, steady = stretch.moved if stretch else {}, parameters.keys() - self.attributes
        buffers = {like: own[like] for name, like in likes.items() if name not in steady}
        given = {like: x if like.requires_grad else x.detach() for like, x in own.items()}
        given |= {like: stop_gradient(moved.get(x, x)).clone() for like, x in buffers.items()}
        ran = run(self.module, given, stretch.next_key if stretch else None, inputs)
        for name in ran.changed:
            remedy = "give it a first value in __init__, with register_buffer"
            raise refusal(self.module, f"it changes {name!r}", remedy)
        last = dict(given)
        for name, like in ran.before.items():
            if like in buffers and ran.after.get(name) is not given[like]:
                last[like] = _kept_in_form(self.module, name, like, ran.after.get(name))
        moved.update({x: stop_gradient(last[like]) for like, x in buffers.items()})
        return ran.out


def _copy_hooks(own: Mapping[Tensor, Tensor]) -> None:
    """Once, since a parameter's hook sees the sum of its gradients from all calls."""
    for like, x in own.items():
        if gradient_hooks(like) and x.requires_grad and not gradient_hooks(x):
            for hook in gradient_hooks(like):
                x.register_hook(hook)


class Ran(NamedTuple):
    """A call's result, and the module's tensors before and after it.

    Attributes:
        used: the watched tensors that it computed with.
        changed: those of them that it also wrote to or replaced.
    """

    out: Any
    before: dict[str, Tensor]
    after: dict[str, Tensor]
    used: list[str]
    changed: list[str]


def run(
    module: nn.Module,
    given: Mapping[Tensor, Tensor],
    next_key: NextKey | None,
    inputs: Any,
    watched: Collection[Tensor] = (),
) -> Ran:
    """Call `module` with the `given` tensors in the place of its own, which are then put back.

    With a `next_key` it is in training mode. Those not given are watched, as are the `watched`.
    """
    before = swap(module, lambda _, x: given.get(x, x))
    seen = {n: given.get(x, x) for n, x in before.items() if x not in given or x in watched}
    # Writes are counted, since a vector that has converged is written but does not change.
    uses, writes = Uses(seen.values()), {name: write_count(x) for name, x in seen.items()}
    try:
        with (
            PureLayers(next_key or _no_key),
            uses if seen else nullcontext(),
            in_mode(module, next_key is not None),
        ):
            out = module(*inputs)
    finally:
        after = swap(module, lambda name, x: before.get(name, x))
    used = [name for name, x in seen.items() if x in uses.used]
    changed = [
        name
        for name in used
        if write_count(seen[name]) != writes[name]
        or uses.origins.get(after.get(name)) is not seen[name]  # type: ignore[arg-type]
    ]
    return Ran(out, before, after, used, changed)


def _kept_in_form(module: nn.Module, name: str, like: Tensor, last: Tensor | None) -> Tensor:
    is_real = like.is_floating_point()
    if last is None or last.shape != like.shape or last.is_floating_point() != is_real:
        new = "nothing" if last is None else f"{last.dtype} {[*last.shape]}"
        reason = f"it changes {name!r} from {like.dtype} {[*like.shape]} to {new}"
        raise refusal(module, reason, "start it with the shape and the dtype that it will have")
    return last.to(like.dtype)


def _no_key() -> Tensor:
    raise FnrlError("a network may draw random numbers only while self.training is true")


def refusal(part: nn.Module, reason: str, remedy: str | None = None) -> FnrlError:
    remedy = remedy or (
        "of layers with randomness or state, use Dropout, BatchNorm, spectral_norm, or your own "
        "that call torch.rand_like or torch.randn_like"
    )
    return FnrlError(f"{type(part).__name__} cannot run for an ensemble ({reason}); {remedy}")
