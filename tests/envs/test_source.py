import pickle
from contextlib import closing
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from fnrl.core.errors import FnrlError
from fnrl.envs import source as source_module
from fnrl.envs.gymnasium.bridge import Bridge
from fnrl.envs.source import Tasks, resolve
from fnrl.envs.tensor.builtin import OWN_TASKS, TWINS
from fnrl.experiment.running.executors.local import LocalWorkers
from tests.envs.toys import Counter, TensorCounter


@pytest.fixture
def register(monkeypatch):
    def add(env_id, entry_point, **options):
        spec = EnvSpec(env_id, entry_point, disable_env_checker=True, **options)
        monkeypatch.setitem(gym.registry, env_id, spec)

    return add


@pytest.mark.parametrize("env_id", TWINS)
def test_an_id_picks_its_twin_and_keeps_the_real_form(env_id):
    source = pickle.loads(cloudpickle.dumps(resolve(env_id)))
    assert (source.name, source.id, source.tensor) == (env_id, env_id, TWINS[env_id])
    assert source.real().tensor is None
    assert source.real().make().spec.id == env_id
    assert resolve(source) is source


@pytest.mark.parametrize("env_id", OWN_TASKS)
def test_own_tasks_are_their_own_real_form(env_id):
    source = resolve(env_id)
    assert source.real().tensor is OWN_TASKS[env_id]


def test_kwargs_and_factories_run_the_real_code():
    source = resolve("Pendulum-v1", {"g": 3.0, "max_episode_steps": 9})
    assert (source.tensor, source.max_steps, source.make().unwrapped.g) == (None, 9, 3.0)
    assert resolve(lambda: gym.make("CartPole-v1")).tensor is None


def test_a_class_takes_kwargs():
    source = resolve(Counter, {"limit": 7})
    assert (source.name, source.id, source.origin) == ("Counter", None, Counter)
    assert (source.make().limit, source.max_steps, source.vector_size) == (7, None, None)


def test_the_time_limit_of_an_unregistered_environment_is_found():
    assert resolve(lambda: gym.wrappers.TimeLimit(Counter(), 2)).max_steps == 2


def test_a_vector_is_described_by_one_of_its_environments():
    source = resolve(lambda: gym.make_vec("Pendulum-v1", 3))
    assert (source.vector_size, source.max_steps, source.observation_space.shape) == (3, 200, (3,))


@pytest.mark.parametrize("env", [TensorCounter, TensorCounter(), lambda: TensorCounter()])
def test_tensor_environments_come_in_any_form(env):
    source = resolve(env)
    assert isinstance(source.tensor, TensorCounter)
    assert (source.name, source.make, source.max_steps) == ("TensorCounter", None, 3)


def check_two_steps(source):
    size = source.vector_size or 1
    with closing(Bridge(source.make, torch.arange(1), size)) as batch:
        ends = [batch.step(np.zeros((1, size), int)).truncated.all() for _ in range(2)]
    assert ends == [False, True]


@pytest.mark.slow
def test_registered_ids_and_async_vectors_work_in_a_worker_process(register):
    for name in ("One-v0", "Two-v0", "Three-v0"):
        register(name, "tests.envs.toys:Counter", max_episode_steps=2)
    envs = ["One-v0", lambda: gym.make("Two-v0"), lambda: gym.make_vec("Three-v0", 2, "async")]
    tasks = [partial(check_two_steps, resolve(env)) for env in envs]
    with closing(LocalWorkers()) as workers:
        assert list(workers.run(tasks, at_once=1, tick=lambda: None)) == []  # it yields errors


def test_an_id_that_the_user_replaced_gets_no_twin(register):
    register("CartPole-v1", Counter, max_episode_steps=500)
    assert resolve("CartPole-v1").tensor is None


def test_of_many_ids_only_the_nearest_are_listed(register):
    for number in range(100):
        register(f"Level{number}-v0", Counter)
    with pytest.raises(FnrlError, match=r"the nearest of [\d,]+ are (\S+, ){11}\S+; if my.py"):
        resolve("Zigzag-v7")


def test_an_id_may_name_the_module_that_registers_it():
    assert resolve("gymnasium.envs:FrozenLake-v1").observation_space == spaces.Discrete(16)


def test_missing_mujoco_names_the_extra(monkeypatch):
    monkeypatch.setattr(source_module, "find_spec", lambda name: None)
    with pytest.raises(
        FnrlError, match=r"Ant-v5 needs the 'mujoco' extra.* pip install 'fnrl\[mujoco]'"
    ):
        resolve("Ant-v5")


def test_another_missing_dependency_is_named(register):
    register("Mine-v0", "absent_simulator:Env")
    with pytest.raises(FnrlError, match="Mine-v0 cannot be loaded: No module named 'absent_sim"):
        resolve("Mine-v0")


def tensor_env(**changes):
    return type("Mine", (TensorCounter,), changes)()


def counter(**changes):
    return type("Mine", (Counter,), changes)


SHARED = Counter()


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", None, "did you mean 'CartPole-v1'"),
        ("cartpole", None, "did you mean 'CartPole-v1'"),
        ("StagedPoint-v0", None, "did you mean 'fnrl/StagedPoint-v0'"),
        ("absent_package:Env-v0", None, "No module named 'absent_package'"),
        ("absent:Env-v0", None, "on the command line write my.py:Env-v0"),
        ("Zigzag-v7", None, "; if my.py registers it"),
        (counter(reset=lambda _, seed: np.zeros(2)), None, r"return \(observation, info\)"),
        (counter(step=lambda s, a: (s.count, [1, 2], 0, 0, {})), None, r"reward, .* one number"),
        (counter(step=lambda s, a: (s.count, None, 0, 0, {})), None, r"reward \(or None\)"),
        (counter(step=lambda s, a: [][a]), None, r"test_source.py:\d+: .* raised IndexError"),
        ("Pendulum-v1", {"gravity": 1}, "unexpected keyword argument 'gravity'"),
        ("Pendulum-v1", "g=1", "env_kwargs must be a dict"),
        (Counter(), None, r"a factory such as `lambda: MyEnv\(\)`"),
        (lambda: SHARED, None, "same environment twice"),
        (lambda: Counter, None, "must return a gymnasium.Env"),
        (gym.Env, None, "has no observation_space"),
        (Counter, {"action_space": spaces.Text(2)}, "not supported"),
        (7, None, "not 7"),
        (TensorCounter(), {"size": 1}, "takes no env_kwargs"),
        (tensor_env(max_steps=0), None, "Mine.max_steps must be"),
        (tensor_env(observe=lambda _, s: torch.zeros(2)), None, r"Mine: observation has shape"),
        (tensor_env(observe=lambda _, s: s["count"][None]), None, "shapes of observation_space"),
        (tensor_env(step=lambda _, s, a, k: (s, s["count"], False)), None, "scalar reward"),
        (tensor_env(step=lambda _, s, a, k: ({"count": a}, 0, False)), None, "keep the shapes"),
        (tensor_env(step=lambda _, s, a, k: (s, 1 if a else 0, False)), None, "control flow"),
    ],
)
def test_bad_input_gets_one_clear_line(env, kwargs, message):
    with pytest.raises(FnrlError, match=message) as caught:
        resolve(env, kwargs)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("envs", [{}, ["CartPole-v1"], {0: "CartPole-v1"}])
def test_tasks_need_names(envs):
    with pytest.raises(FnrlError, match="dict of named environments"):
        Tasks(envs)
