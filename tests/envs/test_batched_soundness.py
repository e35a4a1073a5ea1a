"""The check of a `Batched` environment."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import fnrl
from fnrl.envs.source import resolve
from tests import flawed
from tests.envs.test_soundness import OVERRIDE, heard, however_busy_the_machine  # noqa: F401
from tests.experiment.runs import PPO, train

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


class Drifters(VectorEnv):
    """Sound: each drifts for five steps by its action, and by noise from its own generator."""

    single_observation_space, single_action_space = spaces.Box(-99, 99, (1,)), spaces.Discrete(2)
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, seeds):
        self.num_envs, self.generators = len(seeds), self.seeded(seeds)

    def seeded(self, seeds):
        return [np.random.default_rng(seed) for seed in seeds]

    def noise(self, action):
        return np.array([generator.random() for generator in self.generators])

    def reset(self, *, seed=None, options=None):
        self.place, self.time = np.zeros((self.num_envs, 1), np.float32), 0
        return self.place, {}

    def step(self, action):
        final = self.place = self.place + np.float32(action + self.noise(action))[:, None]
        self.time += 1
        cut = np.full(self.num_envs, self.time == 5)
        obs = self.reset()[0] if self.time == 5 else final
        return obs, final[:, 0], cut & False, cut, {"final_obs": final}


class Still(Drifters):
    def noise(self, action):
        return 0.0


class OneGenerator(Drifters):
    """How many numbers it draws depends on the actions."""

    def noise(self, action):
        noise = np.zeros(self.num_envs)
        noise[action == 1] = self.uniform(action.sum())
        return noise

    def uniform(self, count):
        return self.generators[0].random(count)


class GlobalGenerator(OneGenerator):
    def uniform(self, count):
        return np.random.random(count)


class FixedSeed(Drifters):
    def seeded(self, seeds):
        return [np.random.default_rng(5) for _ in seeds]


class SeededByIndex(Drifters):
    """As with a simulator in C++, whose generators Python cannot see."""

    def seeded(self, seeds):
        return [iter(np.random.default_rng(index).random(2000)) for index in range(len(seeds))]

    def noise(self, action):
        return np.array([next(draws) for draws in self.generators])


class FixedInReset(Drifters):
    def reset(self, *, seed=None, options=None):
        self.generators = [np.random.default_rng(42) for _ in self.generators]
        return super().reset()


class PaysLate(FixedSeed):
    def step(self, action):
        self.time += 1
        ended = np.full(self.num_envs, self.time % 100 == 0)
        reward = self.noise(action) if ended[0] else np.zeros(self.num_envs)
        return self.place, reward, ended, ended & False, {"final_obs": self.place}


class Unseeded(Drifters):
    def seeded(self, seeds):
        return [np.random.default_rng() for _ in seeds]


class Coupled(Drifters):
    def noise(self, action):
        return super().noise(action) + action.mean()


def synced(env):
    return lambda seeds: SyncVectorEnv([env] * len(seeds))


def pool(seeds, seeding):
    envpool = pytest.importorskip("envpool")
    how = {"none": {}, "first": {"seed": seeds[0]}, "each": {"seed": seeds}}[seeding]
    return envpool.make_gymnasium("CartPole-v1", num_envs=len(seeds), num_threads=1, **how)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(pool, seeding="none"), "in the same way for any seeds.*EnvPool's seed=seeds"),
        (SeededByIndex, "in the same way for any seeds"),
        (FixedSeed, "FixedSeed.generators, a generator with a fixed seed"),
        (synced(flawed.OwnGenerator), "OwnGenerator.generator, a generator with a fixed seed"),
        (synced(flawed.FixedNoise), "FixedNoise.weather, a generator with a fixed seed"),
        (FixedInReset, "FixedInReset.generators, a generator with a fixed seed"),
        (PaysLate, "PaysLate.generators, a generator with a fixed seed"),
        (synced(flawed.LatePot), "share the class attribute LateCounted.steps, so"),
        (synced(flawed.Seeds42), "reset gives Seeds42.np_random a fixed seed"),
        (synced(flawed.SeedsGlobal), "reset gives NumPy's global generator a fixed seed"),
        (Unseeded, "no result can be repeated"),
        (synced(flawed.Entropic), "no result can be repeated"),
        (Coupled, "one's actions changed another's results"),
        (synced(flawed.ClassAttribute), "share the class attribute ClassAttribute.board, so"),
        (synced(flawed.SharedClock), "share the class attribute SharedClock.clock, so"),
        (synced(flawed.ModuleGenerator), "share a generator, the module global DICE, so"),
        (synced(flawed.PastTheEnd), "becomes all zeros"),
    ],
)
def test_a_simulator_whose_results_would_be_false_is_refused_for_its_true_cause(make, cause):
    with pytest.raises(fnrl.FnrlError, match=f"{cause}.*{OVERRIDE}"):
        train(env=fnrl.Batched(make))


def test_environments_that_share_state_are_found_under_an_action_mask_too():
    class Masked(Coupled):
        single_observation_space = spaces.Dict(
            action_mask=spaces.MultiBinary(2), place=Drifters.single_observation_space
        )

        def shown(self, place):
            return {"action_mask": np.ones((self.num_envs, 2), np.int8), "place": place}

        def reset(self, **how):
            return self.shown(super().reset()[0]), {}

        def step(self, action):
            _, *outcome, info = super().step(action)
            return self.shown(self.place), *outcome, {"final_obs": self.shown(info["final_obs"])}

    with pytest.raises(fnrl.FnrlError, match="one's actions changed another's results"):
        train(PPO.replace(action_mask=True), fnrl.Batched(Masked))


def test_a_sound_simulator_is_made_twice():
    sizes = []
    source = resolve(fnrl.Batched(lambda seeds: sizes.append(len(seeds)) or Drifters(seeds)))
    assert (source.findings.independence.ok, sizes) == (True, [2, 3])


def one_generator_for_all(seeds):
    class Shares(flawed.Lottery):
        def draw(self):
            return generator.uniform(0, 10)

    generator = np.random.default_rng(seeds[0])
    return synced(Shares)(seeds)


@pytest.mark.parametrize(
    "make",
    [
        OneGenerator,
        GlobalGenerator,
        one_generator_for_all,
        partial(pool, seeding="first"),
        lambda seeds: gym.make_vec("CartPole-v1", len(seeds), "vector_entry_point"),
    ],
)
def test_one_generator_for_a_whole_batch_trains_with_a_warning(make):
    run, messages = heard(lambda: train(env=fnrl.Batched(make), steps=8))

    assert run.members[0].status == "finished"
    assert sum("share one generator" in text for text in messages) == 1


@pytest.mark.parametrize(
    "make",
    [
        Drifters,
        Still,
        partial(pool, seeding="each"),
        *map(synced, [flawed.Counted, flawed.Fixed, flawed.Curriculum, flawed.Global]),
        *map(synced, [flawed.FixedMap, flawed.FixedColours]),
    ],
)
def test_a_sound_simulator_trains_with_no_warning(make):
    _, messages = heard(lambda: train(env=fnrl.Batched(make), steps=8))

    assert [text for text in messages if "precision lowered" not in text] == []
