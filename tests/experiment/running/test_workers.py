"""Local workers and signals, with real processes."""

import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import psutil
import pytest

import fnrl
from tests.experiment.runs import (
    ROOT,
    SAC,
    Point,
    assert_same_run,
    is_gone,
    start_python,
    train,
    wait_for,
)

pytestmark = pytest.mark.slow

STEPS = 120
TRAIN = (
    "import sys; from tests.experiment.runs import *\n"
    "train(SAC, steps=10**7, dir='run', workers=int(sys.argv[1]))"
)


def children():
    return set(psutil.Process().children(recursive=True))


def is_training(shards):
    paths = [Path(f"run/live/{shard}.json") for shard in range(shards)]
    return all(path.exists() and json.loads(path.read_text())[1] > 0 for path in paths)


def test_killed_workers_change_no_result_and_no_process_stays(monkeypatch):
    def kill_workers(progress):
        if not killed:
            killed.extend(children() - before)
            for worker in killed:
                worker.kill()

    before, killed = children(), []
    train(SAC, steps=STEPS, dir="unbroken", workers=2)
    monkeypatch.setattr("fnrl.experiment.running.runner.CHECKPOINT_SECONDS", 0.0)

    with pytest.warns(RuntimeWarning, match=r"a worker died \(exit status -9\)"):
        train(SAC, steps=STEPS, dir="run", workers=2, callback=kill_workers)

    assert_same_run("run", "unbroken")
    assert children() == before


def test_an_error_in_a_worker_arrives_as_one_line():
    caller = os.getpid()

    class Failing(Point):
        def step(self, action):
            if os.getpid() != caller:
                raise OSError("the simulator\nis away")
            return super().step(action)

    with pytest.raises(fnrl.FnrlError) as caught:
        train(env=Failing, seeds=1, workers=2)

    line = Failing.step.__code__.co_firstlineno + 2
    where, _, what = str(caught.value).partition(": ")
    assert where in (f"step(), line {line}", f"{__file__}:{line}")
    assert what == (
        "the environment raised OSError in step: the simulator is away. "
        "This was member 0 (ppo, seed 0), in step 0"
    )


def test_a_worker_that_keeps_dying_ends_the_run(monkeypatch):
    caller = os.getpid()
    monkeypatch.setattr("fnrl.experiment.running.executors.local.RETRIES", 0)

    with pytest.raises(fnrl.FnrlError, match=r"worker died .*exit status 7"):
        train(env=lambda: Point() if os.getpid() == caller else os._exit(7), seeds=1, workers=2)


def test_a_script_needs_no_main_guard_and_its_functions_reach_the_workers():
    Path("script.py").write_text(
        "import os, torch\n"
        "from tests.experiment.runs import PPO, train\n"
        "print('ran')\n"
        "def loss(ratio, advantage):\n"
        "    return -(ratio * advantage).mean(), {'process': torch.tensor(float(os.getpid()))}\n"
        "run = train(PPO.replace(policy_loss=loss), workers=2)\n"
        "print(len(set(run.dataframe().process) - {os.getpid()}))\n"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}

    output = subprocess.check_output([sys.executable, "script.py"], env=env, text=True)

    assert output.split() == ["ran", "2"]


@pytest.mark.parametrize(
    ("number", "workers", "status"),
    [(signal.SIGINT, 1, -signal.SIGINT), (signal.SIGTERM, 2, 143), (signal.SIGHUP, 1, 129)],
)
def test_a_signal_to_every_process_saves_and_exits(number, workers, status):
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    prelude += "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
    with start_python(prelude + TRAIN, str(workers), stderr=subprocess.DEVNULL) as caller:
        try:
            wait_for(lambda: is_training(workers))
            reached = json.loads(Path("run/live/0.json").read_text())[1]
            wait_for(lambda: json.loads(Path("run/live/0.json").read_text())[1] > reached)
            family = psutil.Process(caller.pid).children(recursive=True)
            for process in (*family, caller):
                process.send_signal(number)
            assert caller.wait(60) == status
        finally:
            caller.kill()

    members = fnrl.load("run").members
    assert [member.status for member in members] == ["stopped", "stopped"]
    assert members[0].steps > reached
    assert members[1].steps > 0
    assert all(map(is_gone, family))


def test_a_run_under_nohup_outlives_its_terminal():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = train(callback=lambda _: signal.raise_signal(signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert {member.status for member in run.members} == {"finished"}


def test_workers_die_with_a_killed_caller():
    with start_python(TRAIN, "2") as caller:
        try:
            wait_for(lambda: is_training(2))
            family = psutil.Process(caller.pid).children(recursive=True)
            with pytest.raises(fnrl.FnrlError, match="another process is training"):
                train(SAC, dir="run")
        finally:
            caller.kill()

    assert len(family) == 2
    wait_for(lambda: all(map(is_gone, family)), seconds=10)


class Grumbling(Point):
    """In a worker it warns, and then waits until the caller has heard."""

    def step(self, action):
        if os.getsid(0) == os.getpid() != int(Path("caller").read_text()):
            warnings.warn("the floor is wet", stacklevel=1)
            wait_for(Path("heard").exists)
        return super().step(action)


@pytest.mark.slow
def test_the_workers_warning_arrives_once_and_while_they_train():
    Path("caller").write_text(str(os.getpid()))
    heard = []

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: (heard.append(str(text)), Path("heard").touch())
        train(env=Grumbling, workers=2)

    assert heard == ["the floor is wet"]
