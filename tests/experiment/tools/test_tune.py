import json
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fnrl
from fnrl.cli.main import main
from fnrl.experiment.analysis.statistics import importance
from fnrl.experiment.tools.tuning.journal import Journal, Trial
from fnrl.experiment.tools.tuning.proposals import propose
from fnrl.experiment.tools.tuning.space import Range, Space
from tests.experiment.runs import PPO, SAC, Point, same_tensors, start_python, wait_for

HOW = {"compile": False, "progress": False, "workers": 1}
SPACE = {"lr": (1e-6, 0.1, "log"), "lam": (0, 1), "epochs": [1, 2]}
PLAIN = PPO.replace(schedule_steps=None, lr=1e-6, lr_schedule="linear")


class Target(fnrl.TensorEnv):
    """One step, in which the best action is 0.8."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    max_steps = 1

    def reset(self, key):
        return fnrl.random.uniform(key, (1,))

    def observe(self, state):
        return state

    def step(self, state, action, key):
        return state, -(action[0] - 0.8).abs(), True


def tuned(**how):
    own = {"algo": PLAIN, "env": Target(), "space": SPACE, "steps": 72, "trials": 9, "seeds": 2}
    return fnrl.tune(**own | HOW | how)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tuned(dir=tmp_path_factory.mktemp("study"))


@pytest.mark.slow
def test_halving_stops_the_worst_and_fresh_seeds_confirm_the_winner(study):
    trials = study.trials
    assert trials["steps"].tolist() == [72] + [24] * 2 + [8] * 6
    assert sum(m.steps for m in study.search.members) == 2 * trials["steps"].sum()
    assert study.best == PLAIN.replace(**{key: trials[key][0].item() for key in SPACE})
    first = [trial.scores[0]["Target"] for trial in study._journal.trials]
    assert set(np.argsort(first)[-3:]) == set(trials["trial"][:3])

    chose, confirmed = ({m.seed for m in run.members} for run in (study.search, study.confirmation))
    assert len(confirmed) == 10 and not chose & confirmed
    assert study.comparison.winner == "tuned" and study.best.lr > 1e-3
    assert "26% of a full search" in str(study)
    assert len(study.search._shards[0][0].slots) > 2  # trials share a batched call


@pytest.mark.compiled
@pytest.mark.parametrize("algo", [PLAIN, SAC.replace(schedule_steps=None, lr_schedule="linear")])
def test_the_winning_trial_is_an_unbroken_run_of_its_settings(algo):
    study = tuned(algo=algo, space={"lr": (1e-4, 0.1, "log")}, trials=4, compile=True)
    ours = [m for m in study.search.members if m.steps == 72]
    whole = fnrl.train(study.best, Target(), steps=72, seeds=[m.seed for m in ours], progress=False)
    assert all(same_tensors(a.params, b.params) for a, b in zip(ours, whole.members, strict=True))


@pytest.mark.slow
def test_the_report_shows_the_result_and_the_trials(study, capsys):
    assert main(["report", str(study.dir)]) == 0
    assert "tuned is better than untuned" in capsys.readouterr().out
    page = (study.dir / "report/index.html").read_text()
    assert page.count("data:image/png") == 4 and f"{study.best.lr:.6g}" in page
    assert len((study.dir / "report/trials.csv").read_text().splitlines()) == 10
    assert "<table>" in study._repr_html_()


@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_result_and_can_grow(study):
    code = "from tests.experiment.tools.test_tune import tuned; tuned(dir='study')"
    with start_python(code) as process:
        wait_for(lambda: list(Path("study").glob("search/shards/*/checkpoint-24.*s")))
        process.send_signal(signal.SIGKILL)
    resumed = tuned(dir="study")
    assert resumed.trials.equals(study.trials) and resumed.comparison == study.comparison
    more = tuned(dir="study", trials=11, confirm_seeds=11)
    assert len(more.trials) == 11 and more.comparison.seeds == 11
    with pytest.raises(fnrl.FnrlError, match=r"different study \(space.lr.high: 0.1 -> 0.2"):
        tuned(dir="study", space=SPACE | {"lr": (1e-6, 0.2, "log")})


@pytest.mark.slow
def test_one_point_serves_several_environments_and_a_small_space_is_used_up():
    study = tuned(
        env={"a": Target(), "b": Point}, steps={"a": 72, "b": 24}, space={"lr": [0.01, 1e30]}
    )
    assert study.trials["lr"].tolist() == [0.01, 1e30]  # the other diverges
    assert study.comparison.envs == ("a", "b")
    assert {(m.env, m.steps) for m in study.confirmation.members} == {("a", 72), ("b", 24)}


@pytest.mark.slow
def test_the_command_line_tunes_from_words_and_a_file(capsys):
    Path("t.toml").write_text('trials = 3\n[space]\nlam = "0.5:1"\nlr = [1, 2]\n')
    small = "hidden=[4] rollout_steps=4 batch_size=4 --no-preset --no-compile --workers 1"
    words = f"tune ppo CartPole-v1 lr=1e-4:1e-2:LOG epochs=1,2 {small} --steps 48 --config t.toml"
    words += " --eval-env CartPole-v1 --no-eval-greedy --eval-max-steps 300"
    assert main([*words.split(), "--dir", "s"]) == 0
    printed, terms = capsys.readouterr().out, json.loads(Path("s/study.json").read_text())["terms"]
    assert terms["space"] == {
        "lam": {"low": 0.5, "high": 1, "log": False},
        "epochs": [1, 2],
        "lr": {"low": 1e-4, "high": 1e-2, "log": True},
    }
    assert json.loads(Path("s/search/run.json").read_text())["options"]["eval_greedy"] is False
    assert main(["resume", "s", "--workers", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[:-2] == printed.splitlines()[:-2]
    assert main(["tune", "ppo", "CartPole-v1"]) == main(["resume", "s", "--steps", "9"]) == 2


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"space": {"lam": (0.5, 2)}}, "in space: .*lam must be"),
        ({"space": {"rate": (0, 1)}}, "in space: unknown PPO setting 'rate'"),
        ({"space": {"lr": (0, 1, "log")}}, "0 < low < high"),
        ({"space": {"lr": 0.1}}, "must be a range such as"),
        ({"space": {"hidden": (4, 4, 4)}}, "must be a range such as"),
        ({"space": {"epochs": [1, 1]}}, "a choice twice"),
        ({"space": {}}, "space must be a dict"),
        ({"confirm_seeds": 5}, "confirm_seeds must be"),
        ({"algo": {"a": PPO}}, "one algorithm"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(how, message, tmp_path):
    with pytest.raises(fnrl.FnrlError, match=message):
        tuned(dir="study", **how)
    assert not (tmp_path / "study").exists()


def test_whole_bounds_give_whole_numbers_only_to_settings_that_count():
    axes = Space.of(PPO, {"lam": (0, 1), "epochs": (1, 4.0), "target_kl": (1, 2)}).axes
    assert [type(axis.low) for axis in axes.values()] == [float, int, float]
    assert axes["epochs"] == Range(1, 4, False)


def test_proposals_are_valid_and_new_and_move_towards_good_scores():
    space = Space.of(PPO, {"lam": (0, 1), "rollout_steps": [2, 8], "batch_size": [4, 16]})
    journal = Journal({"rungs": [{}]})
    for batch in range(3):
        draws = propose(space, journal, 16)
        journal.trials += [Trial(batch, d, [{"env": -abs(d["lam"] - 0.3)}]) for d in draws]
    points = [space.point(trial.draw) for trial in journal.trials]
    assert len({str(point) for point in points}) == 48
    assert all(point["batch_size"] <= 2 * point["rollout_steps"] for point in points)
    misses = np.abs([point["lam"] - 0.3 for point in points])
    assert misses[32:].mean() < 0.6 * misses[:16].mean()


def test_importance_is_the_share_of_variance_between_groups():
    random = np.random.default_rng(0)
    choice, noise = random.integers(2, size=4000), random.normal(size=(2, 4000))
    outcome = 2 * choice + noise[0]  # each term has a variance of 1
    assert importance(choice, outcome, True) == pytest.approx(0.5, abs=0.03)
    assert importance(noise[1], outcome, False) < 0.01
    assert importance(np.arange(8.0), np.repeat([0.0, 5, 1, 2], 2), False) == 1
