"""Random programs that Inductor gets wrong, or fails on, when it is left as it comes."""

import pytest

from tests.engine import differential

pytestmark = [pytest.mark.compiled, pytest.mark.inductor]


@pytest.mark.parametrize(
    ("seed", "verdict"),
    [
        pytest.param(13025, "stopped", id="a view after a write through a transpose"),
        pytest.param(13084, "equal", id="outer loops fused across a scatter"),
        pytest.param(13139, "equal", id="a read moved before its scatter"),
    ],
)
def test_it_ends_as_it_does_in_plain_torch(seed, verdict):
    assert differential.check(seed, "inductor") == verdict
