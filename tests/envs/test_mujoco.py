"""`mujoco.batch` against Gymnasium's own tasks."""

import importlib.util
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from fnrl.core import random
from fnrl.envs.mujoco import eligibility, tasks
from fnrl.envs.source import resolve
from tests.experiment.runs import assert_same_run, stop_at, train

pytest.importorskip("mujoco.batch")
import mujoco

from fnrl.envs.mujoco.simulations import Simulations

ASSETS = Path(gym.__file__).parent / "envs" / "mujoco" / "assets"
NAMES = [name.removesuffix("Env") for name in tasks.TASKS]
KEYS = torch.tensor([3, -4])
KEEP_POSITIONS = {"exclude_current_positions_from_observation": False}
OTHER_ARGUMENTS = {
    "Ant": KEEP_POSITIONS
    | {
        "main_body": "front_left_leg",
        "contact_force_range": (-3, 0.5),
        "contact_cost_weight": 0.1,
        "healthy_z_range": (0.4, 0.9),
        "include_cfrc_ext_in_observation": False,
    },
    "HalfCheetah": KEEP_POSITIONS | {"ctrl_cost_weight": np.float64(0.3), "frame_skip": 2},
    "Hopper": {"healthy_state_range": (-2, 2), "terminate_when_unhealthy": False},
    "Humanoid": KEEP_POSITIONS
    | {"include_cvel_in_observation": False, "contact_cost_range": (0.001, 0.01)},
    "HumanoidStandup": {"uph_cost_weight": 3, "include_cinert_in_observation": False},
    "InvertedDoublePendulum": {"healthy_reward": 2, "reset_noise_scale": 0.5},
    "InvertedPendulum": {"frame_skip": 1},
    "Pusher": {"reward_near_weight": 2.0, "reward_dist_weight": 0.3},
    "Reacher": {"reward_control_weight": 0.7, "reward_dist_weight": 2},
    "Swimmer": KEEP_POSITIONS | {"forward_reward_weight": 3.0},
    "Walker2d": {"healthy_angle_range": (-0.1, 0.3), "healthy_reward": 0.5},
}
CASES = [(name, kwargs) for name in NAMES for kwargs in ({}, OTHER_ARGUMENTS[name])]


def actions(source, steps, seed=0):
    return random.uniform(random.key(seed), (steps, 2, 2, *source.action_space.shape), -1.2, 1.2)


def play(envs, moves, active=None):
    steps = [[x.clone() for x in (*envs.step(move, active), envs.observe())] for move in moves]
    return [torch.stack(column) for column in zip(*steps, strict=True)]


def edited(tmp_path, name, old, new):
    text = (ASSETS / name).read_text()
    assert old in text
    (tmp_path / name).write_text(text.replace(old, new, 1))
    return str(tmp_path / name)


def assert_as_the_bridge(source, steps=70):
    assert (source.stepping, source.why_bridged) == ("mujoco.batch", None)
    results = []
    for each in (source, replace(source, stepping="gymnasium")):
        with closing(each.open(KEYS, 2)) as envs:
            first, moves = envs.observe().clone(), actions(source, steps)
            resting = play(envs, moves[:3], torch.tensor([False, True]))
            results.append([first, *resting, *play(envs, moves)])
    for index, (ours, theirs) in enumerate(zip(*results, strict=True)):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9 if index in (2, 7) else 0)
    assert (results[0][8] | results[0][9]).any(0).all()


@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_a_task_gives_gymnasiums_numbers_across_resets(name, kwargs, float64):
    assert_as_the_bridge(resolve(f"{name}-v5", kwargs | {"max_episode_steps": 40}))


def test_a_model_file_of_the_users(tmp_path, float64):
    path = edited(tmp_path, "hopper.xml", 'gear="200.0"', 'gear="50.0"')
    assert_as_the_bridge(resolve("Hopper-v5", {"xml_file": path, "max_episode_steps": 40}))


@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_info_is_gymnasiums(name, kwargs):
    with gym.make(f"{name}-v5", **kwargs) as env:
        batch = Simulations(env, 2)
        for index in (0, 1):
            batch.reset(index, seed=index)
        env.reset(seed=1)
        env.action_space.seed(0)
        for _ in range(40):
            action = env.action_space.sample()
            batch.step(np.stack([-action, action]))
            info = env.unwrapped.step(action)[-1]
            assert batch.info().keys() == info.keys()
            for key, values in batch.info().items():
                np.testing.assert_allclose(values[1], info[key], rtol=0, atol=1e-9, err_msg=key)


@pytest.mark.parametrize("name", ["Ant", "Humanoid", "Hopper", "InvertedDoublePendulum"])
def test_a_snapshot_holds_the_physics(name):
    source = resolve(f"{name}-v5", {"max_episode_steps": 45})
    with closing(source.open(KEYS, 2)) as envs, closing(source.open(KEYS, 2)) as resumed:
        play(envs, actions(source, 30))
        assert not resumed.restore(envs.snapshot()).any()
        assert resumed.observe().equal(envs.observe())
        later = actions(source, 30, seed=1)
        assert all(map(torch.equal, play(envs, later), play(resumed, later)))


def test_threads_change_no_bit():
    source = resolve("Ant-v5")
    with closing(source.open(KEYS, 2)) as one, closing(source.open(KEYS, 2, 3)) as three:
        moves = actions(source, 30)
        assert all(map(torch.equal, play(one, moves), play(three, moves)))


def test_a_failed_simulation_is_cut_and_harms_no_other():
    source = resolve("Ant-v5")
    with closing(source.open(KEYS, 2)) as envs, closing(source.open(KEYS, 2)) as sound:
        # MuJoCo raises an error for an integrator that it does not have.
        integrators = envs.simulations._batch.expand("opt.integrator")
        before, usual, moves = envs.observe().clone(), integrators[0].copy(), actions(source, 5)
        integrators[1] = 99
        with pytest.warns(RuntimeWarning, match=r"failed 1 steps after reset\(seed=\d+\).*integ"):
            next_obs, reward, terminated, truncated, obs = play(envs, moves[:1])
        integrators[1] = usual
        later, expected = play(envs, moves[1:]), play(sound, moves)
    assert truncated[0].tolist() == [[False, True], [False, False]] and not terminated.any()
    assert reward[0, 0, 1] == 0 and next_obs[0, 0, 1].equal(before[0, 1])
    assert not obs[0, 0, 1].equal(before[0, 1])
    for ours, theirs in zip(later, expected, strict=True):
        assert ours.flatten(1, 2)[:, [0, 2, 3]].equal(theirs[1:].flatten(1, 2)[:, [0, 2, 3]])
        assert ours.isfinite().all()


def test_a_failed_simulation_has_no_return_to_score():
    source = resolve("Ant-v5").scored()
    with closing(source.open(KEYS, 2)) as envs, pytest.warns(RuntimeWarning, match="failed"):
        envs.simulations._batch.expand("opt.integrator")[1] = 99
        reward = play(envs, actions(source, 1))[1]
    assert reward[0].isnan().tolist() == [[False, True], [False, False]]


def test_the_bridge_serves_what_cannot_be_batched(monkeypatch):
    def why(*arguments):
        source = resolve(*arguments)
        assert source.stepping == "gymnasium"
        return source.why_bridged

    assert "factory" in why(lambda: gym.make("Hopper-v5"))
    assert "does not take width" in why("Hopper-v5", {"width": 100})
    assert why("CartPole-v1", {"sutton_barto_reward": True}) is None
    assert "v5" in why("Hopper-v4")
    wrapped = gym.wrappers.ClipReward(gym.make("Hopper-v5"), 0, 1).spec
    monkeypatch.setitem(gym.registry, "Clipped-v0", replace(wrapped, id="Clipped-v0"))
    assert "ClipReward" in why("Clipped-v0")
    with monkeypatch.context() as patch:
        patch.setattr(tasks.Hopper, "is_healthy", lambda self, d: d.qpos[:, 1] < 0)
        assert "other numbers" in why("Hopper-v5")
    older = lambda name: name != "mujoco.batch" and importlib.util.find_spec(name)  # noqa: E731
    monkeypatch.setattr(eligibility, "find_spec", older)
    assert "upgrade" in why("Hopper-v5")


def test_mujocos_clock_runs_again_once_the_batches_are_closed():
    source = resolve("Hopper-v5")
    with closing(source.open(KEYS, 1)):
        source.open(KEYS, 1).close()
        assert mujoco.get_mjcb_time() is not None
    assert mujoco.get_mjcb_time() is None


def test_a_run_says_how_it_steps_and_resumes_exactly(capsys):
    options = {"env_kwargs": {"max_episode_steps": 7}, "steps": 32}
    train(env="Ant-v5", dir="unbroken", **options)
    train(env="Ant-v5", dir="run", callback=stop_at(16), **options)
    train(env="Ant-v5", dir="run", progress=True, **options)
    assert "Ant-v5 steps through mujoco.batch" in capsys.readouterr().err
    assert '"stepping": "mujoco.batch"' in Path("run/run.json").read_text()
    assert_same_run("run", "unbroken")
