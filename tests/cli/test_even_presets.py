from pathlib import Path

import pytest

import fnrl
from fnrl.cli.building import build_sweep
from fnrl.cli.config import normalised
from fnrl.cli.even_presets import with_even_presets
from fnrl.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:Too few seeds")
MY_FILE = """
import fnrl
mine = fnrl.PPO()
scaled = fnrl.PPO(normalize_obs=True)
ablated = fnrl.preset("ppo", "Pendulum-v1").replace(lr_schedule="constant")
"""
PLAIN, TUNED = 0.99, 0.97  # PPO's gamma on Pendulum
SMALL = "hidden=[4] num_envs=2 rollout_steps=4 batch_size=8 --steps 8 --no-compile --dir run"


@pytest.fixture(autouse=True)
def my_file(empty_working_directory, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("my.py").write_text(MY_FILE)


def built(algo, env="Pendulum-v1", **more):
    config = normalised({"algo": algo, "env": env, **more}, Path())
    sweep, steps = build_sweep(with_even_presets(config, print), print)
    return [c.algo for c in sweep.configurations], steps


def trained(words):
    algo, *flags = words.split()
    assert main(["train", algo, "Pendulum-v1", *SMALL.split(), *flags]) == 0
    return fnrl.load("run")


def gammas(run):
    return [member.settings["gamma"] for member in run.members]


def test_a_plain_algorithm_from_a_file_meets_a_plain_one(capsys):
    assert built("ppo,my.py:mine") == ([fnrl.PPO(), fnrl.PPO()], 200_000)
    assert "for an equal contest ppo starts from the defaults" in capsys.readouterr().out


@pytest.mark.parametrize(("rival", "gamma"), [("scaled", PLAIN), ("ablated", TUNED)])
def test_an_algorithm_that_was_made_from_the_preset_meets_the_preset(rival, gamma):
    assert [algo.gamma for algo in built(f"ppo,my.py:{rival}")[0]] == [gamma, gamma]


def test_presets_are_used_in_the_environments_where_all_have_one():
    algos, _ = built("td3,sac", "Pendulum-v1,MountainCarContinuous-v0")
    assert (algos[0], algos[1]) == (fnrl.preset("td3", "Pendulum-v1"), fnrl.TD3())


@pytest.mark.slow
def test_the_same_algorithm_gets_the_same_score_and_resumes():
    run = trained("ppo,my.py:mine")
    assert run.members[0].score == run.members[1].score
    assert run.compare("ppo", "mine").obstacle is None
    assert main(["resume", "run", "--seeds", "2"]) == 0
    assert gammas(fnrl.load("run")) == [PLAIN] * 4


@pytest.mark.slow
def test_a_variant_that_joins_one_without_a_preset_gets_none():
    trained("my.py:mine")
    assert gammas(trained("ppo")) == [PLAIN, PLAIN]


@pytest.mark.slow
@pytest.mark.parametrize("commands", [["ppo", "ppo,my.py:mine"], ["ppo,my.py:mine --preset"]])
def test_a_preset_for_one_side_alone_gives_no_verdict(commands, capsys):
    run = [trained(words) for words in commands][-1]
    assert gammas(run) == [TUNED, PLAIN]
    assert "there will be no verdict" in capsys.readouterr().err
    assert "ppo got a preset and mine did not" in run.compare("ppo", "mine").verdict


@pytest.mark.slow
def test_a_file_that_starts_from_the_preset_gets_its_verdict():
    assert trained("ppo,my.py:ablated").compare("ppo", "ablated").obstacle is None
