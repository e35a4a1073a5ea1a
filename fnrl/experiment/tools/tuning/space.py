"""What a study may try. A *draw* has a number for each range, and an index for each list."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.core.spaces import one_line
from fnrl.experiment.store.descriptions import Describer
from fnrl.experiment.store.identity import Json

MAX_SETTINGS, MAX_CHOICES = 100, 10_000
_COMPANIONS = 30  # draws of the other settings, with which a value may be valid
_FORMS = "a range such as (0.8, 1.0) or (1e-5, 1e-2, 'log'), or a list of choices such as [2, 4]"

Draw = dict[str, Any]
Sample = tuple[dict[str, Any], Algorithm]  # a point, and the algorithm there


class Range(NamedTuple):
    """Of whole numbers if its bounds are ints."""

    low: float
    high: float
    log: bool


@dataclass(frozen=True)
class Space:
    algo: Algorithm
    axes: dict[str, Range | list[Any]]

    @classmethod
    def of(cls, algo: Algorithm, given: Any) -> "Space":
        """Refuses a bound or a choice that the algorithm takes with none of the other values."""
        is_table = isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
        if not is_table or not 0 < len(given) <= MAX_SETTINGS:
            raise FnrlError(
                f"space must be a dict with 1 to {MAX_SETTINGS} settings, each {_FORMS}"
            )
        space = cls(algo, {key: _axis(algo, key, values) for key, values in given.items()})
        generator = np.random.default_rng(0)
        for key, axis in space.axes.items():
            for value in axis[:2] if isinstance(axis, Range) else range(len(axis)):
                errors = (
                    space.objection(space.random(generator) | {key: value})
                    for _ in range(_COMPANIONS)
                )
                if (first := next(errors)) and all(errors):
                    raise FnrlError(f"in space: {first}") from first
        return space

    def samples(self, count: int = _COMPANIONS, first: Iterable[Draw] = ()) -> list[Sample]:
        """The valid ones of random points: one with each of the draws `first`, then `count`."""
        generator, found = np.random.default_rng(0), []
        for fixed in [*first, *[{}] * count]:
            point = self.point(self.random(generator) | fixed)
            with suppress(FnrlError):
                found.append((point, self.algo.replace(**point)))
        return found

    def point(self, draw: Draw) -> dict[str, Any]:
        return {k: draw[k] if isinstance(x, Range) else x[draw[k]] for k, x in self.axes.items()}

    def objection(self, draw: Draw) -> FnrlError | None:
        """Why the algorithm refuses that combination, if it does."""
        try:
            self.algo.replace(**self.point(draw))
        except FnrlError as error:
            return error
        return None

    def random(self, generator: np.random.Generator) -> Draw:
        def drawn(axis: Range | list[Any]) -> Any:
            if not isinstance(axis, Range):
                return int(generator.integers(len(axis)))
            there, back = (math.log, math.exp) if axis.log else (float, float)
            half = 0.5 * isinstance(axis.low, int)
            value = back(generator.uniform(there(axis.low - half), there(axis.high + half)))
            return min(max(round(value) if half else value, axis.low), axis.high)

        return {key: drawn(axis) for key, axis in self.axes.items()}

    def static_samples(self, count: int) -> list[Algorithm]:
        """Valid random points, with each range at each of its ends. None if all axes are swept."""
        if self.axes.keys() <= self.algo.swept_settings().keys():
            return []
        ranges = {key: axis for key, axis in self.axes.items() if isinstance(axis, Range)}
        ends = [{key: end} for key, axis in ranges.items() for end in axis[:2]]
        ends += [{key: axis.high for key, axis in ranges.items()}]
        return [algo for _, algo in self.samples(count, ends * _COMPANIONS)]

    def described(self) -> Json:
        describe = Describer()
        return {
            key: axis._asdict() if isinstance(axis, Range) else describe(axis)
            for key, axis in self.axes.items()
        }


def _axis(algo: Algorithm, key: str, given: Any) -> Range | list[Any]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(given, list | range) and 0 < len(given) <= MAX_CHOICES:
        if len({repr(choice) for choice in map(Describer(), given)}) < len(given):
            raise FnrlError(f"space[{key!r}] has a choice twice; remove one")
        return list(given)
    is_range = isinstance(given, tuple) and len(given) in (2, 3)
    is_range = is_range and all(isinstance(x, Real) and type(x) is not bool for x in given[:2])
    if not is_range or any(str(scale).lower() != "log" for scale in given[2:]):
        raise FnrlError(f"space[{key!r}] must be {_FORMS}; got {one_line(given):.80}")
    low, high, *scale = given
    if not ((0 if scale else -math.inf) < low < high < math.inf):
        raise FnrlError(f"space[{key!r}] needs finite bounds with {'0 < ' * len(scale)}low < high")
    is_whole = low == int(low) and high == int(high) and not _is_swept(algo, key, low)
    kind = int if is_whole else float
    return Range(kind(low), kind(high), bool(scale))


def _is_swept(algo: Algorithm, key: str, value: float) -> bool:
    """Then it takes any real number, even if its range is written (0, 1)."""
    try:
        return key in algo.replace(**{key: value}).swept_settings()
    except FnrlError:
        return key in algo.swept_settings()
