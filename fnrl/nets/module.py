"""A user's `nn.Module` as an architecture, through `torch.func.functional_call`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import one_line
from fnrl.core.user_code import user_line
from fnrl.nets import module_calls as calls
from fnrl.nets.net import Net, Weights, named_nets

ModuleFactory = Callable[[int, int], nn.Module]
NEEDS_FACTORY = "a network must be a function of (inputs, outputs) that builds an nn.Module"
TRIAL_ROWS = 3


class Template(NamedTuple):
    """One module that lends its code to every member, and a layer of it that has two modes."""

    module: nn.Module
    moded_layer: str | None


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
        try:
            seed = int(key)
        except RuntimeError:
            raise FnrlError(
                f"{user_line()}an nn.Module cannot be built inside a phase; build it in an "
                "`intervention`, which runs between updates, or choose among ones made in init"
            ) from None
        template, module = self.template.module, self._build(seed)
        for name, buffer in module.named_buffers():
            if not buffer.is_floating_point() and not buffer.equal(template.get_buffer(name)):
                raise FnrlError(
                    f"the network's buffer {name!r} differs by member, but only floating-point "
                    "buffers can; make it one"
                )
        for name, tensor in calls.tensors_of(module).items():
            if not tensor.isfinite().all():
                raise FnrlError(
                    f"the network's {name!r} is not finite, which would count as divergence; "
                    "use a large number in place of infinity"
                )
        return calls.weights_of(module)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.inputs).clone()  # a module may overwrite its input
        module, moded_layer = self.template
        out = (calls.call_in_mode if moded_layer else calls.call_plain)(module, weights, rows)
        return out.reshape(*x.shape[:-1], self.outputs)

    def fixed_names(self) -> set[str]:
        """Those of the frozen parameters and the buffers."""
        tensors = calls.tensors_of(self.template.module)
        return {calls.PREFIX + name for name, x in tensors.items() if not x.requires_grad}

    def _build(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = self.factory(self.inputs, self.outputs)
            if not isinstance(module, nn.Module) or not list(module.parameters()):
                raise FnrlError(f"{NEEDS_FACTORY} with parameters; got {type(module).__name__}")
            if any(map(nn.parameter.is_lazy, calls.tensors_of(module).values())):
                self._run_alone(module)
        calls.drop_batch_counts(module)
        return module

    def _run_alone(self, module: nn.Module) -> None:
        """Check a plain call, which also gives lazy layers their weights."""
        name, rows = type(module).__name__, [TRIAL_ROWS, self.inputs]
        try:
            with calls.in_mode(module, is_training=False):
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
    def template(self) -> Template:
        _check_factory(self.factory)
        module, rows = self._build(0), torch.zeros(TRIAL_ROWS, self.inputs)
        calls.refuse_known_layers(module)
        with torch.random.fork_rng(devices=[]):
            self._run_alone(module)
            moded_layer = calls.layer_with_modes(module, rows.clone())
        calls.check_vmap(module, rows, bool(moded_layer))
        return Template(module, moded_layer)


@dataclass(frozen=True)
class AnyModule(FromModule):
    """A module that takes and gives anything, so it gets no trial. `apply` takes its arguments."""

    takes_arguments = True

    def apply(self, weights: Weights, x: Any) -> Any:
        return calls.call_in_mode(self.template.module, weights, *x)

    def _run_alone(self, module: nn.Module) -> None:
        raise FnrlError("this network's inputs are not known, so it cannot have lazy layers")

    @cached_property
    def template(self) -> Template:
        _check_factory(self.factory)
        calls.refuse_known_layers(module := self._build(0))
        return Template(module, type(module).__name__)


def modules_in(architecture: object) -> Iterator[FromModule]:
    """The user's modules, beneath any head."""
    if isinstance(architecture, FromModule):
        yield architecture
    for part in ("encoder", "body"):
        if hasattr(architecture, part):
            yield from modules_in(getattr(architecture, part))


def moded_layer(tree: Any) -> str | None:
    """The name of a layer with randomness or state, in any of the tree's networks."""
    modules = (each for net in named_nets(tree).values() for each in modules_in(net.architecture))
    return next(filter(None, (module.template.moded_layer for module in modules)), None)


def fixed_names(architecture: object) -> set[str]:
    """Those of the frozen parameters and buffers of a user's modules, beneath any head."""
    if hasattr(architecture, "fixed_names"):
        return architecture.fixed_names()
    return fixed_names(architecture.body) if hasattr(architecture, "body") else set()


def learned_weights(net: Net) -> Weights:
    fixed = fixed_names(net.architecture)
    return {name: weight for name, weight in net.weights.items() if name not in fixed}


def refuse_shared_modules(state: Any) -> None:
    """Each network would train a copy of a module that two factories both return."""
    bodies = (body for net in named_nets(state).values() for body in modules_in(net.architecture))
    modules = {id(body): body.template.module for body in bodies}
    trained = [p for module in modules.values() for p in module.parameters() if p.requires_grad]
    if len(set(trained)) < len(trained):
        raise FnrlError(
            "actor_network and critic_network hold the same module, but each would train a copy "
            "of it; to share layers, pass a function that builds them as encoder=, and for two "
            "copies use copy.deepcopy"
        )


def _check_factory(factory: ModuleFactory) -> None:
    if isinstance(factory, nn.Module):
        raise FnrlError(f"{NEEDS_FACTORY}; got a {type(factory).__name__} that is built already")
    try:
        inspect.signature(factory).bind(0, 0)
    except TypeError as error:
        raise FnrlError(f"{NEEDS_FACTORY} when called with those two; {error}") from None
