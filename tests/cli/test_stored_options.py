"""What a command stores of `--eval-env` and of secrets, and what a later one needs again."""

import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

import fnrl
from fnrl.cli.main import main
from tests.experiment.runs import train
from tests.fixtures.training_signals import Pays

TINY = "hidden=[4] num_envs=2 rollout_steps=4 batch_size=8 epochs=1 --no-compile --workers 1"
MY_FILE = """
from tests.fixtures.training_signals import Pays

class Locked(Pays):
    def __init__(self, api_key, server=None, key_reward=0):
        assert api_key.startswith("sk-"), f"{api_key} is refused"
        assert not server or server["Password"].startswith("pw-")
        super().__init__()

class Long(Pays):
    def __init__(self):
        super().__init__(length=7)
"""
CONFIG = """
algo = "ppo"
env = "my.py:Locked"
steps = 8
[env_kwargs]
api_key = "sk-first"
key_reward = 12345
server = {host = "here", Password = "pw-first"}
"""


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my.py").write_text(MY_FILE)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def all_bytes(directory):
    return b"".join(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file())


def scores(directory):
    return [member.score for member in fnrl.load(directory).members]


def test_a_secret_is_stored_nowhere_and_a_resume_asks_for_it(cli):
    Path("my.toml").write_text(CONFIG)
    assert cli(f"train {TINY} --config my.toml --dir run")[0] == cli("report run")[0] == 0

    status, _, err = cli("resume run --steps 16")
    assert status == 2
    assert "give api_key, server.Password again" in err
    again = "--env-kwarg api_key=sk-second --env-kwarg server.Password=pw-second"
    assert cli(f"resume run --steps 16 {again}")[0] == 0

    assert fnrl.load("run").members[0].steps == 16
    assert not any(word in all_bytes("run") for word in (b"sk-", b"pw-first", b"pw-second"))
    assert b'"key_reward": 12345' in all_bytes("run")


def test_an_evaluation_asks_for_a_secret_and_no_error_shows_one(cli):
    cli(f"train ppo my.py:Locked {TINY} --steps 8 --env-kwarg api_key=sk-first --dir run")
    evaluate = "evaluate run --episodes 1 --env my.py:Locked"

    assert "give api_key again" in cli(evaluate)[2]
    assert cli(f"{evaluate} --env-kwarg api_key=sk-second")[1].split()[-1].endswith(",15.0")
    assert "<secret> is refused" in cli(f"{evaluate} --env-kwarg api_key=mistyped")[2]


def test_a_secret_is_no_part_of_the_evidence():
    for secret in ("sk-first", "sk-second"):
        train(env=Pays, env_kwargs={"api_key": secret, "length": 2}, steps=8, dir=f"{secret}/a")
        train(env=partial(Pays, api_key=secret), steps=8, dir=f"{secret}/b")

    for name in "ab":
        first, second = (Path(s, name, "run.json").read_text() for s in ("sk-first", "sk-second"))
        assert first == second
    with pytest.raises(fnrl.FnrlError, match="give api_key again"):
        train(env=Pays, env_kwargs={"length": 2}, dir="sk-first/a")
    given = partial(Pays, api_key="sk-third")
    assert fnrl.load("sk-first/a").evaluate(1, env=given).tolist() == [[10], [10]]


@pytest.mark.slow
def test_a_study_keeps_no_secret(cli):
    tune = f"tune ppo my.py:Locked lr=1e-4:1e-2 {TINY} --steps 8 --trials 2 --seeds 1 --dir study"
    assert cli(f"{tune} --env-kwarg api_key=sk-first")[0] == 0

    assert b"sk-first" not in all_bytes("study")
    assert "give api_key again" in cli("resume study")[2]
    assert cli("resume study --env-kwarg api_key=sk-second")[0] == 0


@pytest.mark.parametrize("eval_env", ["my.py:Long", "Pays=my.py:Long"])
def test_a_resume_scores_in_the_eval_env_of_its_command(cli, eval_env):
    cli(f"train ppo my.py:Pays {TINY} --steps 8 --eval-env {eval_env} --dir run")

    assert cli("resume run --seeds 2")[0] == 0

    assert scores("run") == [35, 35]


def test_an_eval_env_that_is_an_id_needs_no_code(cli):
    short = {"env_kwargs": {"max_episode_steps": 2}, "steps": 8, "dir": "run"}
    train(env="MountainCar-v0", eval_env="MountainCar-v0", **short)

    assert cli("resume run --seeds 3 --workers 1")[0] == 0

    assert scores("run") == fnrl.load("run").evaluate(1)[:, 0].tolist() == [-200] * 3


def test_a_config_file_names_an_eval_env_beside_it(cli):
    Path("sub").mkdir()
    Path("my.py").rename("sub/my.py")
    Path("sub/my.toml").write_text('algo = "ppo"\nenv = "my.py:Pays"\neval_env = "my.py:Long"')

    assert cli(f"train {TINY} --config sub/my.toml --steps 8 --dir run")[0] == 0

    assert scores("run") == [35]


def test_each_task_may_have_an_eval_env(cli):
    Path("my.py").write_text(MY_FILE + "class Other(Pays): pass")
    tasks = "my.py:Pays,my.py:Other --eval-env Pays=my.py:Long,Other=my.py:Pays"
    cli(f"train sharedppo {tasks} {TINY} --steps 8 --dir run")

    assert cli("resume run --seeds 2 --workers 1")[0] == 0

    scored = fnrl.load("run").scores().groupby("task")["score"].agg(list)
    assert scored.to_dict() == {"Pays": [35, 35], "Other": [15, 15]}


def test_a_run_whose_logged_returns_are_all_outdated_still_reports(cli):
    cli(f"train ppo my.py:Long {TINY} --steps 16 --dir run")
    Path("my.py").write_text(MY_FILE.replace("length=7", "length=4"))

    status, out, _ = cli("resume run --accept-env-edits")

    assert (status, cli("report run")[0], scores("run")) == (0, 0, [20])
    assert "Long was edited while this run trained" in out
    assert fnrl.load("run").episodes().empty


def test_a_run_that_ended_before_its_first_checkpoint_resumes_with_its_log_info(cli):
    assert cli(f"train ppo FrozenLake-v1 {TINY} --steps 8 --dir run --log-info prob")[0] == 0
    shutil.rmtree("run/shards")

    assert cli("resume run")[0] == 0

    assert "prob" in fnrl.load("run").scores()
