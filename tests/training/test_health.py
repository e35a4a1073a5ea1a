import math

import pytest
import torch
from torch import nn

from tests.experiment.runs import PPO, SAC, Point, train
from tests.support import tiny


class Scaled(nn.Module):
    """A critic with a learned output scale."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer, self.scale = nn.Linear(inputs, outputs), nn.Parameter(torch.tensor(20_000.0))

    def forward(self, x):
        return self.layer(x) * self.scale


class Shifted(nn.Linear):
    """A network whose large bias is taken off again."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        nn.init.constant_(self.bias, 50_000.0)

    def forward(self, x):
        return super().forward(x) - 50_000.0


@pytest.mark.parametrize(
    "algo", [PPO.replace(critic_network=Scaled), SAC.replace(actor_network=Shifted)]
)
def test_a_large_weight_is_not_divergence(algo):
    (member,) = train(algo, Point, seeds=1).members
    assert max(weight.abs().max() for weight in member.params.values()) > 19_000
    assert member.status == "finished" and math.isfinite(member.score)


@pytest.mark.parametrize("name", ["ppo", "trpo", "sac", "td3", "dqn"])
def test_a_member_that_blows_up_has_no_score(name):
    with pytest.warns(RuntimeWarning, match="1 of 2 members diverged"):
        calm, wild = train(*tiny(name), grid={"lr": [1e-3, 1e20]}, seeds=1, steps=48).members
    assert (calm.status, wild.status) == ("finished", "diverged")
    assert math.isfinite(calm.score) and math.isnan(wild.score)
