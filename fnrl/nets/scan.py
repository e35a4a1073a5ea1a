"""`scan`: a loop inside a phase, which can be differentiated and is compiled as a loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core.call import Carry, Out, direct
from fnrl.core.checks import Checks, first_code, running
from fnrl.core.errors import FnrlError
from fnrl.core.gradients import grad_and_aux
from fnrl.core.guards import checked
from fnrl.core.ordinary.draws import drawing
from fnrl.core.ordinary.mode import ordinary_torch
from fnrl.core.torch_private import dispatch_modes
from fnrl.core.tree import flatten, leaves, take, tree_map
from fnrl.core.user_code import is_fnrls
from fnrl.nets.modes import training, training_of
from fnrl.nets.module import impure_layer

CLOSES_OVER = (
    "a scan's step uses a tensor from outside it; pass that, or the network that holds it, "
    "as an argument: scan(step, carry, xs, net)"
)


def scan(
    step: Callable[..., tuple[Carry, Out]], carry: Carry, xs: Any, *args: Any
) -> tuple[Carry, Out]:
    """`carry, y = step(carry, x, *args)` for each `x` along the first axis of `xs`.

    Gives the last carry, and the outputs stacked along a new first axis. Gradients reach `carry`,
    `xs` and `args`. Every tensor that `step` uses must be among those.
    """
    tensors, structure = flatten((carry, xs, args))
    if not all(isinstance(x, Tensor) for x in tensors):
        raise FnrlError("scan takes trees of tensors; wrap any other argument in Static")
    if len(lengths := {x.shape[:1] for x in leaves(xs)}) != 1 or lengths & {(), (0,)}:
        raise FnrlError("the tensors in a scan's xs need one first axis, of at least one step")
    if layer := impure_layer(args):
        raise FnrlError(f"{layer} cannot run inside a scan; apply it before or after")
    step = partial(_wherever_it_runs, step)
    checked_step = partial(_checked_apart, checks := running.get(), step)
    trial, trial_code = checked_step(*tree_map(Tensor.detach, (carry, take(xs, 0), *args)))
    if not isinstance(trial, tuple) or len(trial) != 2 or _form(trial[0]) != _form(carry):
        raise FnrlError(
            "a scan's step must return (carry, output), with the carry's form unchanged"
        )
    if any(x.requires_grad for x in leaves(trial)):
        raise FnrlError(CLOSES_OVER)

    learning = [index for index, x in enumerate(tensors) if training_of([x])]

    def flat_step(*inputs: Tensor) -> tuple[Tensor, ...]:
        carried, x, others = structure.unflatten(inputs)
        with training([inputs[index] for index in learning], None):
            return (*leaves(checked_step(carried, x, *others)),)

    body = Body(flat_step, len(leaves(carry)), len(leaves(xs)))
    last, _, outputs = body.split_results(_Loop.apply(body, *tensors))
    if checks and trial_code is not None:
        checks.add(first_code(outputs.pop()))
    return flatten(trial)[1].unflatten([*last, *outputs])  # type: ignore[return-value]


def _checked_apart(checks: Checks | None, step: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """Its code must be an output of the loop, since nothing else can leave that."""
    if checks is None:
        return step(*args), None
    return checked(Checks(checks.problems, checks.guarded), step, *args)


def _wherever_it_runs(step: Callable[..., Any], *args: Any) -> Any:
    """A step runs again for its gradient, so it cannot draw from a stream that is around it."""
    with drawing(None), ordinary_torch(not is_fnrls(step)):
        return step(*args)


def _form(tree: Any) -> Any:
    tensors, structure = flatten(tree)
    return structure, [(x.shape, x.dtype) for x in tensors]


class Body(NamedTuple):
    """A step on flat tensors: `carried` ones, `scanned` ones, and others. It gives the carry first.

    A loop's results are the last carry, the carry before each step, and the stacked outputs.
    """

    step: Callable[..., tuple[Tensor, ...]]
    carried: int
    scanned: int

    def split_inputs(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        rest = self.carried + self.scanned
        return [*inputs[: self.carried]], [*inputs[self.carried : rest]], [*inputs[rest:]]

    def split_results(self, results: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        return self._replace(scanned=self.carried).split_inputs(results)

    def scanned_step(
        self, carry: list[Tensor], x: list[Tensor], *args: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The form that a `Call` scans."""
        results = self.step(*carry, *x, *args)
        return [*results[: self.carried]], [*carry, *results[self.carried :]]


class _Loop(torch.autograd.Function):
    """Its `forward` runs beneath every transform. A tracer that has a `scan` method takes it."""

    @staticmethod
    def forward(body: Body, *inputs: Tensor) -> tuple[Tensor, ...]:
        if tracer := next((mode for mode in dispatch_modes() if hasattr(mode, "scan")), None):
            return (*tracer.scan(body, inputs),)
        carry, xs, args = body.split_inputs(inputs)
        last, stacked = direct.scan(body.scanned_step, carry, xs, *args)
        return *map(torch.clone, last), *stacked

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.body = body = inputs[0]
        ctx.save_for_backward(*body.split_results(output)[1], *inputs[1 + body.carried :])
        ctx.is_real = [x.is_floating_point() for x in output]
        ctx.mark_non_differentiable(*(x for x in output if not x.is_floating_point()))

    @staticmethod
    def vmap(info: Any, in_dims: Any, body: Body, *inputs: Tensor) -> Any:
        """The new axis leads in a carry, and follows time in whatever is scanned."""
        moved, dims = [], []
        for index, (x, dim) in enumerate(zip(inputs, in_dims[1:], strict=True)):
            if dim is None and index < body.carried:
                x, dim = x.expand(info.batch_size, *x.shape), 0
            place = int(body.carried <= index < body.carried + body.scanned)
            moved.append(x if dim is None else x.movedim(dim, place))
            dims.append(None if dim is None else 0)
        results = _Loop.apply(body._replace(step=torch.func.vmap(body.step, (*dims,))), *moved)
        return results, tuple(int(index >= body.carried) for index in range(len(results)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Only the carry's gradient needs a loop. The others then take all the steps as a batch."""
        body, saved, checks = ctx.body, ctx.saved_tensors, running.get()
        reals = [g if is_real else None for g, is_real in zip(grads, ctx.is_real, strict=True)]
        of_last, of_history, of_outputs = (
            [g for g in part if g is not None] for part in body.split_results(reals)
        )
        history, xs, args = body.split_inputs(saved)
        carried = [index for index, x in enumerate(history) if x.is_floating_point()]

        def back(*inputs: Tensor) -> tuple[Tensor, ...]:
            later, row, others = backwards.split_inputs(inputs)
            count, stop = len(later), len(later) + len(of_outputs)
            slopes, through_outputs = row[:count], row[count:stop]
            given = [*row[stop:], *others]
            through = [*later, *through_outputs]
            earlier, code = _checked_apart(checks, _pull_back, body.step, given, carried, through)
            return (*map(torch.add, earlier, slopes), *leaves(code))

        found: dict[int, Tensor] = {}
        of_next: list[Tensor] = []
        if carried:
            rows = [x.flip(0) for x in (*of_history, *of_outputs, *history, *xs)]
            backwards = Body(back, len(carried), len(rows))
            results = _Loop.apply(backwards, *of_last, *rows, *args)
            first, later, codes = backwards.split_results(results)
            if checks and codes:
                checks.add(first_code(codes[0]))
            found, of_next = dict(zip(carried, first, strict=True)), [g.flip(0) for g in later]
        wanted = [i for i in range(body.carried, len(saved)) if ctx.needs_input_grad[1 + i]]
        if wanted:
            dims = (0,) * (body.carried + body.scanned) + (None,) * len(args)
            at_once = torch.func.vmap(body.step, dims)
            others = _pull_back(at_once, saved, wanted, [*of_next, *of_outputs])
            found |= dict(zip(wanted, others, strict=True))
        return None, *map(found.get, range(len(saved)))


def _pull_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    places: list[int],
    grads: list[Tensor],
) -> tuple[Tensor, ...]:
    """The gradients of the inputs at `places`, from those of the floating-point results."""

    # Not `vjp`: its pull-back runs after its level has closed, which a nested scan cannot take.
    def weighted(*some: Tensor) -> Any:
        given = dict(enumerate(inputs)) | dict(zip(places, some, strict=True))
        reals = [x for x in function(*given.values()) if x.is_floating_point()]
        return sum((x * g).sum() for x, g in zip(reals, grads, strict=True)), ()

    return grad_and_aux(weighted, *(inputs[place] for place in places))[0]
