"""The ordinary torch that users write, in the code that an H100 would run."""

import pytest

pytest.importorskip("triton")

from tests.core import test_ordinary_torch as ordinary
from tests.engine.triton.device import interpreted_call

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings(r"ignore:\s*Online softmax")]


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    with interpreted_call(sums_may_vary=True) as (call, counts):
        monkeypatch.setattr(ordinary, "make_call", lambda *_: call)
        yield
    assert counts["launches"]


@pytest.mark.parametrize("group", ordinary.GROUPS)
def test_values_and_gradients(group, float64):
    ordinary.test_values_and_gradients_are_plain_torchs(group, True, "cpu", float64)


def test_a_transformer(float64):
    ordinary.test_a_transformer_with_masks_learns_and_acts(True, "cpu", float64)


def test_checks_of_arguments():
    ordinary.test_torchs_checks_of_arguments_still_raise_unless_a_member_has_diverged(True, "cpu")
