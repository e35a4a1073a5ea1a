"""A user's `nn.Module` as an architecture."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import one_line
from fnrl.core.user_code import user_line
from fnrl.nets import module_trials as trials
from fnrl.nets.module_calls import PREFIX, Template
from fnrl.nets.module_modes import in_mode, set_mode
from fnrl.nets.module_tensors import registered
from fnrl.nets.net import Net, Weights, layers_of, nets_in

ModuleFactory = Callable[[int, int], nn.Module]
NEEDS_FACTORY = "a network must be a function of (inputs, outputs) that builds an nn.Module"
TRIAL_ROWS = 3
_FAULTS = (RuntimeError, TypeError, ValueError, IndexError)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Meanwhile the global generators of torch, NumPy and Python follow `seed`."""
    numpys, pythons = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[]):
        try:
            torch.default_generator.manual_seed(seed)
            np.random.seed(divmod(seed % 2**64, 2**32))
            random.seed(str(seed))  # the number itself could give NumPy's stream
            yield
        finally:
            np.random.set_state(numpys)
            random.setstate(pythons)


@dataclass(frozen=True)
class FromModule:
    """`factory(inputs, outputs)` builds a feed-forward module from `[B, inputs]` to `[B, outputs]`.

    It is called for each member, with the global generators seeded from that member's key and then
    put back. Besides its parameters and floating-point buffers, a member owns each tensor that the
    module computes with, and that differs by seed or that a call changes.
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
        template, module = self.template, self._build(seed)
        tensors, likes = template.tensors(module), template.tensors(template.module)
        for name in likes | tensors:
            if name not in likes or name not in tensors or likes[name].shape != tensors[name].shape:
                raise FnrlError(
                    f"the network's {name!r} differs in shape by member, but members that train "
                    "together need one shape; make a variant for each"
                )
            if not tensors[name].isfinite().all():
                raise FnrlError(
                    f"the network's {name!r} is not finite, which would count as divergence; "
                    "use a large number in place of infinity"
                )
        for name in trials.differing(template.module, module, template.constants):
            raise FnrlError(
                f"the network's {name!r} differs for so few seeds that it was taken for a "
                "constant; make it a floating-point buffer, with register_buffer"
            )
        return template.weights(module)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.inputs).clone()  # a module may overwrite its input
        return self.template(weights, rows).reshape(*x.shape[:-1], self.outputs)

    def fixed_names(self) -> set[str]:
        """Those of all but the parameters that learn."""
        module = self.template.module
        learning = {name for name, x in module.named_parameters() if x.requires_grad}
        return {PREFIX + name for name in self.template.tensors(module).keys() - learning}

    @cached_property
    def template(self) -> Template:
        _check_factory(self.factory)
        trials.refuse_known_layers(module := self._build(0))
        if (rows := self._trial_rows()) is None:
            return trials.untried_template(module, self._build)
        try:
            with seeded(0):
                template = trials.tried_template(module, self._build, rows)
                out = template(template.weights(module), rows)
        except _FAULTS:
            with seeded(0):
                self._run_alone(self._build(0))
            raise
        self._check_output(module, out)
        return template

    def shared_draw(self) -> str | None:
        """Why members would not each get what it draws or keeps, and the remedy; or None."""
        with seeded(0):
            cause = trials.shared_draw(self.template, self._build, rows := self._trial_rows())
            return cause or (None if rows is None else trials.lost_change(self._build, rows))

    def _trial_rows(self) -> Tensor | None:
        return torch.zeros(TRIAL_ROWS, self.inputs)

    def _build(self, seed: int) -> nn.Module:
        with seeded(seed):
            module = self.factory(self.inputs, self.outputs)
            if not isinstance(module, nn.Module) or not list(module.parameters()):
                raise FnrlError(f"{NEEDS_FACTORY} with parameters; got {type(module).__name__}")
            if any(map(nn.parameter.is_lazy, registered(module).values())):
                self._run_alone(module)
            set_mode(module, is_training=True)  # its `train` may freeze some parameters
        trials.drop_batch_counts(module)
        return module

    def _run_alone(self, module: nn.Module) -> None:
        """Check a plain call, which also gives lazy layers their weights."""
        if (rows := self._trial_rows()) is None:
            raise FnrlError("this network's inputs are not known, so it cannot have lazy layers")
        try:
            with in_mode(module, is_training=False):
                out = module(rows)
        except _FAULTS as error:
            raise FnrlError(
                f"the network {type(module).__name__} fails on an input of {[*rows.shape]} "
                f"({one_line(error):.200}); it gets flat rows of `inputs` floats"
            ) from error
        self._check_output(module, out)

    def _check_output(self, module: nn.Module, out: Any) -> None:
        rows, wanted = [TRIAL_ROWS, self.inputs], [TRIAL_ROWS, self.outputs]
        got = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
        if got != wanted:
            raise FnrlError(
                f"the network {type(module).__name__} must map {rows} to {wanted}; it gave {got}"
            )


@dataclass(frozen=True)
class AnyModule(FromModule):
    """A module that takes and gives anything, so it gets no trial. `apply` takes its arguments."""

    takes_arguments = True

    def apply(self, weights: Weights, x: Any) -> Any:
        return self.template(weights, *x)

    def _trial_rows(self) -> None:
        return None


def named_modules(architecture: Any, prefix: str = "") -> dict[str, FromModule]:
    """The user's modules, beneath any head, by what the names of their weights begin with."""
    found = {prefix + PREFIX: architecture} if isinstance(architecture, FromModule) else {}
    for part, start in (("encoder", "encoder."), ("body", "")):
        if hasattr(architecture, part):
            found |= named_modules(getattr(architecture, part), prefix + start)
    return found


def modules_in(tree: Any) -> Iterator[FromModule]:
    """The user's modules in all of the tree's networks."""
    for net in nets_in(tree):
        yield from named_modules(net.architecture).values()


def moded_layer(tree: Any) -> str | None:
    """The name of a layer that does something else in training mode, in the tree's networks."""
    return _layer_that_is("moded_layer", tree)


def impure_layer(tree: Any) -> str | None:
    """The name of a layer with randomness or state, in the tree's networks."""
    return _layer_that_is("impure_layer", tree)


def _layer_that_is(kind: str, tree: Any) -> str | None:
    """A module's template names it, and so does a built-in architecture that has one."""
    built_in = (x for net in nets_in(tree) for x in layers_of(net.architecture))
    holders = (*(each.template for each in modules_in(tree)), *built_in)
    return next(filter(None, (getattr(each, kind, None) for each in holders)), None)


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
    modules = {id(body): body.template.module for body in modules_in(state)}
    trained = [p for module in modules.values() for p in module.parameters() if p.requires_grad]
    if len(set(trained)) < len(trained):
        raise FnrlError(
            "actor_network and critic_network hold the same module, but each would train a copy "
            "of it; to share layers, pass a function that builds them as encoder=, and for two "
            "copies use copy.deepcopy"
        )


def refuse_shared_draws(state: Any) -> None:
    """All members would get the template's, of what a factory draws and keeps outside a tensor."""
    for body in {id(body): body for body in modules_in(state)}.values():
        if cause := body.shared_draw():
            raise FnrlError(f"in the network {type(body.template.module).__name__}, {cause}")


def _check_factory(factory: ModuleFactory) -> None:
    if isinstance(factory, nn.Module):
        raise FnrlError(f"{NEEDS_FACTORY}; got a {type(factory).__name__} that is built already")
    try:
        inspect.signature(factory).bind(0, 0)
    except TypeError as error:
        raise FnrlError(f"{NEEDS_FACTORY} when called with those two; {error}") from None
