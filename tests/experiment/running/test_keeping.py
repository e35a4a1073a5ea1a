"""A run with no `dir` that fails."""

import gc
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fnrl
from tests.experiment.runs import PPO, SAC, Point, assert_same_run, same_tensors, train

STEPS = 48


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("KEPT_UNDER", str(tmp_path / "temporary"))


def written(pattern):
    """In a thread, since a directory that an environment lists would count as its data."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(
            lambda: any(Path(os.environ["KEPT_UNDER"]).glob(f"*/{pattern}"))
        ).result()


class Fragile(Point):
    """While the file `broken` exists, it raises once the run has written the file named there."""

    def step(self, action):
        if Path("broken").exists() and written(Path("broken").read_text()):
            if Path("deadly").exists():
                os._exit(1)
            raise OSError("the simulator is away")
        return super().step(action)


def kept(kind, algo=SAC, **options):
    """The directory that the error names."""
    with pytest.raises(kind) as caught:
        train(algo, Fragile, steps=STEPS, **options)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    del caught
    gc.collect()
    Path("broken").unlink(missing_ok=True)
    return re.search(r"fnrl.load\('(.*)'\) opens it, .* dir='\1' resumes it", text)[1]


def assert_resumes(directory, algo=SAC):
    train(algo, Fragile, steps=STEPS, dir=directory)
    train(algo, Fragile, steps=STEPS, dir="unbroken")
    assert_same_run(directory, "unbroken")


def at_step_24(action):
    return lambda progress: action() if progress.steps == 24 else None


def break_it():
    Path("broken").write_text("live")


@pytest.mark.parametrize("algo", [PPO, SAC])
def test_an_environments_error_keeps_the_training(algo):
    directory = kept(fnrl.FnrlError, algo, callback=at_step_24(break_it))

    assert [member.steps for member in fnrl.load(directory).members] == [24, 24]
    assert_resumes(directory, algo)


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        (ZeroDivisionError, lambda: 1 / 0),
        (SystemExit, sys.exit),
        (KeyboardInterrupt, lambda: signal.raise_signal(signal.SIGINT)),
    ],
)
def test_a_callbacks_error_or_a_signal_keeps_the_training(kind, action, capsys):
    directory = kept(kind, callback=at_step_24(action))

    assert (directory in capsys.readouterr().err) == (kind is SystemExit)
    assert [member.steps for member in fnrl.load(directory).members] == [24, 24]
    assert_resumes(directory)


def test_a_run_whose_final_evaluation_fails_can_be_scored_but_not_extended():
    Path("broken").write_text("shards/*/checkpoint-*")
    directory = kept(fnrl.FnrlError)

    scored, unbroken = (train(SAC, Fragile, steps=STEPS, dir=dir) for dir in (directory, None))

    assert scored.scores().equals(unbroken.scores())
    assert same_tensors(scored.members[1].params, unbroken.members[1].params)
    with pytest.raises(fnrl.FnrlError, match=r"holds no replay.*beyond step 48; .* init="):
        train(SAC, Fragile, steps=2 * STEPS, dir=directory)


@pytest.mark.slow
def test_a_dead_worker_loses_only_what_followed_its_last_checkpoint(monkeypatch):
    monkeypatch.setattr("fnrl.experiment.running.runner.CHECKPOINT_SECONDS", 0.0)
    monkeypatch.setattr("fnrl.experiment.running.executors.local.RETRIES", 0)
    Path("broken").write_text("shards/*/checkpoint-24.safetensors")
    Path("deadly").touch()

    directory = kept(fnrl.FnrlError, seeds=1, workers=2)

    assert fnrl.load(directory).members[0].steps == 24
    resumed, unbroken = (
        train(SAC, Fragile, steps=STEPS, seeds=1, dir=d) for d in (directory, None)
    )
    assert same_tensors(resumed.members[0].params, unbroken.members[0].params)


def test_a_run_too_large_for_a_temporary_directory_keeps_its_weights(monkeypatch):
    monkeypatch.setattr("fnrl.experiment.running.keeping.host_memory", lambda: 1000)
    with pytest.warns(RuntimeWarning, match="too large for a temporary directory"):
        directory = kept(fnrl.FnrlError, callback=at_step_24(break_it))

    assert not written("shards/*/rows*")
    expected = train(SAC, steps=24).members[0].params
    assert same_tensors(fnrl.load(directory).members[0].params, expected)


def test_a_failure_before_any_training_leaves_nothing():
    break_it()
    with pytest.raises(fnrl.FnrlError, match=r"in step 0$"):
        train(env=Fragile)

    gc.collect()
    assert not written("")


def test_a_short_run_that_succeeds_writes_no_replay():
    run = train(SAC)

    assert (written("shards/*/checkpoint-*"), written("shards/*/rows*")) == (True, False)
    assert run.dir is None
