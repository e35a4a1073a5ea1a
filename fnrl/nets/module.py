"""A user's `nn.Module` as an architecture, through `torch.func.functional_call`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fnrl.core.errors import FnrlError
from fnrl.core.tree import stack
from fnrl.nets.net import Weights

ModuleFactory = Callable[[int, int], nn.Module]
PREFIX = "module."  # keeps the module's names apart from those that a head adds


@dataclass(frozen=True)
class FromModule:
    """`factory(inputs, outputs)` builds a feed-forward module from `[B, inputs]` to `[B, outputs]`.

    It is called for each member, with torch's generator seeded from that member's key and then
    put back. Frozen parameters and floating-point buffers belong to the member too.
    """

    factory: ModuleFactory
    inputs: int
    outputs: int

    def init(self, key: Tensor) -> Weights:
        _ = self._template
        return _weights(self._build(int(key)))

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        out = _call(self._template, weights, x.reshape(-1, self.inputs))
        return out.reshape(*x.shape[:-1], self.outputs)

    def trainable(self, weights: Weights) -> Weights:
        """`weights` without the frozen parameters and the buffers."""
        names = (PREFIX + name for name, x in _tensors(self._template).items() if x.requires_grad)
        return {name: weights[name] for name in names}

    def _build(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = self.factory(self.inputs, self.outputs)
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise FnrlError(
                "a network must be a function of (inputs, outputs) that builds an nn.Module with "
                f"parameters; got {type(module).__name__}"
            )
        return module

    @cached_property
    def _template(self) -> nn.Module:
        """One module that lends its code to every member, once it is known to work under vmap."""
        module = self._build(0)
        running = [module]
        hooks = [
            part.register_forward_pre_hook(lambda part, _: running.append(part))
            for part in module.modules()
        ]
        for part in module.modules():
            if isinstance(part, nn.RNNBase) or getattr(part, "track_running_stats", False):
                raise _refusal(part, "it keeps state between calls")
        try:
            out = torch.func.vmap(lambda weights, x: _call(module, weights, x))(
                stack([_weights(module)] * 2), torch.zeros(2, 3, self.inputs)
            )
        except RuntimeError as error:
            raise _refusal(running[-1], str(error).splitlines()[0]) from error
        for hook in hooks:
            hook.remove()
        if out.shape[1:] != (3, self.outputs):
            raise FnrlError(
                f"the network {type(module).__name__} must map [3, {self.inputs}] to "
                f"[3, {self.outputs}]; it gave {list(out.shape[1:])}"
            )
        return module


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    buffers = {
        name: buffer for name, buffer in module.named_buffers() if buffer.is_floating_point()
    }
    return dict(module.named_parameters()) | buffers


def _weights(module: nn.Module) -> Weights:
    return {PREFIX + name: tensor.detach().clone() for name, tensor in _tensors(module).items()}


def _call(module: nn.Module, weights: Weights, x: Tensor) -> Tensor:
    own = {
        name: weights[PREFIX + name] if tensor.requires_grad else weights[PREFIX + name].detach()
        for name, tensor in _tensors(module).items()
    }
    return torch.func.functional_call(module, own, (x,))


def _refusal(part: nn.Module, reason: str) -> FnrlError:
    return FnrlError(
        f"{type(part).__name__} cannot run for an ensemble ({reason}); use feed-forward layers "
        "with no randomness or running statistics, such as LayerNorm"
    )
