import gc
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fnrl
from tests.experiment.runs import PPO, SAC, Point, same_tensors, stop_at, train
from tests.support import tiny


def penalised(ratio, advantage, *, beta=0.5):
    penalty = (ratio - 1).square().mean()
    return -(ratio * advantage).mean() + beta * penalty, {"beta": beta}


@pytest.fixture(scope="module")
def swept():
    variants = {"ppo": PPO, "spo": PPO.replace(policy_loss=penalised)}
    envs = {"near": Point, "far": lambda: Point(3.0)}
    return train(variants, envs, grid={"beta": [0.25, 2.0]}, seeds=[7, 3], eval_every=8)


def test_members_are_variants_by_environments_by_points_by_seeds(swept):
    expected = [("ppo", env, {}) for env in ("near", "far")]
    expected += [("spo", env, {"beta": beta}) for env in ("near", "far") for beta in (0.25, 2.0)]

    got = [(m.variant, m.env, m.point, m.seed) for m in swept.members]

    assert got == [(*configuration, seed) for configuration in expected for seed in (7, 3)]
    assert [m.index for m in swept.members] == list(range(12))
    assert {(m.status, m.steps) for m in swept.members} == {("finished", 16)}
    assert swept.members[-1].settings["policy_loss"] == "penalised"


def test_metrics_are_labelled_with_the_settings_that_the_loss_was_given(swept):
    table = swept.dataframe()

    assert list(table.columns[:6]) == ["member", "variant", "env", "seed", "beta", "step"]
    last = table[(table.step == 16) & (table.variant == "spo")]
    assert list(last.beta) == list(last.beta_metric) == [0.25, 0.25, 2.0, 2.0] * 2
    assert table[table.variant == "ppo"].beta.isna().all()
    assert list(table[table.member == 0].step) == [8, 16]
    assert table.eval_return.notna().all()


def test_episodes_are_in_order_with_their_steps(swept):
    episodes = swept.episodes()

    assert list(episodes.columns) == ["member", "step", "return", "length"]
    assert list(episodes.step) == [6, 6, 12, 12] * 12
    assert set(episodes.length) == {3}


def test_the_three_evaluations_use_different_episodes(swept):
    final, selection = swept.scores().score, swept.scores("selection").score
    fresh = swept.evaluate()

    assert fresh.shape == (12, 10)
    assert list(final) == [member.score for member in swept.members]
    assert len({final[0], selection[0], fresh[0].mean()}) == 3
    assert swept.best("near").index == selection[swept.scores().env == "near"].idxmax()


@pytest.mark.slow
def test_a_run_compares_its_variants_and_reports(swept):
    with pytest.warns(UserWarning, match="seeds"):
        comparison = swept.compare("spo", "ppo", env="near", at={"beta": 2.0})

    near = [member.score for member in swept.members if member.env == "near"]
    assert comparison.iqm_a.value == pytest.approx(np.mean(near[-2:]))
    assert "spo beta=0.25" in swept.report("out").read_text()


def test_scores_tell_grid_points_apart_whatever_their_keys_are_called():
    def loss(ratio, advantage, *, score=1.0):
        return -score * (ratio * advantage).mean()

    grid = {"lr": [0.1, 0.2], "score": [3.0]}
    run = train(PPO.replace(policy_loss=loss), grid=grid, seeds=1, steps=8)

    rows = run.scores()[["lr", "score_setting", "score"]].to_numpy().tolist()
    assert rows == [[0.1, 3, run.members[0].score], [0.2, 3, run.members[1].score]]


def test_static_settings_go_to_separate_shards():
    run = train(points=[{"hidden": [3]}, {"hidden": [5], "lr": 0.1}], seeds=1, steps=1, dir="run")

    assert [member.params["actor.0.bias"].shape for member in run.members] == [(3,), (5,)]
    assert [member.steps for member in run.members] == [8, 8]  # a whole iteration
    assert len(list(Path("run/shards").iterdir())) == 2


def test_a_diverged_member_is_reported_and_changes_no_other():
    calm = train(grid={"lr": [1e-3, 2e-3]}, seeds=1)
    with pytest.warns(RuntimeWarning, match="1 of 2 members diverged"):
        wild = train(grid={"lr": [1e-3, 1e30]}, seeds=1)

    assert [member.status for member in wild.members] == ["finished", "diverged"]
    assert same_tensors(wild.members[0].params, calm.members[0].params)
    assert wild.members[0].score == calm.members[0].score
    assert list(wild.scores().score.isna()) == [False, True]
    assert list(np.isnan(wild.evaluate(1)[:, 0])) == [False, True]


def test_a_callback_sees_returns_and_can_stop_the_run():
    seen = []

    run = train(steps=80, callback=lambda progress: (seen.append(progress), stop_at(16)(progress)))

    assert [progress.steps for progress in seen] == [8, 16]
    first = run.episodes().query("step <= 8").groupby("member")["return"].mean()
    np.testing.assert_allclose(seen[0].returns, first)
    assert {(member.status, member.steps) for member in run.members} == {("stopped", 16)}
    assert run.scores().score.notna().all()


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        train(steps=80, dir="run", callback=lambda progress: 1 / (progress.steps - 16))

    run = fnrl.load("run")
    assert [member.steps for member in run.members] == [16, 16]
    assert run.scores().empty


def test_training_leaves_the_process_and_the_disk_as_they_were(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    generator, handler = torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    torch.set_num_threads(2)
    try:
        run = train(steps=8)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)

    assert run.dir is None
    assert torch.equal(generator, torch.get_rng_state())
    assert signal.getsignal(signal.SIGINT) is handler
    del run
    gc.collect()
    assert [path.name for path in tmp_path.rglob("*")] == ["temporary"]


def test_progress_without_a_terminal_is_plain_lines(capsys):
    train({"[red]": PPO}, progress=True)

    out, err = capsys.readouterr()
    assert out == ""
    assert "training 2 members in 1 shard" in err
    assert "done 100%, 16 of 16 steps" in err
    assert "[red]: return -" in err


def test_progress_in_a_terminal_keeps_names_as_text(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    train({"[red]": PPO}, progress=True)

    assert "[red]  return -" in capsys.readouterr().err


@pytest.mark.slow
def test_tensorboard_gets_means_over_seeds_and_no_name_becomes_a_path(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    names = ["../x", "<script>", "=1+1"]

    run = train(dict.fromkeys(names, PPO), dir="in/run", tensorboard=True, eval_every=8)

    assert [member.variant for member in fnrl.load("in/run").members[::2]] == names
    assert [path.name for path in (tmp_path / "in").iterdir()] == ["run"]
    boards = sorted((tmp_path / "in/run/tensorboard").iterdir())
    assert [path.name for path in boards] == ["0-.._x", "1-_script_", "2-=1+1"]
    logged = events.EventAccumulator(str(boards[0] / "seeds-0-1")).Reload().Scalars("eval_return")
    means = run.dataframe().query("variant == '../x'").groupby("step").eval_return.mean()
    assert {event.step: event.value for event in logged} == pytest.approx(means.to_dict())


@pytest.mark.slow
def test_a_multi_task_run_names_its_tasks():
    run = train(*tiny("sharedppo"), steps=64, dir="run")

    for each in (run, fnrl.load("run")):
        assert sorted(each.scores().task) == ["pendulum", "pendulum", "pole", "pole"]
        assert (each.evaluate(2, task="pole") > 0).all()
        assert each.members[0].policy("pendulum").act(np.zeros(3)).shape == (1,)
    assert set(run.episodes().task) == {"pole"}
    with pytest.raises(fnrl.FnrlError, match="pass task="):
        run.evaluate()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "pop"}, "unknown algorithm 'pop'; did you mean"),
        ({"algo": 3}, "algo must be an algorithm"),
        ({"algo": {}}, "algo is an empty dict"),
        ({"algo": {"a\x1b[2J": PPO}}, "printable characters"),
        ({"algo": SAC, "env": "CartPole-v1"}, "SAC needs continuous"),
        ({"env": "CartPol-v1"}, "did you mean 'CartPole-v1'"),
        ({"seeds": 0}, "seeds must be a whole number from 1"),
        ({"seeds": [1, 1]}, "no repeats"),
        ({"seeds": [-1]}, "a seed must be"),
        ({"seeds": 10**6, "grid": {"lr": [1, 2]}}, "over the limit of 1,000,000 members"),
        ({"steps": 0}, "steps must be"),
        ({"grid": {"lr": [-1.0]}}, "lr must be a finite number of at least 0"),
        ({"grid": {"gamma": [1.5]}}, "gamma must be a finite number from 0 to 1"),
        ({"grid": {"gama": [0.5]}}, "unknown setting 'gama'; did you mean 'gamma'"),
        ({"grid": {"lr": 0.1}}, "must be a list"),
        ({"grid": {"lr": [0.1, 0.1]}}, "0.1 twice"),
        ({"grid": {"lr": [0.1]}, "points": [{}]}, "not both"),
        ({"points": {"lr": 0.1}}, "points must be a list of dicts"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"compile": "yes"}, "compile must be"),
        ({"workers": 0}, "workers must be"),
        ({"executor": "rey"}, "did you mean 'ray'"),
        ({"eval_every": 0}, "eval_every must be"),
        ({"callback": 1}, "callback must be"),
        ({"tensorboard": True, "dir": None}, "give a dir"),
        ({"dir": ""}, "dir must be a path"),
    ],
)
def test_bad_arguments_get_one_line_and_leave_nothing(options, message, tmp_path):
    with pytest.raises(fnrl.FnrlError, match=message) as caught:
        train(**{"dir": "run"} | options)

    assert "\n" not in str(caught.value)
    assert not list(tmp_path.iterdir())
