"""Messages that say all that is needed, and no more."""

import re
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import onnxruntime
import pytest

import fnrl
from fnrl.cli.main import main
from fnrl.core.settings import setting_names
from tests.experiment.runs import PPO, Point, train


def refusal(call, *arguments, **options):
    with pytest.raises(fnrl.FnrlError) as caught:
        call(*arguments, **options)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.onnx", "A.ONNX"])
def test_an_export_has_the_format_that_its_name_says(name):
    train().members[0].policy().export(name)
    assert [each.name for each in onnxruntime.InferenceSession(name).get_outputs()] == ["action"]


def test_an_unknown_setting_lists_every_setting():
    listed = set(re.findall(r"\w+", refusal(train, grid={"zzz": [1]})))
    assert listed >= setting_names(PPO, {})


def test_a_refused_resume_shows_the_entry_that_differs():
    centre = tuple(1000.125 + number for number in range(50))

    def env(centre):
        return Point(centre[0])

    train(env=env, env_kwargs={"centre": centre}, dir="run")
    message = refusal(train, env=env, env_kwargs={"centre": (*centre[:-1], 7.5)}, dir="run")

    assert "centre[49]: 1049.125 -> 7.5" in message


def test_a_full_disk_gives_sizes_that_are_not_zero(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    assert re.search(r"need [1-9][\d.]* kB, but .* room for \d+ bytes", refusal(train, dir="run"))


@pytest.mark.parametrize(("key", "value"), [("steps", '"32"'), ("workers", '"2"')])
def test_a_number_in_quotes_is_called_text(key, value, capsys):
    Path("a.toml").write_text(f'algo = "ppo"\nenv = "CartPole-v1"\n{key} = {value}\n')

    assert main(["train", "--config", "a.toml"]) == 2

    message = capsys.readouterr().err
    assert "remove the quotes" in message
    assert "number or a number" not in message


def test_a_warning_of_each_instance_is_given_once():
    def make():
        gym.logger.warn("this environment is out of date")
        return Point()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(env=make)

    assert ["out of date" in str(each.message) for each in caught] == [True]


def mistaken_loss(ratio, advantage):
    return {}["missing"]


MISTAKE = f"{__file__}:{mistaken_loss.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_an_error_in_a_loss_has_a_traceback_of_the_users_code(compile):
    with pytest.raises(KeyError) as caught:
        train(PPO.replace(policy_loss=mistaken_loss), compile=compile)

    frames = [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert frames[-3:] == ["train", "wrapper", "mistaken_loss"]


@pytest.mark.slow
def test_from_a_worker_the_users_line_comes_first():
    with pytest.raises(RuntimeError, match=r"^\S*(test_messages|mistaken_loss).*KeyError"):
        train(PPO.replace(policy_loss=mistaken_loss), workers=2)


def test_on_the_command_line_the_users_line_comes_first(capsys):
    command = ["train", "ppo", "CartPole-v1", f"policy_loss={__file__}:mistaken_loss"]
    with pytest.raises(KeyError):
        main([*command, "--steps", "1", "--no-compile", "--workers", "1"])

    assert f"fnrl: {MISTAKE}: KeyError('missing')" in capsys.readouterr().err
