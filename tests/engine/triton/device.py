"""A `Call` that assembles an H100's code, interprets it, and compares it with eager torch."""

from collections import Counter
from contextlib import contextmanager
from itertools import count, groupby

import torch
from torch.testing import assert_close

from fnrl.core.call import skipped
from fnrl.core.torch_private import storage_id
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.cuda.first_call import checked_call, comparable
from fnrl.engine.inductor import compile_with_inductor
from tests.engine.triton.h100 import assemble, compiling_for_an_h100
from tests.engine.triton.interpreter import KernelFault, interpret

_assembled = set()


@contextmanager
def interpreted_call(compared=(1, 4, 16), sums_may_vary=False, **compiling):
    """Gives the call, and counts of what it has run.

    The `compared` calls of each phase are interpreted, and the others are eager, to save time.
    """
    counts = Counter()

    def launch(kernel, arguments):
        if len(kernel.configs) > 1:
            raise KernelFault(f"{kernel.fn.__name__} would be tuned by timing")
        if kernel.filename.rpartition("/")[2] not in _assembled:  # the name is a hash
            assemble(kernel)
            _assembled.add(kernel.filename.rpartition("/")[2])
        counts.update(launches=1, spanning=interpret(kernel, arguments, sums_may_vary) > 1)

    def backend(phase, examples, masked):
        compiled, numbers = compile_with_inductor(phase, examples, masked), count(1)
        step = compiled.step

        def run(*tensors):
            active = tensors[-1] if masked else torch.ones(len(tensors[0]), dtype=torch.bool)
            if next(numbers) not in compared:
                return _eagerly(phase, tensors, active)
            counts.update([phase.name])
            return _compared(phase, step, tensors, active)

        compiled.step = run
        return compiled

    with compiling_for_an_h100(launch, **compiling):
        yield CompiledCall(backend, torch.device("cpu")), counts


def _compared(phase, step, tensors, active):
    """The longest row of active members must match eager torch, and masked ones must not move."""
    before = [x[~active] for x in tensors[: phase.carried]]
    rows = groupby(range(len(active)), key=comparable(phase, tensors).__getitem__)
    if row := max(([*row] for is_active, row in rows if is_active), key=len, default=None):
        outputs = checked_call(phase, step, tensors, slice(row[0], row[-1] + 1))
    else:
        outputs = step(*tensors)
    places = [storage_id(x) for x in outputs if x.numel()]
    assert len({*places} - {*map(storage_id, tensors)}) == len(places), "an output shares memory"
    after, masked = ([x[~active] for x in part] for part in (tensors[: phase.carried], outputs))
    assert_close((after, masked), (before, skipped(masked)), rtol=0, atol=0, equal_nan=True)
    return outputs


def _eagerly(phase, tensors, active):
    results = phase.run(*tensors[: phase.structure.num_leaves])
    new = [x.clone() for x in results]
    for slot in phase.written:
        tensors[slot][active] = new[slot][active]
    for output in (outputs := new[phase.carried :]):
        output[~active] = skipped(output[~active])
    return outputs
