"""Whole training loops build for macOS. The operator tests do so through their `target`."""

import pytest

from tests.engine.cpu.macos import MACS
from tests.support import trained

pytestmark = [pytest.mark.compiled, pytest.mark.targets, pytest.mark.usefixtures("target")]


@pytest.mark.filterwarnings("error::RuntimeWarning")  # that of a phase which fails to build
@pytest.mark.parametrize("target", MACS, indirect=True)
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_every_phase_of_training_builds_for_a_mac(name):
    built = trained(name, [0, 1], compile=True).call.compilations

    assert {each.backend for each in built} == {"kernel"}
