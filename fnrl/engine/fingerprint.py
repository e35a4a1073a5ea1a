"""Runs a phase, and gives a hash of how its results follow from its inputs, whatever those hold."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fnrl.core.holders import checksum
from fnrl.core.torch_private import is_view, without_dispatch_modes, written_arguments
from fnrl.core.user_code import user_line
from fnrl.engine.watcher import Watcher
from fnrl.nets.scan import Body

_LARGEST_COPIED = 2**22  # elements; a larger input is replay, whose values do not matter
_INPUT = 0

# For each storage that depends on a run's inputs: that run, and a hash of how.
Origins = WeakKeyDictionary[Any, tuple[object, int]]


class Fingerprint(Watcher):
    """Two are equal if compiled code could stand for both runs.

    What does not depend on the inputs counts by its value, so it may as well come from a cache.
    What does not reach a result does not count.

    Attributes:
        error: what the run raised, if it did.
    """

    def __init__(
        self,
        run: Callable[..., Sequence[Tensor]],
        examples: Sequence[Tensor],
        origins: Origins,
        with_lines: bool = False,
    ) -> None:
        """`examples` have a member axis. `origins` shows a tensor kept from an earlier run."""
        inputs = [_first_member(x) for x in examples]
        super().__init__(inputs)
        self._origins, self._run, self._with_lines = origins, object(), with_lines
        self._steps: dict[int, str] = {}
        self.error: Exception | None = None
        for slot, tensor in enumerate(inputs):
            origins[tensor.untyped_storage()] = self._run, hash((_INPUT, slot))
        try:
            with self:
                results = run(*inputs)
            self.digest = hash(self._described(results))
        except Exception as error:
            self.error, self.digest = error, hash((type(error), *self._steps))

    def line_unlike(self, other: "Fingerprint") -> str:
        """The user's, at the first operator that `other` lacks. It must be made `with_lines`."""
        lines = (line for step, line in self._steps.items() if step not in other._steps)
        return user_line(self.error) if self.error else next(lines, "")

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_view(operator):
            return operator(*args, **kwargs)
        step = None
        if self._depends((*args, *kwargs.values())):
            step = hash((operator, self._described(args), self._described([*kwargs.items()])))
            self._steps.setdefault(step, user_line() if self._with_lines else "")
        if operator is torch.ops.aten.index_put.default and args[0].numel() > _LARGEST_COPIED:
            result = torch.empty_like(args[0])
        else:
            result = operator(*args, **kwargs)
        if step is not None:
            results = result if isinstance(result, tuple | list) else [result]
            for place, x in enumerate([*results, *written_arguments(operator, args, kwargs)]):
                if isinstance(x, Tensor):
                    self._origins[x.untyped_storage()] = self._run, hash((step, place))
        elif "empty" in operator.__name__:
            result.zero_()
        return result

    def scan(self, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
        """One step stands for all."""
        carry, xs, args = body.split_inputs(inputs)
        carry, outputs = body.scanned_step(carry, [x.clone()[0] for x in xs], *args)
        return [x.clone() for x in (*carry, *(y.expand(len(xs[0]), *y.shape) for y in outputs))]

    def _depends(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.layout == torch.strided and value.untyped_storage() in self._origins
        return isinstance(value, tuple | list) and any(map(self._depends, value))

    def _described(self, value: Any) -> Hashable:
        if isinstance(value, tuple | list):
            return (*map(self._described, value),)
        if not isinstance(value, Tensor):
            return repr(value)
        if self._depends(value):
            run, step = self._origins[value.untyped_storage()]
            return run is self._run, step, value.shape, value.stride(), value.storage_offset()
        if value.is_meta:
            return value.shape
        with without_dispatch_modes():
            data = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
            data = data.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
            return value.shape, value.dtype, checksum(data.numpy())


def _first_member(x: Tensor) -> Tensor:
    """In memory of its own, and laid out in the one way."""
    if x[:1].numel() > _LARGEST_COPIED:
        return x.new_empty(1, *x.shape[1:])
    return x.new_empty(1, *x.shape[1:]).copy_(x[:1].detach())
