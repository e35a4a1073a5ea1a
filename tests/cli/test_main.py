import shlex
import sys
from pathlib import Path

import gymnasium
import pytest

import fnrl
from fnrl.cli.building import build_sweep
from fnrl.cli.main import COMMANDS, _parse, main
from tests.experiment.runs import PPO, assert_same_run, run_python, train

TINY = "hidden=[4] num_envs=2 rollout_steps=4 batch_size=8 epochs=1 --no-compile"
MY_FILE = """
import fnrl
from tests.experiment import runs

def spo_loss(ratio, advantage, clip, *, beta=0.5):
    return -(ratio * advantage).mean() + beta / clip * (ratio - 1).square().mean()

spo = fnrl.PPO(policy_loss=spo_loss)

class Point(runs.Point):
    pass
"""
CONFIG = """
env = "my.py:Point"
steps = 8
seeds = [4, 5]
compile = false

[algo.ppo]
clip = 0.1

[algo.mine]
algo = "ppo"
policy_loss = "my.py:spo_loss"

[settings]
hidden = [4]
rollout_steps = 2
batch_size = 8
clip = 0.3

[grid]
max_grad_norm = ["none"]
lr = [0.1, 0.2]

[env_kwargs]
centre = 2.0
"""


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command, and gives its exit status, output and errors."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my.py").write_text(MY_FILE)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def test_help_does_not_import_torch():
    run_python(
        "import sys, contextlib; from fnrl.cli.main import main\n"
        f"for command in [[], *([name] for name in {list(COMMANDS)})]:\n"
        "    with contextlib.suppress(SystemExit): main([*command, '--help'])\n"
        "assert not {'torch', 'numpy', 'gymnasium'} & sys.modules.keys()"
    )


@pytest.mark.parametrize(
    ("line", "shown", "absent"),
    [
        ("train --help", ["clip=0.2 (swept)", "max_kl=0.01"], []),
        ("train ppo CartPole-v1 lr=1 -h", ["--seeds", "clip=0.2 (swept)\n        The"], ["max_kl"]),
        ("tune --help td3-gsde,dqn", ["sde_lr=0.0003", "double=False"], [" clip="]),
        ("train my.py:spo --help", ["PPO(policy_loss=spo_loss)", "clip=0.2"], ["max_kl"]),
    ],
)
def test_help_has_the_settings_of_the_named_algorithms(cli, capsys, line, shown, absent):
    with pytest.raises(SystemExit, match="0"):
        cli(line)

    text = capsys.readouterr().out
    assert [each for each in shown + absent if each in text] == shown


def test_workers_can_start_before_torch_loads():
    run_python(
        "import sys; from fnrl.cli.launching import Options, early_workers\n"
        "with early_workers(Options()): assert 'torch' not in sys.modules"
    )


@pytest.mark.slow
def test_train_says_what_it_uses_and_leaves_a_run_with_a_picture(cli):
    status, out, err = cli(f"train PPO CartPole-v1 --seeds 2 --steps 64 {TINY}")

    assert status == 0
    assert "using the ppo preset for CartPole-v1" in err
    assert "tensor twin" in err
    assert "IQM [95% interval]" in out
    assert Path("runs/ppo-CartPole-v1-1/learning_curves.png").read_bytes().startswith(b"\x89PNG")
    settings = fnrl.load("runs/ppo-CartPole-v1-1").members[0].settings
    assert settings["lr_schedule"] == fnrl.preset("ppo", "CartPole-v1").lr_schedule
    assert settings["hidden"] == (4,)


@pytest.mark.slow
def test_a_sweep_from_the_users_file_resumes_elsewhere_and_reports(cli, monkeypatch, tmp_path):
    line = f"train ppo,my.py:spo my.py:Point beta=0.1,1 {TINY} schedule_steps=99 --seeds 2"
    assert cli(f"{line} --steps 16 --dir unbroken --workers 1")[0] == 0
    assert cli(f"{line} --steps 8 --dir run --workers 1")[0] == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    assert cli("resume ../run --steps 16 --workers 2")[0] == 0

    assert_same_run("../run", "../unbroken")
    points = [(member.variant, member.point) for member in fnrl.load("../run").members[::2]]
    assert points == [("ppo", {}), ("spo", {"beta": 0.1}), ("spo", {"beta": 1.0})]
    (tmp_path / "my.py").write_text(MY_FILE.replace("square", "abs"))
    status, _, err = cli("resume ../run")
    assert status == 2
    assert "spo.policy_loss: spo_loss, or code that it uses, has been edited" in err
    (tmp_path / "my.py").unlink()
    status, out, _ = cli("report ../run")
    assert status == 0
    assert Path(out.rpartition("report: ")[2].strip()).is_file()


@pytest.mark.slow
def test_a_config_file_holds_an_experiment_and_flags_override_it(cli):
    Path("lab").mkdir()
    Path("my.py").rename("lab/my.py")
    Path("lab/e.toml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")

    status, _, err = cli("train --config lab/e.toml lr=0.01 --dir run --seeds 1 --quiet")

    assert (status, err) == (0, "")
    names = ("clip", "lr", "max_grad_norm", "policy_loss")
    got = [(m.variant, m.seed, *map(m.settings.get, names)) for m in fnrl.load("run").members]
    assert got == [
        ("ppo", 0, 0.1, 0.01, None, "clipped_surrogate"),
        ("mine", 0, 0.3, 0.01, None, "spo_loss"),
    ]


@pytest.mark.slow
def test_resume_takes_a_run_from_python_unless_it_needs_the_users_code(cli):
    train(PPO, "FrozenLake-v1", env_kwargs={"is_slippery": False}, grid={"lr": [0.1]}, dir="run")
    train(dir="mine")

    assert cli("resume run --seeds 3")[0] == 0
    assert [member.status for member in fnrl.load("run").members] == ["finished"] * 3
    assert "call fnrl.train again" in cli("resume mine")[2]


@pytest.mark.slow
def test_several_environments_are_the_tasks_of_a_multi_task_algorithm(cli):
    assert cli(f"train sharedppo FrozenLake-v1,my.py:Point --steps 8 --dir run {TINY}")[0] == 0

    assert set(fnrl.load("run").scores().task) == {"FrozenLake-v1", "Point"}


def test_settings_are_checked_together_with_each_grid_point(cli):
    losses = [f"{Path('my.py').absolute()}:{name}" for name in ("spo_loss", "other")]
    Path("my.py").write_text(f"{MY_FILE}other = lambda ratio, advantage: ratio.mean()")
    config = {
        "algo": {"a": {"algo": "ppo", "rollout_steps": 2}},
        "env": {"e": "FrozenLake-v1"},
        "settings": {"num_envs": 2, "beta": 0.1},
        "grid": {"batch_size": [2, 4], "policy_loss": losses},
    }

    sweep, _ = build_sweep(config, print)

    got = [(c.algo.batch_size, c.algo.settings().get("beta")) for c in sweep.configurations]
    assert got == [(2, 0.1), (2, None), (4, 0.1), (4, None)]
    assert {key for c in sweep.configurations for key in c.point} == {"batch_size", "policy_loss"}
    config["algo"]["a"]["clipp"] = 0.1
    with pytest.raises(fnrl.FnrlError, match="did you mean 'clip'"):
        build_sweep(config, print)


def test_an_id_that_a_file_registers_keeps_its_time_limit_and_resumes_after_a_fix(cli, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.spec("CartPole-v1"))
    source = (
        "import gymnasium; from tests.experiment import runs\n"
        "class Mine(runs.Point):\n"
        "    def step(self, action): return super().step({})\n"
        "gymnasium.register('Mine-v0', Mine, max_episode_steps=2)\n"
    )
    Path("ids.py").write_text(source.format("action"))
    assert cli(f"train ppo ids.py:Mine-v0 --steps 8 --dir run {TINY}")[0] == 0
    Path("ids.py").write_text(source.format("action + 0"))

    status, _, err = cli("resume run --steps 16")
    assert status == 2
    assert "--accept-env-edits" in err
    assert cli("resume run --steps 16 --accept-env-edits")[0] == 0

    assert fnrl.load("run").episodes()["length"].tolist() == [2] * 8


def test_check_env_prints_its_findings(cli):
    status, out, _ = cli("check-env my.py:Point --env-kwarg centre=2")

    assert status == 0
    assert "resume exactly" in out
    assert cli("check-env my.py:spo_loss")[0] == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "name an algorithm and an environment"),
        ("train ppoo CartPole-v1", "unknown algorithm 'ppoo'; did you mean 'ppo'?"),
        ("train ppo cartpole-v1", "did you mean 'CartPole-v1'?"),
        ("train ppo CartPole-v1 gama=0.9", "unknown setting 'gama'; did you mean 'gamma'?"),
        ("train ppo CartPole-v1 --seeds 0", "seeds must be a whole number from 1"),
        ("train ppo CartPole-v1 --seeds 1 lr=-1", "lr must be a finite number of at least 0"),
        ("train ppo CartPole-v1 gamma=0.9,1.1", "gamma must be a finite number from 0 to 1"),
        ("train ppo CartPole-v1 steps=10", "write --steps"),
        ("train ppo CartPole-v1 eval_every=10", "write --eval-every"),
        ("train ppo CartPole-v1 keep_every=10,20", "write --keep-every"),
        ("tune ppo CartPole-v1 lr=0:1 trials=4", "write --trials"),
        ("tune ppo CartPole-v1 max_envs=2,4", "write --max-envs"),
        ("profile ppo members=4", "write --members"),
        ("train ppo CartPole-v1 trials=4", "unknown setting 'trials'"),
        ("train ppo CartPole-v1 --seed 1 --steps 0", "unrecognized arguments: --seed"),
        ("train ppo CartPole-v1 --workers two", "--workers: invalid int value"),
        ("trian", "invalid choice: 'trian'"),
        ("train ppo CartPole-v1 hidden=64,64", "such as [64, 64]"),
        ("train ppo CartPole-v1 --config points.toml lr=1 --steps 0", "lr is set by the points"),
        ("train ppo CartPole-v1 --steps ten", "steps must be a whole number"),
        ("train sac CartPole-v1", "SAC needs continuous (Box) actions"),
        ("train ppo my.py:Point", "give --steps"),
        ("train ppo,PPO CartPole-v1", "one name twice"),
        ("train my.py CartPole-v1", "as in my.py:name"),
        ("train my.py:sop CartPole-v1", "did you mean 'spo'?"),
        ("train my.py:Point CartPole-v1", "algo must be an algorithm"),
        ("train my.py:spo_loss CartPole-v1", "a loss is a setting, such as policy_loss"),
        ("train ppo CartPole-v1 learning_rate=0.1", "use 'lr'"),
        ("train ppo CartPole-v1 --lr 0.1", "a setting is written lr=3e-4"),
        ("train absent.py:x CartPole-v1", "there is no file"),
        ("train broken.py:x CartPole-v1", "broken.py, line 2: NameError"),
        ("train --config absent.toml", "cannot read absent.toml"),
        ("train --config my.py", "my.py is not valid TOML"),
        ("train --config typo.toml", "'Seeds'; did you mean 'seeds'?"),
        ("train --config type.toml", "compile in type.toml must be true or false"),
        ("resume .", "is not a run"),
        ("report absent", "there is no such directory"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, line, message):
    Path("broken.py").write_text("\nx = y\n")
    Path("typo.toml").write_text("Seeds = 3")
    Path("points.toml").write_text("points = [{lr = 0.1}]")
    Path("type.toml").write_text("compile = 3")
    before = set(Path().iterdir())

    status, out, err = cli(line)

    errors = [text for text in err.splitlines() if not text.startswith("using the")]
    assert (status, out, len(errors)) == (2, "", 1)
    assert message in errors[0]
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("ppo CartPole-v1 --compile inductor", "inductor"),
        ("--compile=Inductor ppo CartPole-v1", "inductor"),
        ("--compile ppo CartPole-v1", True),
        ("ppo CartPole-v1 --compile lr=0.1", True),
        ("ppo CartPole-v1 --no-compile", False),
    ],
)
def test_compile_takes_inductor_and_no_other_word(words, expected):
    arguments = _parse(["train", *words.split()])

    assert (arguments.algo, arguments.env, arguments.compile) == ("ppo", "CartPole-v1", expected)
