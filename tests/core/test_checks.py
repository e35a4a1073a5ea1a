import pytest
import torch
from torch.func import grad, vmap

from fnrl.core.checks import KINDS, Checks, Kind, require
from fnrl.core.errors import FnrlError


def root(x):
    require(x >= 0, "a root needs x >= 0", x)
    return x.sqrt().sum()


@pytest.mark.parametrize("function", [root, grad(root), vmap(grad(root))])
def test_outside_a_phase_a_check_raises_at_once(function):
    function(torch.ones(2))
    with pytest.raises(FnrlError, match=r"test_checks.py:10: a root needs x >= 0"):
        function(torch.tensor([1.0, -1.0]))


def test_each_member_gets_the_code_of_its_first_failure_from_beneath_transforms():
    problems = {}

    def member(x):
        with Checks(problems) as checks:
            vmap(grad(root))(x)
            require(x < 5, "too large")
        return checks.code()

    rows = torch.tensor([[1.0, 2.0], [9.0, -1.0], [1.0, 9.0], [1.0, torch.nan]])
    found = [divmod(code, KINDS) for code in vmap(member)(rows).tolist()]
    assert found == [(0, 0), (1, Kind.CERTAIN), (2, Kind.DOUBTFUL), (1, Kind.DIVERGED)]
    assert [each.split(": ")[-1] for each in problems] == ["a root needs x >= 0", "too large"]
