"""Counter-based random numbers: a draw is a pure function of its key, so it vmaps and compiles."""

from fnrl.core.ordinary.mode import seeded
from fnrl.core.random import bits, fold_in, gumbel, key, normal, permutations, randint, uniform

__all__ = [
    "bits",
    "fold_in",
    "gumbel",
    "key",
    "normal",
    "permutations",
    "randint",
    "seeded",
    "uniform",
]
