import errno
import json
import os
import shutil
import stat
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fnrl
from fnrl.algorithms.table import ALGORITHMS
from tests.experiment.runs import (
    PPO,
    SAC,
    Point,
    assert_same_run,
    run_python,
    same_tensors,
    stop_at,
    train,
)
from tests.support import tiny

SHARD = Path("run/shards/0000")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """SAC at 24 steps, in one go and with checkpoints at 8, 16 and 24. Its replay wraps."""
    directory = tmp_path_factory.mktemp("stored")
    train(SAC, steps=24, dir=directory / "unbroken")
    for steps in (8, 16, 24):
        train(SAC, steps=steps, dir=directory / "run")
    return directory


@pytest.fixture
def unbroken(stored):
    """Also puts a copy of the other run at `run`."""
    shutil.copytree(stored / "run", "run")
    return stored / "unbroken"


def truncate(path):
    os.truncate(path, path.stat().st_size - 10)


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_an_extended_run_equals_the_unbroken_one(unbroken):
    assert_same_run("run", unbroken)


def test_a_save_writes_only_new_rows_and_deletes_what_no_checkpoint_needs(unbroken, monkeypatch):
    monkeypatch.setattr("fnrl.experiment.store.replay_files.FILE_BYTES", 200)  # three rows a member

    train(SAC, steps=32, dir="run")

    assert sorted(path.stem for path in SHARD.glob("[cr]*")) == [
        *("checkpoint-24", "checkpoint-32", "result-24", "result-32"),
        *("rows0-16-24-0", "rows0-24-32-0", "rows0-24-32-1", "rows0-24-32-2", "rows0-8-16-0"),
    ]
    train(SAC, steps=36, dir="run")
    train(SAC, steps=36, dir="once")
    assert_same_run("run", "once")


def test_more_seeds_add_members_and_leave_the_others(unbroken):
    before = contents(SHARD)

    run = train(SAC, steps=24, seeds=3, dir="run")

    assert contents(SHARD) == before
    assert [(m.seed, m.steps) for m in run.members] == [(0, 24), (1, 24), (2, 24)]
    alone = train(SAC, steps=24, seeds=[2])
    assert same_tensors(run.members[2].params, alone.members[0].params)


def test_calling_a_finished_run_again_changes_nothing(unbroken):
    before = contents("run")

    train(SAC, steps=24, dir="run", workers=3)

    assert contents("run") == before


def edited_loss(value, target):
    return (value - target).abs().mean()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"algo": SAC.replace(lr=0.5)}, "sac.lr: 0.001 -> 0.5"),
        ({"algo": SAC.replace(hidden=(5,))}, "sac.hidden: (4,) -> (5,)"),
        ({"algo": SAC.replace(critic_loss=edited_loss)}, "-> 'edited_loss'"),
        ({"algo": {"sac": PPO}}, "sac: 'sac' -> 'ppo'"),
        ({"env_kwargs": {"centre": 1.0}}, "Point.kwargs.centre: None -> 1.0"),
        ({"steps": 16}, "steps: 24 -> 16"),
        ({"seeds": [1]}, "seeds: 1 left out, from seed 0"),
        ({"eval_every": 4}, "eval_every: None -> 4"),
    ],
)
def test_any_other_change_is_refused_with_the_difference(unbroken, change, shown):
    before = contents("run")

    with pytest.raises(fnrl.FnrlError, match="holds a different experiment") as caught:
        train(**{"algo": SAC, "steps": 24, "dir": "run"} | change)

    assert shown in str(caught.value)
    assert contents("run") == before


def test_an_edited_loss_is_refused():
    def scaled(factor):
        def my_loss(ratio, advantage):
            return -factor * (ratio * advantage).mean()

        return PPO.replace(policy_loss=my_loss)

    train(scaled(1.0), steps=8, dir="run")
    train(scaled(1.0), steps=8, dir="run")

    with pytest.raises(
        fnrl.FnrlError, match=r"ppo\.policy_loss: my_loss, or code that it uses, has been edited"
    ):
        train(scaled(2.0), steps=8, dir="run")


def test_an_accepted_fix_to_the_environment_goes_on_as_if_it_had_never_been_faulty():
    def failing_after(limit):
        class Fragile(Point):
            taken = 0

            def step(self, action):
                self.taken += Path("run/live").exists() and self.time == 0
                assert self.taken <= limit
                return super().step(action)

        return Fragile

    train(env=failing_after(4), steps=8, dir="run")
    with pytest.raises(fnrl.FnrlError, match="AssertionError in step"):
        train(env=failing_after(4), steps=32, dir="run")
    fixed = {"env": failing_after(1000), "steps": 32}
    with pytest.raises(fnrl.FnrlError, match="pass accept_env_edits=True"):
        train(**fixed, dir="run")
    with pytest.raises(fnrl.FnrlError, match=r"ppo\.clip: 0.2 -> 0.1.*another directory$"):
        train(PPO.replace(clip=0.1), **fixed, dir="run", accept_env_edits=True)

    run = train(**fixed, dir="run", accept_env_edits=True)

    train(**fixed, dir="whole")
    assert_same_run("run", "whole")
    assert train(**fixed, dir="run").members[0].status == "finished"
    assert same_tensors(run.members[0].replay().params, run.members[0].params)


def test_an_edit_to_a_registered_environment_is_refused(monkeypatch):
    def register(factor, centre):
        class Scaled(Point):
            def step(self, action):
                return super().step(factor * action)

        spec = gym.envs.registration.EnvSpec("Mine-v0", Scaled, kwargs={"centre": centre})
        monkeypatch.setitem(gym.registry, "Mine-v0", spec)

    for name, env in {"id": "Mine-v0", "factory": lambda: gym.make("Mine-v0")}.items():
        for _ in range(2):
            register(1.0, 0.0)
            train(env=env, steps=8, dir=name)
        for edit in ((2.0, 0.0), (1.0, 3.0)):
            register(*edit)
            with pytest.raises(fnrl.FnrlError, match=r"Mine-v0.* has been edited"):
                train(env=env, steps=8, dir=name)


def test_a_run_that_failed_before_it_saved_anything_can_be_corrected():
    with pytest.raises(fnrl.FnrlError, match="must return a scalar"):
        train(PPO.replace(policy_loss=lambda ratio, advantage: ratio), dir="run")

    assert train(dir="run", steps=8).members[0].status == "finished"


def test_schedules_span_the_first_call_and_a_spent_rate_is_not_extended():
    constant = PPO.replace(schedule_steps=None)
    linear = constant.replace(lr_schedule="linear")
    train(constant, steps=8, dir="constant")
    train(linear, steps=8, dir="linear")

    assert train(constant, steps=16, dir="constant").members[0].settings["schedule_steps"] == 8
    with pytest.raises(fnrl.FnrlError, match="learning rate of ppo is zero from step 8"):
        train(linear, steps=16, dir="linear")


def test_a_second_writer_is_refused():
    def intrude(progress):
        with pytest.raises(fnrl.FnrlError, match="another process is training"):
            train(dir="run")
        refused.append(progress.steps)

    refused = []
    run = train(dir="run", callback=intrude)

    assert refused == [8, 16]
    assert run.members[0].status == "finished"


@pytest.mark.parametrize("name", ["checkpoint-24", "log-16-24", "rows0-16-24-0", "result-24"])
def test_a_truncated_file_is_named_and_its_work_done_again(unbroken, name):
    truncate(SHARD / f"{name}.safetensors")

    with pytest.warns(UserWarning, match=f"{name}.safetensors is truncated"):
        train(SAC, steps=24, dir="run")

    with warnings.catch_warnings(action="error"):
        assert_same_run("run", unbroken)


def test_a_run_with_no_whole_checkpoint_says_what_to_do(unbroken):
    for path in SHARD.glob("checkpoint-*"):
        truncate(path)

    for attempt in (lambda: fnrl.load("run"), lambda: train(SAC, steps=24, dir="run")):
        with pytest.raises(fnrl.FnrlError, match=r"checkpoint-24.*truncated.*or delete"):
            attempt()


@pytest.mark.parametrize("writes", [2, 3, 4], ids=["log", "rows", "checkpoint"])
def test_a_full_disk_keeps_the_last_checkpoint(unbroken, monkeypatch, writes):
    def fsync(descriptor):
        calls.extend([descriptor] * stat.S_ISREG(os.fstat(descriptor).st_mode))
        if len(calls) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    calls, before = [], contents(SHARD)
    monkeypatch.setattr(os, "fsync", fsync)

    with pytest.raises(fnrl.FnrlError, match=r"cannot write .*-28.*No space left"):
        train(SAC, steps=28, dir="run")

    assert before.items() <= contents(SHARD).items()
    assert not list(SHARD.glob("*.partial"))
    assert fnrl.load("run").members[0].steps == 24


FAULTS = {}


class Faulty(Point):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, FAULTS.get("reward", lambda: reward)(), *rest


@pytest.mark.parametrize(
    ("reward", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError in step"), (lambda: np.nan, "nan in its reward")],
)
def test_a_failing_environment_is_named_and_the_checkpoint_survives(monkeypatch, reward, message):
    monkeypatch.setattr("fnrl.experiment.running.runner.CHECKPOINT_SECONDS", 0.0)

    with monkeypatch.context() as patch, pytest.raises(fnrl.FnrlError, match=message):
        train(env=Faulty, dir="run", callback=lambda _: patch.setitem(FAULTS, "reward", reward))

    assert fnrl.load("run").members[0].steps == 8
    assert train(env=Faulty, dir="run").members[0].steps == 16


def test_an_environment_that_cannot_be_restored_is_reported():
    class Forgetful(Point):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=int.from_bytes(os.urandom(3)))

    train(env=Forgetful, steps=8, dir="run", allow_flawed_env=True)

    with pytest.warns(RuntimeWarning, match="could not be restored"):
        train(env=Forgetful, steps=16, dir="run")


def test_a_newer_format_and_other_versions_are_noticed(unbroken):
    path = Path("run/run.json")
    stored = json.loads(path.read_text())
    del stored["crc32"]

    path.write_text(json.dumps(stored | {"versions": stored["versions"] | {"torch": "1.0"}}))
    with pytest.warns(RuntimeWarning, match="torch: '1.0' ->"):
        train(SAC, steps=24, dir="run")

    path.write_text(json.dumps(stored | {"format": 99, "novelty": True}))
    for attempt in (lambda: fnrl.load("run"), lambda: train(SAC, steps=24, dir="run")):
        with pytest.raises(fnrl.FnrlError, match=r"has format 99.*upgrade fnrl"):
            attempt()


@pytest.mark.parametrize(
    ("name", "message"), [("thesis.tex", "is not a run"), ("run.json", "damaged, or not fnrl's")]
)
def test_a_directory_that_is_not_a_run_is_left_alone(name, message):
    Path("mine").mkdir()
    Path("mine", name).write_text("{}")

    for attempt in (lambda: fnrl.load("mine"), lambda: train(dir="mine")):
        with pytest.raises(fnrl.FnrlError, match=message):
            attempt()

    assert contents("mine") == {Path("mine", name): b"{}"}


def stage(names, directory, compile, stop=None):
    """Train each named case for 64 steps, or until `stop`."""
    for name in names:
        if name in ALGORITHMS:
            algo, env = tiny(name)
        else:  # the real environment, whose episodes end at steps 20, 40 and 60
            algo, env = SAC, lambda name=name: gym.make(name, max_episode_steps=20)
        options = {"compile": compile, "callback": stop and stop_at(stop)}
        run = train(algo, env, steps=64, dir=f"{directory}/{name}", **options)
        assert run.members[0].steps == (stop or 64)


def resumed_in_a_new_process(names, compile):
    stage(names, "broken", compile, stop=32)
    stage(names, "unbroken", compile)
    run_python(f"from tests.experiment.test_resume import *; stage({names}, 'broken', {compile})")
    for name in names:
        assert_same_run(f"broken/{name}", f"unbroken/{name}")


@pytest.mark.slow
def test_every_algorithm_resumes_bit_for_bit_in_a_new_process():
    resumed_in_a_new_process(list(ALGORITHMS), compile=False)


@pytest.mark.slow
@pytest.mark.compiled
def test_compiled_runs_resume_bit_for_bit_in_a_new_process():
    resumed_in_a_new_process(["ppo", "sac"], compile=True)


@pytest.mark.slow
def test_gymnasium_environments_resume_mid_episode_in_a_new_process():
    pytest.importorskip("mujoco")
    resumed_in_a_new_process(["Pendulum-v1", "Ant-v5"], compile=False)
