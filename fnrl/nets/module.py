"""A user's `nn.Module` as an architecture, through `torch.func.functional_call`."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import one_line
from fnrl.core.tree import stack
from fnrl.nets.net import Net, Weights, named_nets

ModuleFactory = Callable[[int, int], nn.Module]
PREFIX = "module."  # keeps the module's names apart from those that a head adds
NEEDS_FACTORY = "a network must be a function of (inputs, outputs) that builds an nn.Module"
TRIAL_ROWS = 3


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
        template, module = self._template, self._build(int(key))
        for name, buffer in module.named_buffers():
            if not buffer.is_floating_point() and not buffer.equal(template.get_buffer(name)):
                raise FnrlError(
                    f"the network's buffer {name!r} differs by member, but only floating-point "
                    "buffers can; make it one"
                )
        for name, tensor in _tensors(module).items():
            if not tensor.isfinite().all():
                raise FnrlError(
                    f"the network's {name!r} is not finite, which would count as divergence; "
                    "use a large number in place of infinity"
                )
        return _weights(module)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.inputs).clone()  # a module may overwrite its input
        return _call(self._template, weights, rows).reshape(*x.shape[:-1], self.outputs)

    def fixed_names(self) -> set[str]:
        """Those of the frozen parameters and the buffers."""
        return {
            PREFIX + name for name, x in _tensors(self._template).items() if not x.requires_grad
        }

    def _build(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = self.factory(self.inputs, self.outputs)
            if not isinstance(module, nn.Module) or not list(module.parameters()):
                raise FnrlError(f"{NEEDS_FACTORY} with parameters; got {type(module).__name__}")
            if any(map(nn.parameter.is_lazy, module.parameters())):
                self._run_alone(module)
        return module

    def _run_alone(self, module: nn.Module) -> None:
        """Check a plain call, which also gives lazy layers their weights."""
        name, rows = type(module).__name__, [TRIAL_ROWS, self.inputs]
        try:
            out = module(torch.zeros(rows))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise FnrlError(
                f"the network {name} fails on an input of {rows} ({one_line(error):.200}); "
                "it gets flat rows of `inputs` floats"
            ) from error
        if not isinstance(out, Tensor) or out.shape != (TRIAL_ROWS, self.outputs):
            got = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise FnrlError(
                f"the network {name} must map {rows} to {[TRIAL_ROWS, self.outputs]}; it gave {got}"
            )

    @cached_property
    def _template(self) -> nn.Module:
        """One module that lends its code to every member, once it is known to work under vmap."""
        _check_factory(self.factory)
        module = self._build(0)
        for part in module.modules():
            if isinstance(part, nn.RNNBase) or getattr(part, "track_running_stats", False):
                raise _refusal(part, "it keeps state between calls")
        with torch.random.fork_rng(devices=[]):
            self._run_alone(module)
        _check_vmap(module, self.inputs)
        return module


def fixed_names(architecture: object) -> set[str]:
    """Those of the frozen parameters and buffers of a user's modules, beneath any head."""
    if hasattr(architecture, "fixed_names"):
        return architecture.fixed_names()
    return fixed_names(architecture.body) if hasattr(architecture, "body") else set()


def learned_weights(net: Net) -> Weights:
    fixed = fixed_names(net.architecture)
    return {name: weight for name, weight in net.weights.items() if name not in fixed}


def warn_of_shared_modules(state: Any) -> None:
    """Each network gets a copy of a module that two factories both return."""
    bodies = (getattr(n.architecture, "body", n.architecture) for n in named_nets(state).values())
    modules = {id(body): body._template for body in bodies if isinstance(body, FromModule)}
    trained = [p for module in modules.values() for p in module.parameters() if p.requires_grad]
    if len(set(trained)) < len(trained):
        warnings.warn(
            "actor_network and critic_network hold the same module, but each trains a copy of its "
            "own; to share layers, pass a function that builds them as encoder=",
            RuntimeWarning,
            stacklevel=1,
        )


def _check_factory(factory: ModuleFactory) -> None:
    if isinstance(factory, nn.Module):
        raise FnrlError(f"{NEEDS_FACTORY}; got a {type(factory).__name__} that is built already")
    try:
        inspect.signature(factory).bind(0, 0)
    except TypeError as error:
        raise FnrlError(f"{NEEDS_FACTORY} when called with those two; {error}") from None


def _check_vmap(module: nn.Module, inputs: int) -> None:
    """Refuse the innermost layer that is running when `vmap` fails."""
    running = [module]

    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as hooks:
        for part in module.modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda it, _: running.append(it)))
            hooks.enter_context(part.register_forward_hook(leave))
        try:
            torch.func.vmap(partial(_call, module))(
                stack([_weights(module)] * 2), torch.zeros(2, TRIAL_ROWS, inputs)
            )
        except RuntimeError as error:
            raise _refusal(running[-1], str(error).splitlines()[0]) from error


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
