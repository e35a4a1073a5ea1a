import pytest
import torch

from fnrl import TOM, Transition, random, stack
from fnrl.algorithms.common.dynamics import score_rows
from fnrl.algorithms.mbpo import new_model
from fnrl.core.tree import Static, leaves, take
from fnrl.data.replay import empty_rings
from fnrl.engine.calls import make_call
from fnrl.training.model_based.fitting import Patience, fit_model
from fnrl.training.model_based.replay_rows import holdout_split
from tests.support import with_rows

ROWS = 200
SMALL = TOM(
    model_hidden=(),
    model_nets=2,
    model_elites=1,
    model_batch_size=32,
    model_batches=2,
    model_epochs=2,
    model_lr=0.05,
)
OBS = random.normal(random.key(0), (ROWS, 1))


def replay_of(members, reward=None):
    never = torch.zeros(ROWS, dtype=torch.bool)
    reward = OBS[:, 0] if reward is None else reward
    rows = Transition(5 + 3 * OBS, OBS.flip(0), reward, 5 + 2 * OBS, never, OBS[:, 0] > 9, {})
    replay = empty_rings(take(rows, 0), members, 2 * ROWS, torch.device("cpu"))
    for column in replay.rows.obs, replay.rows.reward:
        column.fill_(torch.nan)  # what an unwritten row may hold
    replay = with_rows(replay, stack([rows] * members))
    return replay


def fit(algos, replay, weights=None, compile=False, learn_ending=False):
    key = random.key(1)
    model, settings, keys = stack(
        [(new_model(a, key, 1, 1), a.setting_tensors(), key) for a in algos]
    )
    weights = torch.ones(len(algos), ROWS) if weights is None else weights
    call = make_call(compile)
    return fit_model(algos[0], call, model, replay, weights, settings, keys, learn_ending)


def assert_same(first, second):
    assert all(map(torch.equal, leaves(first), leaves(second)))


def test_held_out_rows_change_neither_the_nets_nor_their_input_statistics():
    replay = replay_of(2)
    training, held = holdout_split(replay)
    replay.rows.obs[1, held] += 100
    model, metrics = fit([SMALL] * 2, replay)

    assert_same(take((model.nets, model.inputs), 0), take((model.nets, model.inputs), 1))
    assert metrics["model_error"][1] > 100 * metrics["model_error"][0]
    obs = replay.rows.obs[0, training]
    assert model.inputs.mean[0, 0] == pytest.approx(obs.mean().item(), rel=1e-5)
    assert model.inputs.variance[0, 0] == pytest.approx(obs.var(correction=0).item(), rel=1e-5)


def test_rows_without_weight_count_for_neither_training_nor_the_holdout():
    replay, weights = replay_of(2), (OBS.T > 0).float().expand(2, -1)
    replay.rows.reward[1, :ROWS][weights[0] == 0] = 1000
    result = fit([SMALL] * 2, replay, weights)
    assert_same(take(result, 0), take(result, 1))


def test_all_zero_weights_and_clipped_ones_fit_as_uniform_ones_do():
    weights = torch.stack([torch.ones(ROWS), torch.zeros(ROWS), 10 + OBS[:, 0].exp()])
    result = fit([SMALL] * 3, replay_of(3), weights)
    assert_same(take(result, 1), take(result, 0))
    assert_same(take(result, 2), take(result, 0))


def test_each_member_stops_by_itself():
    algo = SMALL.replace(model_epochs=5, model_patience=1)
    slow = algo.replace(model_lr=1e-5)
    beside_fast = fit([slow, algo], replay_of(2))
    assert beside_fast[1]["model_epochs"].tolist() == [2, 5]
    assert beside_fast[0].nets.adam.steps.tolist() == [4, 10]
    assert_same(take(beside_fast, 0), take(fit([slow, slow], replay_of(2)), 0))


def test_progress_needs_one_percent_whatever_the_sign_of_the_loss():
    before = Patience(torch.tensor([[10.0, 10, -10, -10, 10]]).T, torch.full((5,), 2))
    fitting = torch.tensor([True] * 4 + [False])
    after, _ = before.after(torch.tensor([[9.95, 9.75, -10.05, -10.25, 0]]).T, fitting)
    assert after.stale.tolist() == [3, 0, 3, 0, 3]
    assert after.best.flatten().tolist() == [10, 9.75, -10, -10.25, 10]


def test_a_fit_goes_on_while_any_net_improves():
    before = Patience(torch.ones(2, 2), torch.full((2,), 2))
    after, improved = before.after(torch.tensor([[2, 0.5], [2, 1]]), torch.ones(2, dtype=bool))
    assert (after.stale.tolist(), improved.tolist()) == ([0, 3], [[False, True], [False, False]])


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_each_net_ends_with_the_weights_of_its_own_best_epoch(compile):
    jumpy = SMALL.replace(model_nets=3, model_elites=3, model_lr=0.7, model_patience=9)
    replay = replay_of(1)
    held = holdout_split(replay)[1]
    models = [
        take(fit([jumpy.replace(model_epochs=n)], replay, compile=compile)[0], 0)
        for n in range(1, 7)
    ]
    errors = torch.stack(
        [score_rows(m, held, take(replay, 0), Static(False))[:, 1].mean(0) for m in models]
    )
    best = errors.argmin(0).tolist()
    assert len(set(best)) > 1

    keeping = jumpy.replace(model_epochs=6, model_keep_best=True)
    kept, metrics = take(fit([keeping], replay, compile=compile), 0)
    for net, epoch in enumerate(best):
        assert_same(take(kept.nets.params, net), take(models[epoch].nets.params, net))
    assert metrics["model_error"] == pytest.approx(errors.amin(0).mean().item(), rel=1e-5)


@pytest.mark.compiled
def test_the_model_learns_the_mean_the_noise_and_where_episodes_end():
    algo = SMALL.replace(model_batches=200, model_epochs=6, model_lr=0.02)
    replay = replay_of(1, 2 * OBS[:, 0] + 0.3 * random.normal(random.key(2), (ROWS,)))
    replay.rows.terminated[0, :ROWS] = OBS[:, 0] > 0.5
    model = take(fit([algo], replay, compile=True, learn_ending=True)[0], 0)

    mean, log_variance, ending = take(
        model.predict(torch.tensor([[2.0], [8]]), torch.zeros(2, 1)), 0
    )
    torch.testing.assert_close(mean, torch.tensor([[-2.0, 1], [2, -1]]), atol=0.15, rtol=0)
    assert (0.5 * log_variance[:, 0]).exp().tolist() == pytest.approx([0.3, 0.3], rel=0.3)
    assert (ending > 0).tolist() == [False, True]


@pytest.mark.parametrize(("reward_unit", "obs_unit"), [(1e4, 1), (1, 1e4), (1e-6, 1e-6)])
def test_the_model_does_not_depend_on_units(reward_unit, obs_unit):
    replay, units = replay_of(2), torch.tensor([reward_unit, obs_unit])
    replay.rows.reward[1] *= reward_unit
    replay.rows.obs[1] *= obs_unit
    replay.rows.next_obs[1] *= obs_unit
    models, metrics = fit([SMALL.replace(model_batches=30)] * 2, replay)

    obs, action = torch.tensor([[2.0], [8]]), torch.zeros(2, 1)
    plain, scaled = (take(models, i).predict(obs * x, action) for i, x in enumerate([1, obs_unit]))
    assert plain.mean[0].flatten().tolist() == pytest.approx([-1, 1, 1, -1], abs=0.2)
    torch.testing.assert_close(scaled.mean / units, plain.mean, atol=1e-3, rtol=0)
    log_variance = scaled.log_variance - 2 * units.log()
    torch.testing.assert_close(log_variance, plain.log_variance, atol=0.01, rtol=0)
    torch.testing.assert_close(*metrics["model_error"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("reward", [0.0, 1000.1])
def test_a_constant_is_predicted_exactly_and_a_held_out_exception_spoils_nothing(reward):
    replay = replay_of(2, torch.full((ROWS,), reward))
    replay.rows.reward[1, holdout_split(replay)[1][0]] += 1
    result = fit([SMALL] * 2, replay)

    assert_same(take(result, 0), take(result, 1))
    drawn, _, _ = take(result[0], 0).sample(OBS, OBS, random.key(0))
    assert drawn.tolist() == pytest.approx([reward] * ROWS)
