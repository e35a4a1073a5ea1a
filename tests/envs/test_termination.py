import gymnasium as gym
import numpy as np
import pytest
import torch

from fnrl.envs.termination import MUJOCO_RULES, RULES, never


@pytest.mark.slow
@pytest.mark.parametrize("env_id", [*(f"{name}-v5" for name in MUJOCO_RULES), "Pendulum-v1"])
def test_rules_agree_with_the_real_flags(env_id):
    pytest.importorskip("mujoco")
    env, rule, rows = gym.make(env_id), RULES.get(env_id), []
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    for _ in range(600):
        action = env.action_space.sample()
        next_obs, _, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    *inputs, flags = (torch.tensor(np.array(column)) for column in zip(*rows, strict=True))

    assert torch.equal(rule(*inputs), flags)
    assert torch.equal(torch.func.vmap(rule)(*inputs), flags)
    assert flags.any() == (rule is not never)


@pytest.mark.parametrize(
    ("env_id", "healthy"),
    [
        ("Hopper-v5", [1.2, 0, 0, 0, 0]),
        ("Walker2d-v5", [1.2, 0, 0, 0, 0]),
        ("Ant-v5", [0.5, 0, 0, 0, 0]),
        ("Humanoid-v5", [1.4, 0, 0, 0, 0]),
        ("InvertedPendulum-v5", [0, 0, 0]),
        ("InvertedDoublePendulum-v5", [0, 0, 0, 1, 1]),
    ],
)
def test_a_non_finite_prediction_terminates(env_id, healthy):
    obs = torch.tensor([[*healthy, last] for last in (0.0, torch.nan, torch.inf)])
    assert RULES.get(env_id)(obs, None, obs).tolist() == [False, True, True]


@pytest.mark.parametrize("env_id", [None, "CartPole-v1", "HumanoidStandup-v5", "mine/Hopper-v5"])
def test_other_tasks_have_no_rule(env_id):
    assert RULES.get(env_id) is None
