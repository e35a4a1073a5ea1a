import shlex
import shutil
from pathlib import Path

import pytest

import fnrl
from fnrl.cli import launching
from fnrl.cli.main import main
from fnrl.experiment.train import train_sweep
from tests.experiment.runs import PPO, same_tensors, train

STILL = "train ppo CartPole-v1 hidden=[4] num_envs=2 rollout_steps=4 batch_size=8 epochs=1 lr=0"


def started_from(line):
    assert main(shlex.split(line)) == 0
    return fnrl.load("run").members


@pytest.mark.slow
def test_init_names_a_run_or_a_member_as_a_flag_or_in_a_file(monkeypatch, capsys):
    monkeypatch.setattr(launching, "launch", train_sweep)  # no figures
    old = train(PPO, "CartPole-v1", dir="old.py", seeds=3, steps=8)
    Path("configs").mkdir()
    Path("configs/a.toml").write_text('init = "old.py:best"')
    line = f"{STILL} --no-preset --no-compile --steps 8 --workers 1 --dir run"

    for flags, indices in [
        ("--config configs/a.toml --seeds 2", [old.best().index] * 2),
        ("--config configs/a.toml --init old.py:2", [2]),
        ("--init old.py:1-2 --seeds 2,1", [2, 1]),
        ("--init old.py", [0]),
    ]:
        shutil.rmtree("run", ignore_errors=True)
        for child, index in zip(started_from(f"{line} {flags}"), indices, strict=True):
            assert same_tensors(child.params, old.members[index].params)
    assert f"warm start from ppo on CartPole-v1, seed 2, in {old.dir}" in capsys.readouterr().err

    shutil.rmtree("run/shards")  # as if it was killed before its first checkpoint
    assert same_tensors(started_from("resume run --workers 1")[0].params, old.members[0].params)
    grown = started_from("resume run --workers 1 --seeds 2 --init old.py")
    assert same_tensors(grown[1].params, old.members[1].params)


def test_a_parent_that_does_not_fit_gives_one_line_and_leaves_no_directory(capsys):
    train(PPO.replace(hidden=(5,)), "CartPole-v1", dir="old", seeds=1, steps=8)

    assert main(shlex.split(f"{STILL} --no-preset --steps 8 --init old")) == 2

    [line] = capsys.readouterr().err.splitlines()
    assert "actor.0.bias has the shape [5] in the parent and [4] here" in line
    assert not Path("runs").exists()
