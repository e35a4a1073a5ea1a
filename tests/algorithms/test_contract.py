"""One contract for every algorithm in the table."""

import pytest

from fnrl.algorithms.table import ALGORITHMS
from fnrl.testing import check_algorithm
from tests.support import tiny

OTHER_FORMS = [
    ("ppo", {"state_dependent_std": True, "squash": True, "value_clip": 0.1, "target_kl": 1e-4}),
    ("ppo", {"philosophers": 2, "swap_every": 1}),
    ("trpo", {"critic_fit": "lbfgs"}),
    ("sac", {"alpha_form": "raw", "max_grad_norm": 0.1}),
    ("dqn", {"double": True}),
]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
@pytest.mark.parametrize(("name", "changes"), [(name, {}) for name in ALGORITHMS] + OTHER_FORMS)
def test_the_contract_holds(name, changes, compile):
    algo, env = tiny(name)
    # Eagerly both kinds of action are tried; compiled, only the algorithm's shared shape.
    check_algorithm(algo.replace(**changes), env if compile else None, compile=compile)
