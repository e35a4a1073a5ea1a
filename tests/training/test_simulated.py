"""MuJoCo inside the compiled code, against Gymnasium's own tasks and against Python's stepping."""

import ctypes
import signal
from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import pytest
import torch

import fnrl
from fnrl.core.signals import Interrupted
from fnrl.core.tree import tree_map
from fnrl.engine.calls import make_call
from fnrl.engine.cpu.native import call_native
from fnrl.envs.source import resolve
from fnrl.training import collector_table, simulated
from fnrl.training.simulated import SimulatedCollector, compiled_stepper
from tests.envs.test_mujoco import CASES, KEYS, actions, edited, play
from tests.experiment.runs import PPO, SAC, assert_same_run, same_tensors, stop_at, train
from tests.support import advanced, new_trainer

pytest.importorskip("mujoco.batch")
from fnrl.envs.mujoco import symbols
from fnrl.envs.mujoco.batch import MujocoBatch
from fnrl.envs.mujoco.stepper import Stepper

pytestmark = [pytest.mark.compiled, pytest.mark.filterwarnings("error:Python steps")]


class Compiled:
    """A stepper, with the methods of an `EnvBatch` that `play` calls."""

    def __init__(self, source):
        self.stepper = compiled_stepper(source, 2)
        self.close = self.stepper.close
        with closing(source.open(KEYS, 2)) as envs:
            self.held = [*envs.snapshot().values()]

    def step(self, action, _active):
        blanks = [torch.tensor(x).new_zeros(2, 2, *x.shape[1:]) for x in self.stepper.records[7:]]
        records = [*self.held, KEYS[:, None].expand(2, 2), action, *blanks]
        results = call_native(torch.full([2], self.stepper.handle), records)
        self.held = results[:5]
        return results[7:11]

    def observe(self):
        return self.held[-1].to(torch.get_default_dtype())


@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_a_task_gives_gymnasiums_numbers_across_resets(name, kwargs, float64):
    source = resolve(f"{name}-v5", kwargs | {"max_episode_steps": 40})
    moves, bridged = actions(source, 70), replace(source, stepping="gymnasium")
    moves[5, 0, 0, 0] = torch.nan

    with closing(Compiled(source)) as ours, closing(bridged.open(KEYS, 2)) as theirs:
        found, expected = play(ours, moves), play(theirs, moves)

    for index, pair in enumerate(zip(found, expected, strict=True)):
        torch.testing.assert_close(*pair, rtol=0, atol=1e-9 if index == 1 else 0)
    assert (found[2] | found[3]).any(0).all()


@pytest.mark.parametrize("algo", [PPO, SAC.replace(num_envs=2)], ids=["ppo", "sac"])
def test_a_run_is_the_same_whichever_steps_it_and_either_resumes_the_other(algo, monkeypatch):
    options = {"env_kwargs": {"max_episode_steps": 7}, "steps": 96, "compile": True}
    options |= {"algo": algo, "env": "Hopper-v5", "log_info": ["x_position"]}
    train(dir="unbroken", **options)
    train(dir="resumed", callback=stop_at(16), **options)
    with monkeypatch.context() as in_python:
        in_python.setattr(collector_table, "is_member_loop", lambda call: False)
        train(dir="resumed", callback=stop_at(56), **options)
    monkeypatch.setattr(simulated, "LONG_ROLLOUT", 1)
    run = train(dir="resumed", **options)

    assert_same_run("resumed", "unbroken")
    assert len(run.episodes()) >= 20 and run.episodes()["x_position"].nunique() >= 20


def test_python_steps_only_where_an_episode_ends(monkeypatch):
    env, call = resolve("HalfCheetah-v5", {"max_episode_steps": 50}), make_call(True)
    with closing(new_trainer([PPO] * 2, [0, 1], env, call)) as trainer:
        advanced(trainer, 40)
        steps, step = [], MujocoBatch.step
        monkeypatch.setattr(MujocoBatch, "step", lambda *args: steps.append(1) or step(*args))
        monkeypatch.setattr(SimulatedCollector, "collect", None)  # the recording does without it
        advanced(trainer, 240)

    assert len(steps) == 2 * 2 * 2  # members, environments and episodes


def test_a_signal_breaks_a_long_rollout_off_and_leaves_the_last_whole_iteration(request):
    """No episode ends in this time, so it is not that which lets the handler run."""
    env = resolve("HalfCheetah-v5", {"max_episode_steps": 10**6})
    algo = PPO.replace(rollout_steps=8192, batch_size=4096)

    def interrupt(*_):
        raise Interrupted

    request.addfinalizer(partial(signal.signal, signal.SIGALRM, signal.getsignal(signal.SIGALRM)))
    signal.signal(signal.SIGALRM, interrupt)
    with closing(new_trainer([algo], [0], env, make_call(True))) as trainer:
        before = tree_map(torch.clone, advanced(trainer, 1).snapshot())
        [collector] = trainer.collectors.values()
        calls = (ctypes.c_int64 * 4).from_address(collector._stepper.handle)
        start = calls[3]
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        with pytest.raises(Interrupted):
            trainer.advance()

        assert 0 < calls[3] - start < 2 * 8192
        assert same_tensors(trainer.snapshot(), before)


def test_an_error_at_the_end_of_an_episode_is_raised(monkeypatch):
    env = resolve("HalfCheetah-v5", {"max_episode_steps": 50})
    with closing(new_trainer([PPO], [0], env, make_call(True))) as trainer:
        advanced(trainer, 40)
        monkeypatch.setattr(MujocoBatch, "step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            advanced(trainer, 240)


def test_a_failed_simulation_is_cut(tmp_path, monkeypatch):
    """With so little memory, MuJoCo raises an error once there are contacts."""
    path = edited(tmp_path, "half_cheetah.xml", 'nstack="300000"', 'memory="2K"')
    make = partial(gym.make, "HalfCheetah-v5", xml_file=path, reset_noise_scale=0)
    source = replace(resolve("HalfCheetah-v5"), make=make)
    monkeypatch.setattr(Stepper, "agrees", lambda self: True)

    with closing(Compiled(source)) as envs, pytest.warns(RuntimeWarning, match="out of memory"):
        next_obs, reward, terminated, truncated, obs = play(envs, actions(source, 30))

    assert truncated.any(0).all() and not terminated.any() and reward.eq(0).equal(truncated)
    assert next_obs[1:][truncated[1:]].equal(obs[:-1][truncated[1:]])


@pytest.mark.parametrize(
    ("formula", "cause"), [("{0} + {1}", "a trial"), ("{2}", "not be compiled")]
)
def test_python_steps_a_task_whose_compiled_step_fails(formula, cause, monkeypatch):
    monkeypatch.setitem(symbols.FORMULAS, "subtract", formula)

    with pytest.warns(RuntimeWarning, match=f"Python steps HalfCheetah-v5.*{cause}"):
        assert compiled_stepper(resolve("HalfCheetah-v5"), 1) is None


def test_a_users_network_and_a_profile_work_with_it():
    """Its phases are checked, and the profile also runs them eagerly."""

    def network(inputs, outputs):
        return torch.nn.Linear(inputs, outputs)

    found = fnrl.profile(PPO.replace(actor_network=network), "Hopper-v5", members=1, seconds=0.05)

    assert found.split["environment"] > 0.3 and min(found.rates.values()) > 0
