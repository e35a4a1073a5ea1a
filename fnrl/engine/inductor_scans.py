"""A scan within a phase, for `torch.compile`: one operator, which loops over a compiled step."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import without_dispatch_modes
from fnrl.engine.phase import Phase, phase_of_scan
from fnrl.engine.watcher import Watcher
from fnrl.nets.scan import CLOSES_OVER, Body

Form = tuple[tuple[int, ...], torch.dtype]


class _Scan(NamedTuple):
    step: Any  # a `Stepwise`
    carried: int
    steps: int
    results: list[Form]


_scans: list[_Scan] = []  # a graph can hold only the number of one


def scan_flops(number: int) -> int:
    return _scans[number].step.record.flops * _scans[number].steps


class ScanningWatcher(Watcher):
    def __init__(
        self, inputs: Sequence[Tensor], compile: Callable[[Phase, Sequence[Tensor], bool], Any]
    ) -> None:
        super().__init__(inputs)
        self._compile = compile

    def scan(self, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
        steps = len(inputs[body.carried])
        with without_dispatch_modes():
            phase, examples = phase_of_scan(body, inputs)
            try:
                step = self._compile(phase, examples, False)
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # the compiler's own have classes
                    raise
                # The step has run already, so its shapes can clash only with an outer tensor's.
                raise FnrlError(CLOSES_OVER) from error
        results = [(tuple(x.shape), x.dtype) for x in inputs[: body.carried]]
        results += [((steps, *shape[1:]), dtype) for shape, dtype in step.outputs]
        _scans.append(_Scan(step, body.carried, steps, results))
        # The forms are spelt out for Inductor's cache, in which a number may mean another scan.
        return _operator()([x.detach() for x in inputs], len(_scans) - 1, str(results))


@cache
def _operator() -> Any:
    @torch.library.custom_op("fnrl::scan", mutates_args=())
    def run(inputs: list[Tensor], number: int, forms: str) -> list[Tensor]:
        step, carried, steps, _ = _scans[number]
        given = [(x.clone() if slot < carried else x)[None] for slot, x in enumerate(inputs)]
        last, outputs = step.bind(given, None, steps)(given, None)
        return [x[0].clone(memory_format=torch.contiguous_format) for x in (*last, *outputs)]

    @run.register_fake
    def _(inputs: list[Tensor], number: int, forms: str) -> list[Tensor]:
        return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in _scans[number].results]

    return run
