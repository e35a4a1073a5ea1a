"""`fnrl.Batched` on the real libraries, against their own autoreset."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import fnrl
from fnrl.core import random
from fnrl.envs.batch import episode_seed
from fnrl.envs.source import resolve
from fnrl.experiment.tools.check_env import check_env
from tests.experiment.runs import PPO, same_tensors, stop_at, train

KEYS = torch.tensor([5, 6])
SEEDS = [episode_seed(key, index, 0) for key in KEYS.tolist() for index in range(2)]
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def pool(seeds, name="CartPole-v1", **options):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium(name, num_envs=len(seeds), seed=seeds, num_threads=1, **options)


def atari(seeds, **options):
    vector_env = pytest.importorskip("ale_py.vector_env")
    short = {"max_num_frames_per_episode": 300, "img_height": 12, "img_width": 12}
    return vector_env.AtariVectorEnv("breakout", len(seeds), num_threads=1, **short | options)


def cartpoles(seeds, mode="sync", **options):
    return gym.make_vec("CartPole-v1", len(seeds), mode, **options)


class Walkers(VectorEnv):
    """A simulator in torch. Each walks on from its seed, and is cut after 2 + seed % 3 steps."""

    single_observation_space = spaces.Dict(
        place=spaces.Box(0, np.inf, (1,)), time=spaces.Discrete(5)
    )
    single_action_space = spaces.Box(0, 2, (1,))

    def __init__(self, seeds, mode=AutoresetMode.SAME_STEP, device="cpu"):
        self.num_envs, self.metadata = len(seeds), {"autoreset_mode": mode}
        self.first = torch.tensor(seeds, device=device) % 100

    def observe(self):
        return {"place": self.place.clone(), "time": self.time.clone()}

    def reset(self, *, seed=None, options=None):
        if options is None:
            self.place, self.time = self.first[:, None].float(), torch.zeros_like(self.first)
        else:
            mask = options["reset_mask"]
            self.place[mask], self.time[mask] = self.first[mask, None].float(), 0
        return self.observe(), {}

    def step(self, action):
        assert isinstance(action, torch.Tensor) and action.device == self.place.device
        self.place, self.time = self.place + action, self.time + 1
        final, cut = self.observe(), self.time == 2 + self.first % 3
        if self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP:
            self.reset(options={"reset_mask": cut})
        return self.observe(), action[:, 0], cut & False, cut, {"final_obs": final}


def moves(count):
    return random.randint(random.key(0), (count, 2, 2), 2)


def through_fnrl(make, actions):
    """For each environment, its steps as (obs, next_obs, reward, terminated, truncated)."""
    with closing(resolve(fnrl.Batched(make)).open(KEYS, 2)) as envs:
        steps = [
            [x.clone().flatten(0, 1) for x in (envs.observe().clone(), *envs.step(action, None))]
            for action in actions
        ]
    return [[[x[index].tolist() for x in step] for step in steps] for index in range(4)]


def by_its_own_autoreset(env, seed, actions):
    """One next-step environment's steps, less the calls that only reset."""
    with closing(env):
        obs, steps = env.reset(seed=seed)[0], []
        for action in actions.numpy():
            next_obs, *others, _ = env.step(action[None])
            steps.append([x.ravel().astype(float).tolist() for x in (obs, next_obs)])
            steps[-1] += [x.item() for x in others]
            obs = env.step(action[None])[0] if any(steps[-1][3:]) else next_obs
    return steps


SAME_STEP = {"autoreset_mode": AutoresetMode.SAME_STEP}
# What fnrl is given, the same with next-step autoreset, and the seed that its reset takes.
LIBRARIES = {
    "envpool": (partial(pool, max_episode_steps=20), None, lambda seed: None),
    "envpool's atari": (
        partial(pool, name="Breakout-v5", img_height=12, img_width=12, episodic_life=True),
        None,
        lambda seed: None,
    ),
    "ale": (atari, None, int),
    "ale's same step": (partial(atari, **SAME_STEP), atari, int),
    "sync": (cartpoles, None, int),
    "sync's same step": (partial(cartpoles, vector_kwargs=SAME_STEP), cartpoles, int),
    "async": (partial(cartpoles, mode="async"), cartpoles, int),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARIES)
def test_each_library_gives_its_own_transitions_and_no_reset_call(name):
    make, plain, seeding = LIBRARIES[name]
    assert resolve(fnrl.Batched(make)).findings.independence.ok
    actions = moves(100)
    ours = through_fnrl(make, actions)
    for index in (0, 3):
        env, own = (plain or make)([SEEDS[index]]), actions.flatten(1)[:, index]
        expected = by_its_own_autoreset(env, seeding(SEEDS[index]), own)
        assert ours[index] == expected
        assert any(any(step[3:]) for step in expected[:-1])


def test_gymnasiums_native_cartpole_gives_true_transitions_and_shares_a_generator():
    native = partial(cartpoles, mode="vector_entry_point", max_episode_steps=15)
    assert "share one generator" in resolve(fnrl.Batched(native)).findings.independence.reason
    ours = through_fnrl(native, actions := moves(80))
    single = gym.make("CartPole-v1").unwrapped
    for steps, own in zip(ours, actions.flatten(1).T.tolist(), strict=True):
        elapsed, expected_obs = 0, None
        for (obs, next_obs, reward, terminated, truncated), action in zip(steps, own, strict=True):
            assert obs == expected_obs if elapsed else np.abs(obs).max() <= 0.05
            single.state, single.steps_beyond_terminated = np.array(obs), None
            expected = single.step(action)
            np.testing.assert_allclose(next_obs, expected[0], atol=1e-6)
            assert (reward, terminated, truncated) == (*expected[1:3], elapsed == 14)
            elapsed, expected_obs = 0 if terminated or truncated else elapsed + 1, next_obs
    assert {step[3] for step in ours[0]} == {True, False}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_torch_simulator_never_goes_through_numpy(mode, monkeypatch):
    source = resolve(fnrl.Batched(partial(Walkers, mode=mode)))
    with closing(source.open(KEYS, 2)) as envs, monkeypatch.context() as patch:
        for name in ("numpy", "__array__"):
            patch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("a copy to NumPy"))
        steps = [[x.clone() for x in envs.step(torch.zeros(2, 2, 1), None)] for _ in range(8)]
    next_obs, _, _, truncated = (torch.stack(x).flatten(1, 2) for x in zip(*steps, strict=True))
    for index, first in enumerate(seed % 100 for seed in SEEDS):
        times = [1 + step % (2 + first % 3) for step in range(8)]
        assert next_obs[:, index, 0].tolist() == [first + time for time in times]
        assert next_obs[:, index, 1:].argmax(1).tolist() == times
        assert truncated[:, index].tolist() == [time == 2 + first % 3 for time in times]


@pytest.mark.gpu
@pytest.mark.compiled
def test_a_torch_simulator_trains_on_its_device(device):
    run = train(env=fnrl.Batched(partial(Walkers, device=device)), device=device, compile=True)
    assert set(run.episodes()["length"]) <= {2, 3, 4} and run.scores()["score"].notna().all()


@pytest.mark.parametrize("make", [Walkers, pool])
def test_a_member_does_not_depend_on_its_neighbours_and_counts_only_real_steps(make):
    algo = PPO.replace(rollout_steps=32, normalize_obs=True)
    runs = [train(algo, fnrl.Batched(make), seeds=[1, other], steps=128) for other in (2, 3)]
    assert same_tensors(*(run.members[0].params for run in runs))
    episodes = runs[0].episodes()
    if make is pool:  # CartPole pays 1 for each real step, and 0 for a reset call
        assert len(episodes) and (episodes["return"] == episodes["length"]).all()


def test_a_resume_says_that_it_is_not_exact():
    env = fnrl.Batched(Walkers)
    train(env=env, dir="run", steps=32, callback=stop_at(16))
    with pytest.warns(RuntimeWarning, match="Walkers cannot be restored"):
        run = train(env=env, dir="run", steps=32)
    assert {member.status for member in run.members} == {"finished"}
    assert set(run.episodes()["length"]) <= {2, 3, 4}
    found = check_env(env)
    assert found.train.ok and not found.resume.ok and "new episodes" in found.resume.reason


def test_a_differentiable_simulator_trains():
    class Learned(Walkers):
        def step(self, action):
            return super().step(action * torch.ones(1, requires_grad=True))

    assert same_tensors(*(train(env=fnrl.Batched(e)).members[0].params for e in (Learned, Walkers)))


def test_the_time_limit_is_the_one_given_to_make_vec():
    assert resolve(fnrl.Batched(cartpoles), {"max_episode_steps": 2000}).max_steps == 2000


class IgnoresMask(Walkers):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class LosesFinal(Walkers):
    def step(self, action):
        return *super().step(action)[:4], {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            partial(IgnoresMask, mode=AutoresetMode.NEXT_STEP),
            "IgnoresMask resets environments outs",
        ),
        (LosesFinal, r"LosesFinal .* no info\['final_obs'\]"),
        (lambda seeds: Walkers([0] * 7), "given 2 seeds, but made 7"),
        (lambda seeds: gym.make("CartPole-v1"), "must return a gymnasium.vector.VectorEnv"),
        (lambda: None, "TypeError while being made"),
        (partial(pool, batch_size=1), "leave out batch_size"),
        (
            lambda seeds: gym.wrappers.vector.ClipReward(pool(seeds), 0, 1),
            "EnvPool .* drop ClipReward",
        ),
        (partial(atari, batch_size=1), "leave out batch_size"),
        (
            lambda seeds: gym.wrappers.vector.ClipReward(
                cartpoles(seeds, "vector_entry_point"), 0, 1
            ),
            "CartPoleVectorEnv .* drop ClipReward",
        ),
    ],
)
def test_what_cannot_be_arranged_is_refused_by_name(make, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        train(env=fnrl.Batched(make))
