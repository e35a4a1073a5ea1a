"""Runs Inductor's kernels in Triton's interpreter, and watches the addresses that they touch."""

import math
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache
from unittest.mock import patch

import numpy as np
import scipy.special
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter
from triton.runtime.errors import InterpreterError

BUILDER = interpreter.interpreter_builder
_interpreted = cache(interpreter.InterpretedFunction)
LEAST_BLOCKS = 3  # along each axis. Blocks are made smaller, as if there were more members.
MOST_BLOCKS = 24  # and larger, since the interpreter's time goes by their number
# The interpreter has none of CUDA's mathematical library.
_AS_IN_NUMPY = (
    "ceil cos cosh exp exp2 expm1 floor fmod isfinite isinf isnan log log1p log2 signbit sin sinh "
    "sqrt tan tanh trunc copysign hypot log10 nextafter"
)
_INVERTED = "cos cosh sin sinh tan tan2 tanh"
LIBRARY = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()} | {
    **{f"a{name}": getattr(np, f"arc{name}") for name in _INVERTED.split()},
    "div_rn": np.divide,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "erfinv": scipy.special.erfinv,
    "lgamma": scipy.special.gammaln,
    "mul_rn": np.multiply,
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


class KernelFault(AssertionError):
    """A kernel does what a GPU may get wrong, although the interpreter's result may be right."""


def interpret(kernel, arguments, sums_may_vary=False):
    """Runs one kernel, a block at a time. Gives the number of blocks."""
    name, config = kernel.inductor_meta["kernel_name"], _with_several_blocks(kernel, arguments)
    arguments, grid = kernel._interpret_args_grid(arguments, config)
    watch = _Watch(arguments)
    try:
        with watch.installed(), _helpers_interpreted(), np.errstate(all="ignore"):
            _interpreted(kernel.fn.fn)[grid](*arguments, **config.kwargs)
    except InterpreterError as error:
        if isinstance(error.__cause__, KernelFault):
            raise KernelFault(f"{name} {error.__cause__}") from None
        raise
    if count := _crossings(watch.stores + watch.sums, watch.loads):
        raise KernelFault(f"in {name}, a block reads {count} addresses that another writes")
    if not sums_may_vary and (count := _repeats(watch.sums)):
        raise KernelFault(f"{name} adds to {count} addresses in an order that varies")
    return math.prod(grid)


class _Watch:
    """`loads`, `stores` and atomic `sums` are lists of a block, its addresses, and their range."""

    def __init__(self, arguments):
        self.loads, self.stores, self.sums = [], [], []
        storages = [x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)]
        self._bounds = [(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages]

    def installed(self):
        load, store = BUILDER.create_masked_load, BUILDER.create_masked_store
        atomic = BUILDER.create_atomic_rmw

        def watched_load(pointers, mask, *rest):
            if pointers.data.size == 1 and not self._is_inside(*[pointers.data.item()] * 2):
                # At a constant index, both sides of a `cat` are loaded. The unused one is dropped.
                kind = interpreter._get_np_dtype(pointers.get_element_ty())
                unwritten = np.array([np.nan if kind.kind == "f" else -1]).astype(kind)
                return interpreter.TensorHandle(unwritten, pointers.get_element_ty())
            self._note(self.loads, pointers, mask)
            return load(pointers, mask, *rest)

        def watched_store(pointers, value, mask, *rest):
            self._note(self.stores, pointers, mask)
            return store(pointers, value, mask, *rest)

        def watched_atomic(operation, pointers, value, mask, *rest):
            self._note(self.sums if value.dtype.is_floating() else self.stores, pointers, mask)
            # The interpreter's own ignores the strides of an operand that is broadcast.
            dense = (type(x)(x.data.copy("C"), x.dtype) for x in (pointers, value, mask))
            return atomic(operation, *dense, *rest)

        def asserted(condition, message):
            if not condition:
                raise KernelFault(f"fails an assertion on the device: {message}")

        return patch.multiple(
            BUILDER,
            create_masked_load=watched_load,
            create_masked_store=watched_store,
            create_atomic_rmw=watched_atomic,
            create_assert=asserted,
            options=interpreter.InterpreterOptions(debug=True, sanitize_overflow=False),
        )

    def _is_inside(self, low, high):
        return any(start <= low and high < end for start, end in self._bounds)

    def _note(self, accesses, pointers, mask):
        addresses, live = np.broadcast_arrays(pointers.data, mask.data)
        if (addresses := addresses[live.astype(bool, copy=False)]).size:
            low, high = int(addresses.min()), int(addresses.max())
            if not self._is_inside(low, high):
                raise KernelFault("goes outside its tensors")
            accesses.append((hash(BUILDER.grid_idx), addresses, low, high))


@contextmanager
def _helpers_interpreted():
    """What a kernel calls. All is put back after it, so that Triton can still compile."""
    with ExitStack() as stack:
        patched = set()

        def call(helper, *args, **kwargs):
            if helper.fn.__module__ not in patched:
                patched.add(helper.fn.__module__)
                stack.callback(interpreter._patch_lang(helper.fn).restore)
            return _interpreted(helper.fn).rewrite()(*args, **kwargs)

        def patch_tensors(tensor, scope, usual=interpreter._patch_lang_tensor):
            usual(tensor, scope)  # its own `__index__` fails from NumPy 2.4 on
            scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", patch_tensors))
        stack.callback(interpreter._patch_lang(interpret).restore)
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        stack.enter_context(patch.object(interpreter.ReduceOps, "generic_reduce", _in_halves))
        stack.enter_context(patch.dict(vars(libdevice), _LIFTED))
        yield


def _with_several_blocks(kernel, arguments):
    """A kernel is right for any size of block that is a power of two, up to Inductor's largest."""
    config, sizes = copy(kernel.configs[0]), dict(zip(kernel.fn.arg_names, arguments, strict=False))
    config.kwargs = dict(config.kwargs)
    for axis, largest in [("x", 4096), ("y", 1024)]:
        if (key := f"{axis.upper()}BLOCK") in config.kwargs:
            count, reduced = sizes[f"{axis}numel"], config.kwargs.get("R0_BLOCK", 1)
            block = min(max(config.kwargs[key], count // MOST_BLOCKS), count // (LEAST_BLOCKS - 1))
            block = min(block, largest, 2**19 // max(reduced, 1024 * ("r0_numel" in sizes)))
            config.kwargs[key] = 2 ** int(math.log2(max(1, block)))
    return config


def _crossings(stores, loads):
    """How many loads are of an address that another block stores to."""
    if not stores or not loads:
        return 0
    # Most accesses lie wholly apart from all of the other kind that other blocks make.
    storer, low, high = np.array([(block, low, high) for block, _, low, high in stores]).T
    count = 0
    for block, read, first, last in loads:
        near = np.flatnonzero((low <= last) & (high >= first) & (storer != block))
        if near.size:
            count += np.isin(read, np.concatenate([stores[i][1] for i in near])).sum()
    return count


def _repeats(sums):
    """How many addresses get three terms or more. Two give the same sum in either order."""
    addresses = np.concatenate([np.zeros(0, np.uint64), *(access[1] for access in sums)])
    return (np.unique(addresses, return_counts=True)[1] > 2).sum()


def _tensor(data, dtype):
    kind = tl.block_type(dtype, list(data.shape))
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def _lifted(function):
    def apply(*operands):
        like = max((x for x in operands if isinstance(x, tl.tensor)), key=lambda x: len(x.shape))
        data = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in operands))
        if data.dtype == bool:
            result = _tensor(data, tl.int1)
        else:
            result = _tensor(data.astype(like.handle.data.dtype), like.dtype)
        return result if like.shape else tl.tensor(result.handle, result.dtype)

    return apply


def _in_halves(reduction, operands):
    """In a tree, as a GPU does. The interpreter's own takes one entry at a time."""
    operands, axis = reduction.unravel(operands, reduction.axis)
    while operands[0].handle.data.shape[axis] > 1:
        halves = (
            [_tensor(half.copy(), x.dtype) for half in np.split(x.handle.data, 2, axis)]
            for x in operands
        )
        left, right = zip(*halves, strict=True)
        combined = reduction.combine_fn(*left, *right)
        operands = combined if isinstance(combined, tuple) else (combined,)
    squeezed = () if reduction.keep_dims else axis
    return [reduction.to_tensor(x.handle.data.squeeze(squeezed), x.dtype) for x in operands]


_LIFTED = {name: _lifted(function) for name, function in LIBRARY.items()}
