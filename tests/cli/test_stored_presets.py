"""Runs that began under other presets than today's."""

import pytest

import fnrl
from fnrl.algorithms import presets
from fnrl.cli.main import main
from fnrl.cli.stored_presets import Start

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Too few seeds")]
SMALL = {"hidden": [4], "num_envs": 2, "rollout_steps": 4, "batch_size": 8}
TODAY = SMALL | {"steps": 800, "gamma": 0.5, "hidden": [6]}
TRAIN = ["train", "ppo", "CartPole-v1", "lr=0.01", "--no-compile", "--dir", "run"]


@pytest.fixture
def use(monkeypatch, empty_working_directory):
    def use(**tables):
        by_name = {name: {"CartPole-v1": table} for name, table in tables.items()}
        monkeypatch.setattr(presets, "_tables", lambda name: by_name.get(name, {}))
        monkeypatch.setattr(presets, "_names", lambda: list(by_name))
        presets.tuned_settings.cache_clear()

    yield use
    presets.tuned_settings.cache_clear()


def found():
    return [(m.settings["gamma"], m.settings["hidden"], m.steps) for m in fnrl.load("run").members]


@pytest.mark.parametrize("again", [TRAIN, ["resume", "run"]])
def test_a_run_keeps_its_settings_and_steps_when_the_preset_changes(use, again, capsys):
    use(ppo=SMALL | {"steps": 8, "gamma": 0.9})
    assert main(TRAIN) == 0
    use(ppo=TODAY)
    assert main([*again, "--seeds", "2"]) == 0
    assert found() == [(0.9, (4,), 8)] * 2
    assert "ppo keeps the settings that it began with" in capsys.readouterr().err
    assert main([word for word in TRAIN if word != "lr=0.01"] + ["--seeds", "2"]) == 2
    assert "lr: 0.01 -> " in capsys.readouterr().err


def test_a_run_from_before_its_preset_keeps_the_defaults_and_counts_as_having_none(use):
    small = ["num_envs=2", "rollout_steps=4", "--steps", "8", "--no-compile", "--dir", "run"]
    use(trpo={"steps": 8, "gamma": 0.9})
    assert main(["train", "ppo,trpo", "CartPole-v1", "batch_size=8", "--preset", *small]) == 0
    use(ppo=TODAY, trpo={"steps": 8, "gamma": 0.9})
    assert main(["resume", "run", "--steps", "16"]) == 0
    assert found() == [(0.99, (64, 64), 16), (0.9, (64, 64), 16)]
    assert "trpo got a preset and ppo did not" in fnrl.load("run").compare("ppo", "trpo").verdict


def test_a_study_keeps_its_settings_too(use, capsys):
    use(ppo=SMALL | {"steps": 8, "gamma": 0.9})
    tune = ["tune", "ppo", "CartPole-v1", "lr=1e-3:1e-2", "--trials", "1", "--seeds", "1"]
    assert main([*tune, "--no-compile", "--workers", "1", "--dir", "study"]) == 0
    use(ppo=TODAY)
    assert main(["resume", "study", "--workers", "1"]) == 0
    assert "ppo keeps the settings that it began with" in capsys.readouterr().err


def test_a_setting_that_came_after_the_run_has_its_default_and_not_the_presets():
    start = Start({"gamma": 0.9}, set(), steps=8)
    today = fnrl.MBPO(gamma=0.5, model_weight_decay=1e-4)
    assert start.in_place_of(today) == (fnrl.MBPO(gamma=0.9), 8)


def test_a_setting_that_was_swept_later_keeps_its_first_value_too(use):
    use(ppo=SMALL | {"steps": 8, "gamma": 0.9})
    assert (main(TRAIN), main([*TRAIN, "gamma=0.1,0.2"])) == (0, 0)
    use(ppo=TODAY)
    assert main(["resume", "run"]) == 0
    assert [gamma for gamma, *_ in found()] == [0.9, 0.1, 0.2]
