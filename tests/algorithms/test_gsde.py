import pytest
import torch
from torch import nn

from fnrl import TD3, FnrlError
from fnrl.algorithms.gsde import GSDE
from fnrl.optim.learner import Learner
from tests.algorithms.off_policy_support import (
    Still,
    assert_same,
    constant,
    first_state,
    iterated,
    normal,
    rows,
    stored,
    trainer_for,
)


def gsde(**settings):
    fixed = {"hidden": (8,), "buffer_size": 100, "gradient_steps": 0, "learning_starts": 0}
    return TD3(exploration="gsde", **fixed | settings)


def runs_of_equal_actions(algo, rollouts):
    action = stored(iterated(trainer_for(algo, Still(max_steps=3)), rollouts)).action
    return action.unique_consecutive(dim=0, return_counts=True)[1].tolist()


@pytest.mark.parametrize(("every", "runs"), [(None, [5, 5]), (2, [2, 2, 1, 2, 2, 1])])
def test_the_matrix_is_drawn_at_each_rollout_and_every_so_many_steps(every, runs):
    assert runs_of_equal_actions(gsde(train_freq=5, sde_sample_freq=every, sde_lr=0), 2) == runs


def test_warm_up_actions_are_fresh_at_every_step():
    assert runs_of_equal_actions(gsde(train_freq=3, learning_starts=2), 2) == [1, 1, 1, 3]


def test_warm_up_actions_stay_out_of_the_on_policy_step():
    algo = gsde(learning_starts=6)
    rollout = rows(4, 1)._replace(extras={"sample": normal("sample", 4, 1, 2)})
    state = first = first_state(algo)
    for _ in range(2):
        state, metrics = algo.observe(state, rollout)
        assert metrics["sde_loss"].isnan()
    assert_same(state.exploration, first.exploration)
    state, metrics = algo.observe(state, rollout)
    assert metrics["sde_loss"].isfinite()
    assert (state.exploration.log_std.adam.steps, state.experience.steps) == (1, 12)


def test_returns_discount_the_last_bootstrap_and_stop_at_their_own_row():
    state = first_state(gsde()).exploration
    state = GSDE(state.log_std, Learner.of(constant(state.value.params, 10.0)))
    flags = torch.eye(4, dtype=torch.bool)[..., None]
    rollout = rows(4, 1)._replace(reward=torch.ones(4, 1), terminated=flags[1], truncated=flags[2])
    assert state.returns(rollout, torch.tensor(0.5))[:, 0].tolist() == [1.5, 1.0, 6.0, 6.0]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_noise_grows_if_wide_actions_pay_and_shrinks_if_they_cost(sign):
    algo = gsde(sde_full_std=True, hidden=(), num_envs=64)
    state, rollout = first_state(algo), rows(1, 64)
    noise = normal("matrix", 64, 3, 2), torch.zeros(64, 2)
    sample = algo.act(state, (), rollout.obs[0], noise)[2]["sample"][None]
    width = (sample - algo.greedy(state, rollout.obs)).square().sum(-1)
    rollout = rollout._replace(reward=sign * 1e4 * width, extras={"sample": sample})
    log_std = algo.observe(state, rollout)[0].exploration.log_std.params
    assert log_std.shape == (3, 2)
    assert sign * (log_std + 3).mean() > 0


def test_a_schedule_sets_the_log_std():
    algo = gsde(sde_schedule=lambda remaining: 4 * remaining - 5, schedule_steps=8)
    state = first_state(algo)
    assert state.exploration.log_std.params.unique().tolist() == [-1]
    state, _ = algo.observe(state, rows(2, 1))
    assert state.exploration.log_std.params.unique().tolist() == [-2]


def test_a_snapshot_holds_the_optimiser_and_the_place_in_the_noise():
    algo = gsde(train_freq=2)
    unbroken, resumed = iterated(trainer_for(algo, Still()), 1), trainer_for(algo, Still())
    resumed.restore(unbroken.snapshot())
    assert_same(iterated(resumed, 1).state, iterated(unbroken, 1).state)
    assert resumed.state.exploration.value.adam.steps == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor_network": nn.Linear}, "drop actor_network"),
        ({"train_freq_unit": "episode"}, "rollouts of a fixed length"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(FnrlError, match=message):
        TD3(**{"exploration": "gsde"} | settings)
