from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fnrl
from fnrl import TRPO
from fnrl.core.flat import ravel
from fnrl.core.tree import leaves, take, tree_map
from fnrl.nets.net import named_weights
from tests.algorithms.rollouts import CONTINUOUS, DISCRETE, SMALL, member, same_bits

COMPILE = [False, pytest.param(True, marks=pytest.mark.compiled)]


def trpo(**changes):
    return TRPO(**{**SMALL, "cg_iters": 3, "critic_iters": 1, "max_backtracks": 4, **changes})


def as_torch(policy):
    if len(policy) == 1:
        return torch.distributions.Categorical(logits=policy.logits)
    return torch.distributions.Independent(
        torch.distributions.Normal(policy.mean, policy.log_std.exp()), 1
    )


@pytest.mark.usefixtures("float64")
@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([CONTINUOUS, DISCRETE]), st.floats(1e-4, 3.0))
def test_an_accepted_step_keeps_the_kl_bound_and_raises_the_surrogate(seed, actions, max_kl):
    algo = trpo(max_kl=max_kl, max_backtracks=8)
    state, batch, noise = member(algo, actions, seed)
    after, metrics = algo.update(state, batch, noise)
    old, new = as_torch(state.actor(batch.obs)), as_torch(after.actor(batch.obs))
    kl = torch.distributions.kl_divergence(old, new).mean()

    assert metrics["search_failed"] == 0
    assert 0 < kl <= max_kl
    torch.testing.assert_close(metrics["kl"], kl)
    advantage = algo._prepare(state, batch)[0].advantage
    ratio = (new.log_prob(batch.extras["sample"]) - batch.extras["log_prob"]).exp().flatten()
    assert (ratio * advantage).mean() > advantage.mean()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("actions", [CONTINUOUS, DISCRETE])
def test_a_small_undamped_step_lands_on_the_bound(actions):
    algo = trpo(max_kl=1e-8, damping=0.0, check_kl=False)
    _, metrics = algo.update(*member(algo, actions))
    assert metrics["step_fraction"] == 1
    assert metrics["kl"] == pytest.approx(1e-8, rel=0.01)


@pytest.mark.parametrize("compile", COMPILE)
def test_degenerate_members_keep_their_policy_and_leave_a_healthy_one_alone(compile):
    algo = trpo()
    healthy = state, batch, noise = member(algo)
    blank = state._replace(critic=tree_map(torch.zeros_like, state.critic))
    no_gradient = blank, batch._replace(reward=torch.zeros_like(batch.reward)), noise
    overshooting = member(algo.replace(max_kl=1e8))

    update = fnrl.ensemble(algo, compile=compile)
    states, metrics = update(*fnrl.stack([no_gradient, overshooting, healthy]))

    assert same_bits(take(states.actor, 0), state.actor)
    assert same_bits(take(states.actor, 1), state.actor)
    assert all(leaf.isfinite().all() for leaf in leaves((states, metrics)))
    assert metrics["search_failed"].tolist() == [1, 1, 0]
    assert (metrics["step_size"] > 0).tolist() == [False, True, True]
    solo, _ = algo.update(*healthy)
    torch.testing.assert_close(ravel(take(states.actor, 2)), ravel(solo.actor))


def test_members_accept_different_fractions():
    algo = trpo(max_backtracks=10)
    members = [member(algo.replace(max_kl=max_kl)) for max_kl in (1e-3, 30.0)]
    _, metrics = fnrl.ensemble(algo, compile=False)(*fnrl.stack(members))
    alone = [float(algo.update(*one)[1]["step_fraction"]) for one in members]
    assert metrics["step_fraction"].tolist() == alone
    assert alone[0] > alone[1] > 0


def test_zero_curvature_means_no_step():
    algo = trpo(damping=0.0)
    state, batch, noise = member(algo)
    # At this deviation the Fisher matrix and the gradient of the mean round to zero.
    actor = replace(state.actor, weights=state.actor.weights | {"log_std": torch.full((2,), 200.0)})
    after, metrics = algo.update(state._replace(actor=actor), batch, noise)
    assert same_bits(after.actor, actor)
    assert metrics["step_size"] == 0


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("compile", COMPILE)
def test_lbfgs_takes_a_linear_critic_to_the_ridge_solution(compile):
    algo = trpo(hidden=(), critic_fit="lbfgs", critic_iters=20, l2=0.1)
    members = [member(algo, seed=seed) for seed in (0, 1)]
    states, metrics = fnrl.ensemble(algo, compile=compile)(*fnrl.stack(members))

    assert (metrics["value_loss"].diff() <= 0).all()
    for slot, (state, batch, _) in enumerate(members):
        rows = algo._prepare(state, batch)[0]
        x = torch.cat([torch.ones(16, 1), rows.obs], 1)
        ridge = torch.linalg.solve(x.T @ x / 16 + 0.1 * torch.eye(4), x.T @ rows.returns / 16)
        torch.testing.assert_close(ravel(take(states.critic, slot)), ridge, atol=1e-6, rtol=0)


@pytest.mark.parametrize("critic_fit", ["adam", "lbfgs"])
def test_a_users_networks_train_and_their_frozen_layers_stay(critic_fit):
    def network(inputs, outputs):
        frozen = nn.Linear(inputs, 4).requires_grad_(False)
        return nn.Sequential(frozen, nn.LayerNorm(4), nn.Linear(4, outputs))

    algo = trpo(
        actor_network=network, critic_network=network, critic_fit=critic_fit, critic_iters=3
    )
    state, batch, noise = member(algo)
    before, after = named_weights(state), named_weights(algo.update(state, batch, noise)[0])
    unmoved = {name for name in before if torch.equal(before[name], after[name])}
    assert unmoved == {name for name in before if ".module.0." in name}


def test_a_layer_with_modes_in_the_actor_is_refused():
    def dropping(inputs, outputs):
        return nn.Sequential(nn.Dropout(), nn.Linear(inputs, outputs))

    with pytest.raises(fnrl.FnrlError, match=r"^Dropout would change the function"):
        member(trpo(actor_network=dropping))
