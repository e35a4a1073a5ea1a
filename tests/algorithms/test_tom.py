from dataclasses import dataclass

import pytest
import torch

from fnrl import TOM, Transition, random, stack
from fnrl.algorithms.tom import Occupancy, dual_residual
from fnrl.core.tree import take
from fnrl.data.replay import Ring
from fnrl.engine.calls import make_call
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner


@dataclass(frozen=True)
class Table:
    """A tabular Q over a one-hot state and a one-hot action, of two each."""

    def apply(self, weights, x):
        return (x[:, :2] @ weights["table"] * x[:, 2:]).sum(-1)


@pytest.mark.compiled
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("divergence", ["chi", "kl"])
def test_two_states_get_their_exact_weights_whatever_the_reward(divergence):
    """Action j leads to state j. The policy starts in 0 and always picks 1."""
    algo = TOM(divergence=divergence, gamma=0.9, dual_lr=0.02, dual_weight_decay=0)
    obs, action = torch.eye(2)[[0, 0, 1, 1]], torch.eye(2)[[0, 1, 0, 1]]
    always_one, never = torch.eye(2)[[1] * 4], torch.zeros(4, dtype=torch.bool)
    table, start = Learner.of(Net({"table": torch.zeros(2, 2)}, Table())), (obs[:1], action[1:2])
    rows = [
        Transition(obs, action, torch.tensor(reward), action, never, never, {})
        for reward in ([0.0, 0, 0, 0], [2.0, -1, 0.5, -3])
    ]
    settings, call = algo.setting_tensors(), make_call(True)
    dual, *inputs = stack([(table, one, always_one, start, settings) for one in rows])

    dual, _ = call.scan(Occupancy(algo).dual_step, dual, 20_000, *inputs)

    for member, one in enumerate(rows):
        residual = dual_residual(take(dual.params, member), one, always_one, settings)
        weights = Occupancy(algo).weights(residual, settings["uniform_share"])
        torch.testing.assert_close(weights, torch.tensor([0, 0.4, 0, 3.6]), atol=0.02, rtol=0)


def wrapped_ring():
    """Rows 0 to 12 went into 10 places. Each holds its own number; the spare place holds NaN."""
    number = torch.tensor([10, 11, 12, 3, 4, 5, 6, 7, 8, 9, torch.nan])
    column, never = number[:, None], torch.zeros(11, dtype=torch.bool)
    return Ring(Transition(column, column, number, column, never, never, {}), torch.tensor(13))


def test_the_recent_reward_marks_the_newest_rows_after_the_ring_wraps():
    rows = Occupancy(TOM(recent_rows=5)).rewarded_rows(wrapped_ring(), torch.arange(10), None)
    assert torch.equal(rows.reward, (rows.obs[:, 0] >= 8).float())


def test_the_discriminator_learns_to_prefer_the_newest_rows_after_the_ring_wraps():
    algo = TOM(recent_rows=3, discriminator_hidden=(), discriminator_lr=0.05, penalty_coef=0)
    ring, settings = wrapped_ring(), algo.setting_tensors()
    newest = (ring.rows.obs >= 10).float() + 0 * ring.rows.obs
    ring = ring._replace(rows=ring.rows._replace(obs=newest, action=newest, next_obs=newest))
    discriminator = Occupancy(algo).new_discriminator(ring, random.key(0))
    for step in range(40):
        discriminator, _ = Occupancy(algo).discriminator_step(
            discriminator, random.key(step), ring, settings
        )
    reward = Occupancy(algo).rewarded_rows(ring, torch.arange(10), discriminator.params).reward
    assert reward[:3].min() > 1
    assert reward[3:].max() < 0


def test_uniform_share_mixes_each_members_weights_with_ones():
    residual = torch.tensor([[-3.0, 1.0]]).expand(3, 2)
    weights = Occupancy(TOM()).weights(residual, torch.tensor([0, 0.5, 1]))
    assert weights.tolist() == [[0, 2], [0.5, 1.5], [1, 1]]
