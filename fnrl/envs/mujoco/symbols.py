"""Turns a task's NumPy formulas into C++, by running them on arrays of variables' names.

Each operation keeps NumPy's type and order, so the two forms round alike.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

C_TYPES = {"float64": "double", "float32": "float", "int64": "long", "bool": "bool"}
FORMULAS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "absolute": "__builtin_fabs({0})",
    **{name: f"__builtin_{name}({{0}})" for name in ("sqrt", "sin", "cos", "isfinite")},
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "bitwise_and": "{0} && {1}",
    "invert": "!{0}",
}
WAYS = 8  # NumPy sums a row in so many running totals


class Symbols(NDArrayOperatorsMixin):
    """An array of C++ expressions. Each operation on it appends its statements to `code`."""

    def __init__(self, code: list[str], names: Any, dtype: Any) -> None:
        self.code, self.names, self.dtype = code, np.array(names, object), np.dtype(dtype)
        self.shape, self.ndim = self.names.shape, self.names.ndim

    @classmethod
    def read(cls, code: list[str], pointer: str, shape: Sequence[int], dtype: Any) -> "Symbols":
        """The row-major array at `pointer`, as that of a single simulation: `[1, *shape]`."""
        names = [f"{pointer}[{index}]" for index in range(math.prod(shape))]
        return cls(code, names, dtype).reshape(1, *shape)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> "Symbols":
        return Symbols(self.code, self.names[index], self.dtype)

    def reshape(self, *shape: Any) -> "Symbols":
        return Symbols(self.code, self.names.reshape(*shape), self.dtype)

    def astype(self, dtype: Any, copy: bool = True) -> "Symbols":
        return Symbols(self.code, written(self, dtype), dtype)

    def all(self, axis: int) -> "Symbols":
        return reduce(np.bitwise_and, self._along(axis))

    def sum(self, axis: int) -> "Symbols":
        terms = self._along(axis)
        if axis == self.ndim - 1 and (whole := len(terms) // WAYS * WAYS):
            ways = [reduce(np.add, terms[way:whole:WAYS]) for way in range(WAYS)]
            while len(ways) > 1:
                ways = [a + b for a, b in zip(ways[::2], ways[1::2], strict=True)]
            terms = ways + terms[whole:]
        return reduce(np.add, terms)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Any:
        if method != "__call__" or ufunc.__name__ not in FORMULAS:
            return NotImplemented
        samples = [np.ones(1, x.dtype) if isinstance(x, Symbols) else x for x in operands]
        given = np.result_type(*samples)
        dtype = ufunc(*[np.ones(1, given)] * len(operands)).dtype
        grid = np.broadcast(*(written(x, given) for x in operands))
        names = [f"v{len(self.code) + index}" for index in range(grid.size)]
        self.code += [
            f"const {C_TYPES[dtype.name]} {name} = {FORMULAS[ufunc.__name__].format(*each)};"
            for name, each in zip(names, grid, strict=True)
        ]
        return Symbols(self.code, names, dtype).reshape(grid.shape)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.concatenate:
            return NotImplemented
        parts, axis = args
        dtype = np.result_type(*(part.dtype for part in parts))
        return Symbols(self.code, np.concatenate([written(x, dtype) for x in parts], axis), dtype)

    def _along(self, axis: int) -> list[Any]:
        return [Symbols(self.code, x, self.dtype) for x in np.moveaxis(self.names, axis, 0)]


def written(values: Any, dtype: Any) -> np.ndarray:
    """The C++ expression of each of `values`, which are `Symbols` or numbers, as a `dtype`."""
    is_named, shape = isinstance(values, Symbols), np.shape(getattr(values, "names", values))
    names = values.names.flat if is_named else map(_literal, np.ravel(values).tolist())
    ctype = C_TYPES[np.dtype(dtype).name]
    return np.array([f"(({ctype}){name})" for name in names], object).reshape(shape)


def _literal(number: float) -> str:
    if math.isfinite(number):
        return float(number).hex()
    return '__builtin_nan("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inf()"
