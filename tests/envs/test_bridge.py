import os
from contextlib import closing
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from hypothesis import given
from hypothesis import strategies as st

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import describe_actions
from fnrl.core.tree import tree_map
from fnrl.envs.batch import episode_seed
from fnrl.envs.gymnasium import action_log, bridge
from tests.envs.toys import Counter, Drifting, Faulty

KEYS = torch.tensor([0, -1])
COUNTERS = [partial(Counter, 3), partial(Counter, 2)]
each_mode = pytest.mark.parametrize("mode", AutoresetMode)


class Bridge(bridge.Bridge):
    """Gives copies, since a step overwrites the last one's arrays."""

    def step(self, *arguments, **keywords):
        return tree_map(np.copy, super().step(*arguments, **keywords))


def recording(make):
    """A factory, and the list of what it has made."""
    made = []
    return lambda: made.append(make()) or made[-1], made


def advance(batch, steps):
    return [batch.step(np.zeros(batch.obs.shape[:2], np.int64)) for _ in range(steps)]


def transitions(make, num_envs):
    """For each environment of one member, six steps as (obs, next_obs, truncated)."""
    with closing(Bridge(make, KEYS[:1], num_envs)) as batch:
        steps = [(batch.obs.copy(), *advance(batch, 1)) for _ in range(6)]
    return [
        [(obs[0, e, 0], out.next_obs[0, e, 0], out.truncated[0, e]) for obs, out in steps]
        for e in range(num_envs)
    ]


TO_THREE = [(0, 1, False), (1, 2, False), (2, 3, True)] * 2
TO_TWO = [(0, 1, False), (1, 2, True)] * 3


class Foreign(VectorEnv):
    """A vector environment that is not Gymnasium's own, and so keeps its autoreset mode."""

    def __init__(self, mode, makers=COUNTERS):
        copying = [partial(copied, make) for make in makers]
        inner = SyncVectorEnv(copying, autoreset_mode=mode)
        vars(self).update(vars(inner), step=inner.step, reset=inner.reset)


def copied(make):
    return gym.wrappers.TransformObservation(make(), np.copy, None)


def test_a_reused_observation_array_gives_true_transitions():
    assert transitions(Counter, 2) == [TO_THREE, TO_THREE]


@each_mode
def test_sync_vectors_give_true_transitions(mode):
    assert transitions(lambda: SyncVectorEnv(COUNTERS, autoreset_mode=mode), 2) == [
        TO_THREE,
        TO_TWO,
    ]


@each_mode
def test_wrapped_vectors_give_true_transitions(mode):
    def make():
        env = SyncVectorEnv(COUNTERS, autoreset_mode=mode)
        return vector_wrappers.RecordEpisodeStatistics(env)

    assert transitions(make, 2) == [TO_THREE, TO_TWO]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_vector_wrappers_reach_the_final_observation(mode):
    def make():
        env = SyncVectorEnv(COUNTERS, autoreset_mode=mode)
        return vector_wrappers.TransformObservation(env, lambda obs: 2 * obs)

    assert transitions(make, 2)[1] == [(0, 2, False), (2, 4, True)] * 3


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("shared_memory", [True, False])
def test_async_vectors_give_true_transitions(mode, shared_memory):
    make = partial(AsyncVectorEnv, COUNTERS, shared_memory, context="fork", autoreset_mode=mode)
    assert transitions(make, 2) == [TO_THREE, TO_TWO]


@pytest.mark.slow
@pytest.mark.parametrize("dying", [0, 1])
def test_a_dead_async_worker_is_reported_and_the_rest_are_closed(dying):
    makers = [Counter, Counter]
    makers[dying] = partial(Faulty, lambda *_: os._exit(1))
    make, made = recording(partial(AsyncVectorEnv, makers, context="fork"))
    with pytest.raises(FnrlError, match="has died"):
        transitions(make, 2)
    assert not any(process.is_alive() for process in made[0].processes)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_other_vectors_give_true_transitions(mode):
    assert transitions(partial(Foreign, mode), 2) == [TO_THREE, TO_TWO]


def pendulums():
    return gym.make_vec("Pendulum-v1", 2, max_episode_steps=7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(gym.make_vec, "CartPole-v1", 2), "CartPoleVectorEnv has autoreset mode NEXT_STEP"),
        (partial(gym.make_vec, "Pendulum-v1", 3), "set num_envs=3"),
        (lambda: vector_wrappers.NormalizeObservation(pendulums()), "partial resets"),
        (lambda env=Counter(): gym.Wrapper(env), "same environment twice"),  # noqa: B008
        (lambda: None, "returned a NoneType"),
    ],
)
def test_unusable_factories_are_refused_at_once(make, message):
    with pytest.raises(FnrlError, match=message):
        Bridge(make, KEYS, 2)


def test_seeds_depend_on_key_index_and_episode_alone():
    make = partial(gym.make, "Pendulum-v1", max_episode_steps=1)
    batch = Bridge(make, torch.tensor([0, 1]), 4)
    first = batch.obs.copy()
    batch.step(np.zeros((2, 4, 1)))

    assert len(np.unique(np.reshape([first, batch.obs], (16, 3)), axis=0)) == 16
    np.testing.assert_array_equal(Bridge(make, torch.tensor([1]), 4).obs[0], first[1])
    np.testing.assert_array_equal(Bridge(pendulums, torch.tensor([1]), 2).obs[0], first[1, :2])


def test_inactive_members_stand_still_and_report_nothing():
    batch = Bridge(Counter, KEYS, 1)
    advance(batch, 2)
    outcome = batch.step(np.zeros((2, 1), np.int64), active=np.array([False, True]))

    assert [array.ravel().tolist() for array in outcome] == [[0, 3], [0, 3], [0, 0], [0, 1]]
    assert batch.obs.ravel().tolist() == [2, 0]
    assert not Bridge(Counter, KEYS, 1).restore(batch.snapshot()).any()


def test_environments_get_raw_finite_actions_and_are_closed():
    space = spaces.Dict(pick=spaces.Discrete(3, start=-1), move=spaces.Box(0, 4, (2, 1), "float64"))
    make, made = recording(partial(Counter, action_space=space))
    with closing(Bridge(make, KEYS, 1)) as batch:
        move = np.float32([[[-1, 0.5]], [[np.nan, np.inf]]])
        batch.step({"pick": np.array([[0], [2]]), "move": move})

    got = [(env.actions[0]["pick"], env.actions[0]["move"].tolist(), env.closed) for env in made]
    assert got == [(-1, [[0], [3]], True), (1, [[2], [2]], True)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError in step: division by zero"),
        (lambda obs, *rest: (obs * np.nan, *rest), r"nan in its observation, 2 steps after reset"),
        (lambda obs, _, *rest: (obs, -np.inf, *rest), "-inf in its reward"),
        (
            lambda _, *rest: (1.0, *rest),
            r"observation has shape \(\), but its space asks for \(1,\)",
        ),
        (lambda *result: result[:4], r"truncated, info\); it gave 4 values"),
    ],
)
def test_a_faulty_environment_gets_a_clear_error(fault, message):
    with pytest.raises(FnrlError, match=message):
        advance(Bridge(partial(Faulty, fault), KEYS, 1), 2)


def test_an_environments_exception_is_chained():
    with pytest.raises(FnrlError) as caught:
        advance(Bridge(partial(Faulty, lambda *_: 1 / 0), KEYS, 1), 2)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def short(env_id, steps=70):
    return partial(gym.make, env_id, max_episode_steps=steps)


@pytest.mark.parametrize(
    "make",
    [
        short("Pendulum-v1"),
        short("CartPole-v1"),
        short("FrozenLake-v1"),
        short("Blackjack-v1"),
        pytest.param(short("Ant-v5"), marks=pytest.mark.slow),
        partial(gym.make_vec, "CartPole-v1", 2, "sync"),
        partial(SyncVectorEnv, [partial(make, spaces.Box(1, 2, (1,))) for make in COUNTERS]),
    ],
    ids=["Pendulum", "CartPole", "FrozenLake", "Blackjack", "Ant", "vector", "zero-is-no-action"],
)
def test_a_restored_batch_goes_on_bit_for_bit(make):
    if "Ant-v5" in make.args:
        pytest.importorskip("mujoco")
    sample = make()
    size, discrete = describe_actions(getattr(sample, "single_action_space", sample.action_space))
    rng = np.random.default_rng(0)
    actions = (
        rng.integers(size, size=(160, 2, 2)) if discrete else rng.normal(size=(160, 2, 2, size))
    )
    original, resumed = Bridge(make, KEYS, 2), Bridge(make, KEYS, 2)
    for action in actions[:136]:
        original.step(action)

    stored = safetensors.torch.load(safetensors.torch.save(original.snapshot()))
    assert not resumed.restore(stored).any()

    for action in actions[136:]:
        np.testing.assert_equal(resumed.step(action), original.step(action))
        np.testing.assert_equal(resumed.obs, original.obs)
    torch.testing.assert_close(resumed.snapshot(), original.snapshot(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "lost"),
    [
        (partial(SyncVectorEnv, [Counter, Drifting]), [False, True]),
        (lambda: gym.wrappers.TransformReward(Counter(), partial(next, count())), [True, True]),
        (partial(Foreign, AutoresetMode.SAME_STEP), [True, True]),
    ],
    ids=["state between episodes", "state in the reward", "unseeded resets"],
)
def test_what_cannot_be_restored_starts_a_new_episode_with_a_warning(make, lost):
    original, resumed = Bridge(make, KEYS, 2), Bridge(make, KEYS, 2)
    advance(original, 5)
    with pytest.warns(RuntimeWarning, match=f"{2 * sum(lost)} of 4 environments could not be"):
        restarted = resumed.restore(original.snapshot())

    assert restarted.tolist() == [lost, lost]
    np.testing.assert_array_equal(resumed.obs[..., 0], np.where(restarted, 0, 2))


def test_an_endless_episode_is_not_kept(monkeypatch):
    monkeypatch.setattr(action_log, "MAX_LOGGED_STEPS", 10)
    make = partial(Counter, limit=np.inf)
    batch = Bridge(make, KEYS, 1)
    advance(batch, 10)
    assert not Bridge(make, KEYS, 1).restore(batch.snapshot()).any()

    advance(batch, 80)
    assert batch.snapshot()["actions0"].numel() == 0
    with pytest.warns(RuntimeWarning, match="could not be restored"):
        assert Bridge(make, KEYS, 1).restore(batch.snapshot()).all()


def test_a_snapshot_of_another_environment_is_refused():
    with pytest.raises(FnrlError, match="the environment that the run began with"):
        Bridge(Counter, KEYS, 2).restore(Bridge(pendulums, KEYS, 2).snapshot())


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 10**5), st.integers(0, 2**32 - 1))
def test_an_episodes_seed_is_the_one_that_numpy_spawns(key, index, episode):
    spawned = np.random.SeedSequence(key % 2**64, spawn_key=(index, episode))
    assert episode_seed(key, index, episode) == spawned.generate_state(1)[0] >> 1
