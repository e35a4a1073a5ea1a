import torch
from torch.func import grad

from fnrl.engine.calls import make_call
from fnrl.engine.eager import Eager

MEMBERS = 2


def normal(*shape, dtype=torch.float32, seed=0):
    """Data for every member, in which each shape and seed gives other numbers."""
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    return torch.randn(MEMBERS, *shape, generator=generator, dtype=dtype)


def integers(low, high, *shape, seed=0):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    return torch.randint(low, high, (MEMBERS, *shape), generator=generator)


def on_kernel(function, *args):
    """`function` for every member, through the member-loop kernel and nothing else."""
    call = make_call(True)
    result = call(function, *args)
    [record] = call.compilations
    assert record.backend == "kernel", record.fallback
    return result


def assert_cases_match_torch(cases, *args, **tolerance):
    """Compiles the named functions of `args` as one phase. A mismatch names its case."""

    def every(*args):
        return {name: case(*args) for name, case in cases.items()}

    actual, expected = on_kernel(every, *args), Eager()(every, *args)
    wrong = []
    for name in cases:
        try:
            torch.testing.assert_close(actual[name], expected[name], equal_nan=True, **tolerance)
        except AssertionError as error:
            wrong.append(f"{name}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)


def slope(function):
    return grad(lambda x: function(x).sin().sum())


def with_derivatives(function):
    """Its value, its gradient, and its Hessian times a vector."""
    return lambda x: (function(x), slope(function)(x), slope(slope(function))(x))
