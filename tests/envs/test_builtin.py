import gymnasium as gym
import numpy as np
import pytest
import torch

from fnrl.core import random
from fnrl.envs.tensor.builtin import OWN_TASKS, TWINS
from fnrl.envs.tensor.env import TensorBatch

each_twin = pytest.mark.parametrize("env_id", TWINS)

# Wide enough to reach every limit, wall and goal.
STATE_RANGES = {
    "Acrobot-v1": ([-np.pi, -np.pi, -12, -28], [np.pi, np.pi, 12, 28]),
    "CartPole-v1": ([-2.6, -3, -0.23, -3], [2.6, 3, 0.23, 3]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-np.pi, -8], [np.pi, 8]),
}


def as_state(twin, values):
    """The twin's state for Gymnasium's state vector, or for a batch of them."""
    values = torch.tensor(values, dtype=torch.float64)
    return values.unbind(-1) if isinstance(twin.reset(random.key(0)), tuple) else values


@each_twin
def test_spaces_and_time_limit_equal_gymnasiums(env_id):
    twin, real = TWINS[env_id], gym.make(env_id)
    assert twin.observation_space == real.observation_space
    assert twin.action_space == real.action_space
    assert twin.max_steps == real.spec.max_episode_steps


@each_twin
def test_a_step_from_anywhere_equals_gymnasiums(env_id):
    twin, real = TWINS[env_id], gym.make(env_id).unwrapped
    low, high = STATE_RANGES[env_id]
    starts = np.random.default_rng(0).uniform(low, high, (500, len(low)))
    real.action_space.seed(0)
    actions = np.array([real.action_space.sample() for _ in starts])
    expected = []
    for start, action in zip(starts, actions, strict=True):
        real.reset()
        real.state = start.copy()
        expected.append(real.step(action)[:3])

    def step(state, action):
        state, reward, terminated = twin.step(state, action, random.key(0))
        return twin.observe(state), torch.as_tensor(reward), torch.as_tensor(terminated)

    results = torch.func.vmap(step)(as_state(twin, starts), torch.tensor(actions))

    for got, wanted in zip(results, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(got.double(), np.array(wanted, float), rtol=1e-5, atol=1e-6)
    assert results[2].any() == (env_id != "Pendulum-v1")


@each_twin
def test_an_episode_follows_gymnasiums_step_for_step(env_id):
    twin, real = TWINS[env_id], gym.make(env_id)
    real.reset(seed=1)
    real.action_space.seed(1)
    state, key = as_state(twin, real.unwrapped.state), random.key(0)
    for _ in range(150):
        action = real.action_space.sample()
        obs, reward, terminated, _, _ = real.step(action)
        state, twin_reward, twin_terminated = twin.step(state, torch.tensor(action), key)
        np.testing.assert_allclose(twin.observe(state), obs, atol=1e-4)
        assert float(twin_reward) == pytest.approx(reward, abs=1e-4)
        assert twin_terminated == terminated
        if terminated:
            break


@each_twin
def test_first_observations_are_distributed_as_gymnasiums(env_id):
    real = gym.make(env_id)
    real.reset(seed=0)
    expected = np.array([real.reset()[0] for _ in range(2000)])
    obs = TensorBatch(TWINS[env_id], 2000).start(random.key(0)).obs.numpy()

    gap = np.abs(np.sort(obs, 0) - np.sort(expected, 0))
    spread = np.ptp(expected, axis=0)
    assert (gap.mean(0) <= 0.03 * spread).all()
    assert (gap[[0, -1]] <= 0.01 * spread).all()


def play(env, policy):
    """Discounted returns of 512 first episodes, and the stages that the first one passed."""
    batch = TensorBatch(env, 512)
    state, total, alive, stages = batch.start(random.key(0)), 0, True, []
    for t in range(env.max_steps):
        stages.append(int(state.state["stage"][0]))
        state, outcome = batch.step(state, policy(**state.state))
        total = total + 0.9**t * outcome.reward * alive
        alive = ~outcome.terminated & alive
        if not alive.any():
            break
    return total, stages


@pytest.mark.parametrize(("first_move", "value", "length"), [(1, 0.729, 4), (0, 0.5593, 8)])
def test_corridor_returns(first_move, value, length):
    def policy(stage, state):
        return torch.where(stage == 0, first_move, (state < 5).long())

    total, stages = play(OWN_TASKS["fnrl/StagedCorridor-v0"], policy)
    assert float(total[0]) == pytest.approx(value, abs=1e-4)
    assert stages == [0, 0, 0] + [1] * (length - 3)


@pytest.mark.parametrize(
    ("gains", "cost"), [((0.218329, 0.310345, 0.5), 0.218329), ((0, 0, 0.5), 0.81 * 0.5)]
)
def test_point_returns(gains, cost):
    env = OWN_TASKS["fnrl/StagedPoint-v0"]
    start = TensorBatch(env, 512).start(random.key(0)).state["state"]

    total, stages = play(env, lambda stage, state: -torch.tensor(gains)[stage, None] * state)

    torch.testing.assert_close(total, -cost * start[:, 0] ** 2)
    assert float(start.square().mean()) == pytest.approx(1 / 3, abs=0.04)
    assert stages == [0, 1, 2]
