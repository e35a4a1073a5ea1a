"""A run against tables of curves, whose seed `s` scores `step + s`."""

import numpy as np
import pandas as pd
import pytest

import fnrl
from fnrl.cli.main import main
from fnrl.experiment.analysis.beside import Beside
from fnrl.experiment.run import with_tables
from tests.experiment.runs import PPO, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*seeds")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("beside") / "run"
    algo = PPO.replace(num_envs=10, rollout_steps=10, batch_size=100)
    return train(algo, "CartPole-v1", steps=300, seeds=5, eval_every=100, dir=directory)


def frame(steps, env="CartPole-v1", algo="Theirs"):
    rows = [(algo, env, seed, step, step + seed) for seed in range(5) for step in steps]
    return pd.DataFrame(rows, columns=["algo", "env", "seed", "step", "return"])


def table(*arguments, **options):
    return fnrl.load_curves(frame(*arguments), **options)


def iqm(scores):
    return pytest.approx(np.sort(scores)[1:-1].mean())


def test_a_longer_table_is_read_at_its_step_nearest_to_the_runs_end(run):
    result = run.compare("ppo", table([0, 290, 299, 310, 900]))
    assert (result.steps, result.iqm_b.value, result.winner) == ((299, 300), 301, "Theirs")
    assert result.iqm_a.value == iqm(run.scores()["score"])


@pytest.mark.parametrize("steps", [[0, 100, 200], [200, 400]])
def test_the_run_is_read_at_an_earlier_evaluation_if_need_be(run, steps):
    result = run.compare("ppo", table(steps))
    assert (result.steps, result.iqm_b.value) == ((200, 200), 202)
    assert result.iqm_a.value == iqm(run.dataframe().query("step == 200")["eval_return"])


def test_a_seed_that_ends_early_is_not_left_out(run):
    rows = frame([100, 200, 300]).query("seed > 0 or step == 100")
    result = run.compare("ppo", fnrl.load_curves(rows))
    assert (result.steps, result.seeds) == ((100, 100), 5)
    assert "end early: Theirs's seed 0 on CartPole-v1 at 100" in result.notes[0]


def test_a_step_that_both_have_goes_before_a_later_one_that_is_only_near():
    dense, sparse = table([960, 1000, 1040, 1080]), table([1000, 2000], "CartPole-v1", "Other")
    assert Beside.of_tables(dense, sparse).compare("Theirs").steps == (1000, 1000)


def test_each_variant_of_a_table_has_its_own_version_and_no_part_in_anothers_scale(run):
    rows = pd.concat([frame([300], "CartPole-v0", "Old"), frame([100])])
    with pytest.raises(fnrl.FnrlError, match="the table has Old, Theirs"):
        run.compare("ppo", both := fnrl.load_curves(rows))
    beside_old = with_tables(run, [both]).compare("ppo", "Theirs", normalize="minmax")
    assert beside_old.iqm_b == run.compare("ppo", table([100]), normalize="minmax").iqm_b


def test_a_table_of_other_tasks_is_refused(run):
    with pytest.raises(fnrl.FnrlError, match="has Hop-v1, and none of CartPole-v1"):
        run.compare("ppo", table([300], "Hop-v1"))


def test_without_a_step_in_common_there_are_curves_but_no_comparison(run):
    theirs = table([0, 150, 250, 350, 450])
    with pytest.raises(fnrl.FnrlError, match=r"has 100; 200; 300\. Theirs has 150; 250; 350"):
        run.compare("ppo", theirs)
    ours, drawn = run.plot(beside=theirs).axes[0].lines
    assert ours.get_xdata().tolist() == [100, 200, 300]
    assert ours.get_ydata()[-1] == iqm(run.scores()["score"])
    assert drawn.get_xydata().tolist() == [[step, step + 2] for step in (0, 150, 250, 350)]


def test_another_version_gets_a_verdict_only_if_it_is_called_the_same(run):
    result = run.compare("ppo", table([300], "CartPole-v0"))
    assert (result.winner, result.b) == (None, "Theirs (v0)")
    assert "versions differ (CartPole-v1 here, and CartPole-v0 in table)" in result.verdict
    same = run.compare("ppo", table([300], "CartPole-v0", same_env={"CartPole-v0": "CartPole-v1"}))
    assert same.winner == "Theirs (v0)"
    assert "versions differ" in same.notes[0]
    assert "versions may differ" in run.compare("ppo", table([300], "cart-pole")).notes[0]


@pytest.mark.parametrize("kind", ["scores", "aggregate", "profiles"])
def test_figures_of_scores_name_their_step_and_the_other_version(run, kind):
    tables = [table([100, 200], "CartPole-v0"), table([200, 300], "CartPole-v1", "PPO")]
    figure = run.plot(kind, beside=tables)
    texts = {text.get_text() for text in figure.findobj(lambda x: hasattr(x, "get_text"))}
    assert {"ppo", "Theirs (v0)", "PPO (table)"} <= texts
    assert figure.axes[0].get_xlabel().startswith("return at 200 steps")


def test_a_member_that_diverged_still_counts_as_the_worst():
    algo = PPO.replace(num_envs=10, rollout_steps=10, batch_size=100, optimizer="sgd", lr=1e30)
    with pytest.warns(RuntimeWarning, match="diverged"):
        run = train(algo, "Pendulum-v1", steps=2000, seeds=2, eval_every=1000)
    result = run.compare("ppo", table([1000], "Pendulum-v1"))
    assert (result.steps, result.seeds) == ((1000, 1000), 2)
    assert result.probability_of_improvement.value == 0


def test_the_commands_give_what_the_methods_do(run, capsys):
    pd.concat([frame([100, 300]), frame([300], algo="Other")]).to_csv("t.csv")
    words = ["compare", str(run.dir), "t.csv"]
    assert main(words) == 2
    assert "Theirs, Other; choose one by --variant" in capsys.readouterr().err
    assert main([*words, "--variant", "Theirs"]) == 0
    expected = run.compare("ppo", fnrl.load_curves("t.csv", where={"algo": "Theirs"}))
    assert capsys.readouterr().out == f"{expected}\n"
    assert main([*words, "--where", "algo=theirs", "--step", "100"]) == 0
    assert "ppo against Theirs on CartPole-v1 at 100 steps" in capsys.readouterr().out
    assert main(["plot", str(run.dir), "t.csv", "--out", "a.svg"]) == 0


def test_two_files_with_steps_are_never_pooled_over_them(capsys):
    for name, steps in ("a", [100, 200]), ("b", [100]):
        rows = frame(steps, algo=name).query("seed == 0").rename(columns={"return": "score"})
        rows.drop(columns="seed").to_csv(f"{name}.csv")
    assert main(["compare", "a.csv", "b.csv"]) == 0
    assert "a against b on CartPole-v1 at 100 steps" in capsys.readouterr().out
