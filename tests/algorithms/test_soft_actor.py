"""SAC and SACV, beyond their golden vectors."""

import pytest
import torch

from fnrl import SAC, SACV, FnrlError, random
from tests.algorithms.off_policy_support import assert_same, constant, first_state, rows


def updated(algo, state=None, batch=None):
    state = state or first_state(algo)
    return algo.update(state, batch or rows(4), algo.update_noise(state, random.key(1)))


def test_the_raw_temperature_stops_at_its_floor():
    settings = {"hidden": (4,), "batch_size": 4, "alpha_form": "raw", "alpha_min": 0.01}
    _, metrics = updated(SAC(**settings, alpha=0.1, alpha_lr=1, target_entropy=-50))
    assert metrics["alpha"].item() == pytest.approx(0.01)


def test_a_temperature_rate_of_zero_keeps_it_fixed():
    algo = SAC(hidden=(4,), batch_size=4, alpha=0.3, alpha_lr=0)
    assert_same(updated(algo)[0].temperature.params, first_state(algo).temperature.params)


def test_the_temperature_of_sacv_weighs_the_entropy():
    cold, warm = (updated(SACV(hidden=(4,), batch_size=4, alpha=alpha))[1] for alpha in (0, 2))
    torch.testing.assert_close(cold["actor_loss"] - warm["actor_loss"], 2 * warm["entropy"])


@pytest.mark.parametrize(("flag", "target"), [("truncated", 5.5), ("terminated", 1.0)])
def test_sacv_bootstraps_from_the_value_target_unless_terminated(flag, target):
    algo = SACV(hidden=(4,), batch_size=4, gamma=0.9, critic_loss=lambda q, y: (0 * q + y).mean())
    state = first_state(algo)
    state = state._replace(value_target=constant(state.value_target, 5.0))
    batch = rows(4)._replace(reward=torch.ones(4), **{flag: torch.ones(4, dtype=torch.bool)})
    assert updated(algo, state, batch)[1]["critic_loss"].tolist() == pytest.approx([target] * 2)


def test_an_empty_range_of_the_log_std_is_refused():
    with pytest.raises(FnrlError, match="above log_std_max"):
        SAC(log_std_min=3)
