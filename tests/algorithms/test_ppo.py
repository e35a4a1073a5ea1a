from functools import partial

import pytest
import torch
from torch import nn

import fnrl
from fnrl import PPO, FnrlError, random
from fnrl.algorithms.ppo import rows_at
from fnrl.core.tree import leaves, take
from fnrl.kernels.losses import clipped_surrogate
from tests.algorithms.rollouts import DISCRETE, SMALL, member, rollout, same_bits


def ppo(**settings):
    return PPO(**{**SMALL, "batch_size": 8, "epochs": 2, **settings})


def test_an_epoch_uses_each_row_at_most_once_and_epochs_differ():
    index = member(ppo(batch_size=5))[2].minibatches
    first, second = index.reshape(2, 15).tolist()
    assert index.shape == (6, 5)
    assert len(set(first)) == len(set(second)) == 15
    assert first != second


def test_the_stored_log_prob_belongs_to_the_unclipped_sample():
    state, batch, _ = member(ppo(log_std_init=1.0))
    sample, mean = batch.extras["sample"], state.actor(batch.obs).mean
    expected = torch.distributions.Normal(mean, torch.e).log_prob(sample).sum(-1)
    assert (sample.abs() > 1).any()
    assert torch.equal(batch.action, sample.clamp(-1, 1))
    torch.testing.assert_close(batch.extras["log_prob"], expected)


def test_squashed_actions_are_the_tanh_of_the_sample():
    algo = ppo(squash=True)
    state, batch, _ = member(algo)
    assert torch.equal(batch.action, batch.extras["sample"].tanh())
    assert torch.equal(algo.greedy(state, batch.obs), state.actor(batch.obs).mean.tanh())


def test_the_first_minibatch_sees_the_policy_that_acted():
    algo = ppo(normalize_obs=True)
    state, earlier, noise = member(algo, DISCRETE)
    state, _ = algo.update(state, earlier, noise)
    state, _ = algo.observe(state, earlier._replace(obs=3 * earlier.obs + 5))
    _, metrics = algo.update(state, rollout(algo, state, seed=1), noise)
    assert metrics["approx_kl"][0].abs() < 1e-7 < metrics["approx_kl"][-1]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("layer", [nn.Dropout, partial(nn.BatchNorm1d, 6)], ids=["dropout", "norm"])
@pytest.mark.parametrize("part", ["actor_network", "encoder"])
def test_a_noisy_policys_ratio_leaves_one_only_as_its_weights_move(part, layer):
    def network(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 6), layer(), nn.Linear(6, outputs))

    def gap(ratio, advantage):
        return -(ratio * advantage).mean(), {"gap": (ratio - 1).abs().max()}

    factory = network if part == "actor_network" else lambda space: network(3, 4)
    still, moving = (ppo(**{part: factory}, policy_loss=gap, lr=lr) for lr in (0.0, 0.01))
    assert still.update(*member(still))[1]["gap"].max() < 1e-12
    gaps = moving.update(*member(moving))[1]["gap"]
    assert gaps[0] < 1e-12 and gaps[1:].min() > 1e-4


def test_each_step_draws_its_own_dropout_mask():
    def dropping(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 32), nn.Dropout(), nn.Linear(32, outputs))

    algo = ppo(critic_network=dropping, lr=0.0)
    state, batch, noise = member(algo)
    same_rows = noise._replace(minibatches=noise.minibatches[:1].expand(4, -1))
    assert len(algo.update(state, batch, same_rows)[1]["value_loss"].unique()) == 4


def test_target_kl_stops_each_member_at_its_own_minibatch():
    algo = ppo(lr=0.05, target_kl=1e-4)
    strict, batch, noise = member(algo)
    lax = member(algo.replace(target_kl=100.0))[0]
    update = fnrl.ensemble(algo, compile=False)
    states, metrics = update(*fnrl.stack([(strict, batch, noise), (lax, batch, noise)]))

    assert states.actor.adam.steps.tolist() == states.critic.adam.steps.tolist() == [1, 4]
    assert metrics["loss"].isnan().tolist() == [[False, False, True, True], [False] * 4]
    unlimited = algo.replace(target_kl=None)
    one_step, _ = unlimited.update(member(unlimited)[0], batch, take(noise, slice(1)))
    torch.testing.assert_close(take(states.actor.params, 0).weights, one_step.actor.params.weights)


def test_value_clip_stops_the_gradient_of_a_value_that_has_moved_far_enough():
    algo = ppo(value_clip=0.5)
    state, batch, _ = member(algo)
    rows = rows_at(batch, torch.arange(16))
    estimates = {"value": torch.zeros(16), "returns": torch.full((16,), 2.0)}
    stored = rows.extras | estimates | {"advantage": rows.reward}
    value = torch.tensor([0.25, 1.0, -1.0, 5.0]).repeat(4).requires_grad_()

    total, metrics = algo.clipped_objective(state.actor(rows.obs), value, stored, state.settings)

    errors = torch.tensor([-1.75, -1.5, -3.0, 3.0])
    torch.testing.assert_close(metrics["value_loss"], errors.square().mean())
    expected = errors * torch.tensor([1, 0, 1, 1]) / 16
    torch.testing.assert_close(torch.autograd.grad(total, value)[0][:4], expected)


@pytest.mark.parametrize(("rows", "batch_size"), [(65, 64), (3, 1), (1, 1)])
def test_a_minibatch_of_one_and_equal_advantages_stay_finite(rows, batch_size):
    algo = ppo(num_envs=rows, rollout_steps=1, batch_size=batch_size, epochs=1)
    state, batch, noise = member(algo)
    equal = batch._replace(
        obs=0 * batch.obs, next_obs=0 * batch.obs, reward=torch.ones_like(batch.reward)
    )
    for case in (batch, equal):
        assert all(leaf.isfinite().all() for leaf in leaves(algo.update(state, case, noise)))


def test_a_users_loss_reports_metrics_and_has_a_swept_setting_of_its_own():
    def scaled(ratio, advantage, clip, *, weight=1.0):
        plain = clipped_surrogate(ratio, advantage, clip)
        return weight * plain, {"plain": plain}

    algo = ppo(policy_loss=scaled)
    members = [member(algo.replace(weight=weight)) for weight in (0.0, 3.0)]
    states, metrics = fnrl.ensemble(algo, compile=False)(*fnrl.stack(members))

    weights = torch.tensor([[0.0], [3.0]])
    torch.testing.assert_close(metrics["policy_loss"], weights * metrics["plain"])
    assert same_bits(take(states.actor.params, 0), members[0][0].actor.params)
    assert not same_bits(take(states.actor.params, 1), members[1][0].actor.params)


def test_philosophers_change_nothing_else_until_one_is_promoted():
    plain, algo = ppo(), ppo(philosophers=2, swap_every=2)
    before, batch, noise = member(algo)
    state, metrics = algo.update(before, batch, noise)
    expected, _ = plain.update(*member(plain))
    assert same_bits((state.actor, state.critic), (expected.actor, expected.critic))
    assert metrics["swapped"] == 0
    assert not same_bits(state.philosophers.queue.params, before.philosophers.queue.params)


def test_a_swap_promotes_the_oldest_and_adds_a_fresh_network_and_optimiser():
    algo = ppo(philosophers=2, swap_every=1)
    start, batch, noise = member(algo)
    unswapped, _ = algo.replace(swap_every=2).update(start, batch, noise)
    state, metrics = algo.update(start, batch, noise)
    old, new = unswapped.philosophers.queue, state.philosophers.queue

    assert metrics["swapped"] == 1
    assert same_bits(state.actor, unswapped.actor)
    assert same_bits(state.critic, take(old, 0))
    assert same_bits(take(new, 0), take(old, 1))
    assert same_bits(take(new.params, 1), noise.newcomer)
    assert not any(leaf.any() for leaf in leaves(take((new.adam.steps, new.adam.inner), 1)))
    assert not same_bits(noise.newcomer, algo.update_noise(start, random.key(1)).newcomer)


def test_philosophers_learn_the_critics_values():
    algo = ppo(philosophers=2, lr=0.0, lr_philosopher=0.03, batch_size=16, epochs=25)
    _, metrics = algo.update(*member(algo))
    assert metrics["philosopher_loss"][-1] < 0.2 * metrics["philosopher_loss"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 17}, "more than the 16 rows"),
        ({"philosophers": 1, "critic_network": nn.Linear}, "cannot build a critic_network"),
        ({"log_std_min": 3.0}, "above log_std_max"),
    ],
)
def test_settings_that_conflict_are_refused(settings, message):
    with pytest.raises(FnrlError, match=message):
        ppo(**settings)
