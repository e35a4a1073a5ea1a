"""One contract for every algorithm in the table."""

import pytest

from fnrl.testing import check_algorithm
from tests.support import EVERY_FORM, tiny


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
@pytest.mark.parametrize("name", EVERY_FORM)
def test_the_contract_holds(name, compile):
    algo, env = tiny(name)
    # Eagerly both kinds of action are tried; compiled, only the algorithm's shared shape.
    check_algorithm(algo, env if compile else None, compile=compile)
