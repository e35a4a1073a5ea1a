import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fnrl import Transition
from fnrl.core.tree import take, tree_map
from fnrl.data.normalizers import Experience, Moments
from fnrl.testing import trajectories


@given(trajectories(steps=9, num_envs=2), st.integers(1, 8), st.floats(0, 1))
def test_statistics_are_those_of_everything_seen(rollout, cut, gamma):
    experience = Experience.start(3, 2, obs=True, reward=True)
    experience = tree_map(lambda x: x.double() if x.is_floating_point() else x, experience)
    for part in (slice(cut), slice(cut, None)):
        experience = experience.including(take(rollout, part), gamma)

    running, returns = torch.zeros(2), []
    for reward, ended in zip(rollout.reward, rollout.terminated | rollout.truncated, strict=True):
        returns.append(reward + gamma * running)
        running = returns[-1] * ~ended
    assert experience.steps == 18
    for name, seen in {"obs": rollout.obs.flatten(0, 1), "return": torch.cat(returns)}.items():
        assert_close(experience.moments[name].mean, seen.mean(0))
        assert_close(experience.moments[name].variance, seen.var(0, correction=0))


def test_observations_are_standardised_and_rewards_only_scaled():
    moments = Moments(torch.tensor(9), torch.tensor(1000.0), torch.tensor(4.0))
    experience = Experience(torch.tensor(9), {"obs": moments, "return": moments}, torch.zeros(1))
    x = torch.tensor([1002.0, 6.0])
    batch = experience.normalize(Transition(x, x, x, x + 2, x, x, {}))
    assert batch.obs.tolist() == [1, -10]
    assert batch.next_obs.tolist() == [2, -10]
    assert batch.reward.tolist() == [10, 3]
