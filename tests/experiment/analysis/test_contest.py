"""Real runs, whose contests are unequal in one way each."""

from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import fnrl
from fnrl.experiment.analysis.contest import shared_steps
from fnrl.experiment.analysis.curves import learning_curves
from fnrl.experiment.analysis.summary import summary
from fnrl.experiment.run import scoreboard
from tests.experiment import runs
from tests.experiment.analysis.fake_run import FakeRun, group

pytestmark = pytest.mark.filterwarnings("ignore:Too few seeds", "ignore:.*members diverged")
GOOD = runs.PPO.replace(lr=0.03, schedule_steps=None)
IDLE, WILD = GOOD.replace(lr=0), GOOD.replace(lr=1e30)


class Aim(fnrl.TensorEnv):
    """One step, in which the best action is `goal`. The cost is the distance from it."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    max_steps = 1

    def __init__(self, goal=0.8):
        self.goal = goal

    def reset(self, key):
        return fnrl.random.uniform(key, (1,))

    def observe(self, state):
        return state

    def step(self, state, action, key):
        miss = (action - self.goal).abs()
        return miss, -miss[0], True

    def info(self, state):
        return {"cost": state[0]}


class Door(gym.Env):
    """A step costs 1, and the episode ends only with the action `exit`."""

    observation_space, action_space = gym.spaces.Box(1, 2, (1,)), gym.spaces.Discrete(2)

    def __init__(self, exit=1):
        self.exit = exit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.ones(1, np.float32), -1.0, bool(action == self.exit), False, {}


def train(algo, env=None, **options):
    return runs.train(algo, env or {"aim": Aim()}, **{"seeds": 10, "steps": 64} | options)


def assert_no_verdict(comparison, cause):
    assert comparison.winner is None
    assert comparison.verdict.startswith("No verdict: ") and cause in comparison.verdict


def test_an_equal_contest_has_its_winner():
    result = train({"good": GOOD, "idle": IDLE}).compare("good", "idle")
    assert (result.winner, result.obstacle, result.steps) == ("good", None, None)


def test_an_iteration_that_overshoots_the_steps_wins_nothing():
    wide = GOOD.replace(num_envs=128, rollout_steps=16, batch_size=128)
    run = train({"wide": wide, "narrow": IDLE}, dir="run")
    result, cause = run.compare("wide", "narrow"), "64 for narrow; 2,048 for wide"
    assert result.difference.low > 0
    assert_no_verdict(result, cause)
    assert f"no equal contest: steps differ (on aim, {cause})" in summary(scoreboard(run))
    assert run.best().variant == "wide"


@pytest.mark.slow
def test_the_report_gives_the_cause_in_place_of_a_winner():
    train({"short": GOOD}, steps=16, dir="run")
    page = train({"long": GOOD}, dir="run").report()
    assert "No verdict: steps differ" in page.read_text() and "is better" not in page.read_text()
    assert pd.read_csv(page.with_name("comparisons.csv"))["winner"].isna().all()


@pytest.mark.parametrize(("steps", "winner"), [(168, "good"), (176, None)])
def test_steps_may_differ_by_a_twentieth(steps, winner):
    train({"idle": IDLE}, steps=160, dir="run")
    assert train({"good": GOOD}, steps=steps, dir="run").compare("good", "idle").winner == winner


@pytest.mark.parametrize("metric", ["return", "cost"])
def test_a_variant_that_trained_longer_ties_with_itself_at_the_steps_that_both_have(metric):
    how = {"eval_every": 16, "log_info": ["cost"]}
    train({"short": GOOD}, steps=16, dir="a", **how)
    train({"long": GOOD}, steps=128, dir="b", **how)
    run = fnrl.load(["a", "b"])
    result = run.compare("long", "short", metric=metric)
    then = np.sort(run.dataframe().query("variant == 'long' and step == 16")[f"eval_{metric}"])
    assert result.iqm_a.value == pytest.approx(then[2:-2].mean())
    assert result.verdict == "No clear difference between long and short at 16 steps."


def test_a_true_lead_at_the_steps_that_both_have_is_a_verdict():
    train({"good": GOOD}, eval_every=32, dir="run")
    run = train({"idle": IDLE}, steps=128, eval_every=32, dir="run")
    assert run.compare("idle", "good").verdict == "good is better than idle at 64 steps."


def test_the_best_grid_point_is_chosen_in_an_equal_contest_too():
    def grown(**how):
        train({"a": GOOD.replace(lr=0.01), "b": IDLE}, steps=32, dir=str(how), **how)
        return train({"a": GOOD}, grid={"lr": [0.005]}, steps=256, dir=str(how), **how)

    run = grown()
    assert run.compare("a", "b").a == "a lr=0.005"
    assert_no_verdict(run.compare("a", "b"), "256 for a lr=0.005")
    assert run.compare("a", "b", at={"lr": 0.01}).obstacle is None
    assert grown(eval_every=32).compare("a", "b").a == "a lr=0.01"


def test_members_that_a_callback_stopped_decide_nothing():
    def stop_one_side(progress):
        progress.stop(list(range(10)))

    run = train({"stopped": GOOD, "whole": GOOD}, callback=stop_one_side, log_info=["cost"])
    for metric in ("return", "cost"):
        assert_no_verdict(run.compare("stopped", "whole", metric=metric), "steps differ")


def test_members_that_wait_for_their_scores_hold_up_the_verdict():
    run = FakeRun(group("a", [9] * 10 + [None]), group("b", [0] * 10))
    assert_no_verdict(fnrl.Run.compare(run, "a", "b"), "1 member without a score yet")


def test_the_round_that_all_share_may_lie_before_the_shortest_ones_end():
    members = pd.DataFrame({"env": "e", "status": "finished", "budget": [500, 900]})
    rows = pd.DataFrame({"member": [0, 0, 1, 1, 1], "step": [200, 400, 205, 600, 800]})
    assert shared_steps(members, rows).tolist() == [200, 205]
    assert shared_steps(members, rows[1:]) is None
    assert shared_steps(members.assign(status=["finished", "diverged"]), rows) is None


def test_unequal_horizons_count_only_where_there_is_a_schedule():
    def compared(algo, **how):
        return train({"a": algo.replace(schedule_steps=8), "b": algo}, **how).compare("a", "b")

    falling = GOOD.replace(lr_schedule="linear")
    assert_no_verdict(compared(falling), "schedule_steps differ (8 for a; 64 for b)")
    assert compared(GOOD).obstacle is None
    dqn = fnrl.DQN(hidden=(4,), batch_size=4, train_freq=8)
    assert_no_verdict(compared(dqn, env="CartPole-v1", seeds=1), "schedule_steps differ")
    swept = train({"a": falling}, grid={"schedule_steps": [1, 64]})
    at = {"schedule_steps": 1}, {"schedule_steps": 64}
    assert swept.compare("a", "a", at=at).winner == "a schedule_steps=64"


def test_shared_steps_do_not_make_up_for_another_horizon():
    falling = GOOD.replace(lr_schedule="linear")
    train({"short": falling}, steps=32, eval_every=32, dir="run")
    run = train({"long": falling}, eval_every=32, dir="run")
    assert_no_verdict(run.compare("long", "short"), "schedule_steps differ")


@pytest.mark.parametrize("how", [{"env": {"aim": Aim(0.0)}}, {"eval_greedy": False}])
def test_directories_with_other_scores_under_one_name_get_no_verdict(how):
    train({"a": IDLE}, dir="a")
    train({"b": IDLE}, dir="b", **how)
    assert_no_verdict(fnrl.load(["a", "b"]).compare("a", "b"), "not the same for a as for b")


def test_a_head_start_in_the_same_environment_counts():
    parent = train(GOOD, seeds=1).members[0]
    train({"warm": IDLE}, init=parent, dir="a")
    train({"cold": IDLE}, dir="b")
    assert_no_verdict(fnrl.load(["a", "b"]).compare("warm", "cold"), "0 for cold; 64 for warm")


def test_a_head_start_counts_through_a_parent_and_under_another_name():
    first = train(GOOD, {"practice": Door}, seeds=1, eval_max_steps=9).members[0]
    second = train(GOOD, Door, init=first, seeds=1, eval_max_steps=9).members[0]
    train({"warm": IDLE}, Door, init=second, dir="a", eval_max_steps=9)
    train({"cold": IDLE}, Door, dir="b", eval_max_steps=9)
    assert "0 for cold; 128 for warm" in summary(scoreboard(fnrl.load(["a", "b"])))


def test_diverging_gives_the_worst_return_and_no_cost():
    run = train({"wild": WILD, "idle": IDLE}, log_info=["cost"])
    assert run.compare("wild", "idle").winner == "idle"
    by_cost = run.compare("wild", "idle", metric="cost")
    assert_no_verdict(by_cost, "10 members without a cost")
    assert np.isnan(by_cost.iqm_a.value)
    assert "wild  no score" in summary(scoreboard(run, "cost"))


@pytest.mark.parametrize(("failed", "winner"), [(1, "b"), (5, None)])
def test_a_verdict_by_a_logged_value_holds_wherever_the_missing_ones_would_lie(failed, winner):
    class Costly(FakeRun):
        def scores(self, purpose="final"):
            return super().scores(purpose).assign(cost=lambda table: table["score"])

    run = Costly(group("a", [np.nan] * failed + [1] * (10 - failed)), group("b", [5] * 10))
    run._shards = runs.train(env=Aim(), log_info=["cost"], seeds=20)._shards
    result = fnrl.Run.compare(run, "a", "b", metric="cost")
    assert (result.iqm_a.value, result.winner) == (1, winner)


def test_a_member_without_a_score_loses_to_the_worst_that_has_one():
    run = FakeRun(group("a", [np.nan] * 10 + [100] * 10), group("b", [50] * 20))
    result = fnrl.Run.compare(run, "a", "b")
    assert (result.probability_of_improvement.value, result.winner) == (0.5, None)


def test_a_grid_point_without_scores_is_the_worst():
    points = group("a", [np.nan] * 10, point={"lr": 1}), group("a", [3] * 10, point={"lr": 2})
    assert fnrl.Run.compare(FakeRun(*points, group("b", [5] * 10)), "a", "b").a == "a lr=2"


def test_the_best_member_has_both_of_its_scores():
    run = FakeRun(group("a", [np.nan, 1, 2], selection=[9, 1, np.nan]))
    assert fnrl.Run.best(run).index == 1


def test_members_that_reach_the_cap_are_named_and_count_as_the_worst():
    run = train(IDLE, Door, steps=32, eval_every=16, eval_max_steps=50)
    capped = [member for member in run.members if np.isnan(member.score)]
    assert 0 < len(capped) < 10 and run.best().score == -1
    assert f"without a finite score: #{capped[0].index} " in summary(scoreboard(run))
    counted = [run.episodes()["return"].min()] * len(capped) + [-1] * (10 - len(capped))
    (curve,) = learning_curves(scoreboard(run), [], "eval_return")
    assert curve.band.value.tolist() == [np.mean(counted[2:-2])] * 2


@pytest.mark.slow
def test_there_is_no_number_when_no_member_has_a_score():
    closed = partial(Door, exit=2)
    run = train({"a": IDLE, "b": GOOD}, Door, eval_env=closed, eval_max_steps=9, dir="run")
    result = run.compare("a", "b")
    assert_no_verdict(result, "no member of either side has a score")
    assert np.isnan([*result.iqm_a, *result.difference]).all()
    assert summary(scoreboard(run)).count("no score  10 seeds, 10 without a score") == 2
    assert np.isnan(run.best().score)
    assert "No member has a score." in run.report().read_text()
