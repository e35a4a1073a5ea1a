"""Each recipe's updates against plain autograd and `torch.optim`, in float64."""

from copy import deepcopy

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn
from torch.nn import functional

from fnrl import random
from fnrl.core import random as streams
from fnrl.testing import check_algorithm
from fnrl.training.interventions import intervened
from tests.algorithms.off_policy_support import first_state, normal, rows
from tests.algorithms.plain import PlainSAC, assert_same_weights, descend, module_of, q_of
from tests.recipes import recipes

pytestmark = pytest.mark.usefixtures("float64")
ROWS = 12


def batches(count, *shape, discrete=False):
    for number in range(count):
        batch = rows(*shape, discrete=discrete)
        ends = [normal(f"{name} {number}", *shape) > 0.8 for name in ("end", "cut")]
        yield batch._replace(obs=batch.obs + number, terminated=ends[0], truncated=ends[1])


def updates(algo, state, count=4):
    """Each update's number, batch and noise, and the state after it."""
    for number, batch in enumerate(batches(count, ROWS)):
        noise = algo.update_noise(state, random.key(number))
        state, _ = algo.update(state, batch, noise)
        yield number, batch, noise, state


def overheard(monkeypatch, name):
    """The draws that fnrl makes from now on by this function."""
    draws, draw = [], getattr(streams, name)
    monkeypatch.setattr(streams, name, lambda *args: draws.append(draw(*args)) or draws[-1])
    return draws


def test_redq(monkeypatch):
    algo = recipes.redq.replace(batch_size=ROWS, hidden=(8, 8), policy_delay=3)
    plain, orders = PlainSAC(first := first_state(algo)), overheard(monkeypatch, "permutations")

    def lowest_of_two(obs, action):
        return torch.minimum(*(q_of(plain.targets[i], obs, action) for i in orders[-1][0, :2]))

    for number, batch, noise, state in updates(algo, first):
        plain.fit_critics(batch, noise.next_action, lowest_of_two)
        if number % 3 == 0:
            plain.fit_actor(batch.obs, noise.action, torch.mean)
        plain.assert_is(state)
    assert len(plain.critics) == 10
    assert len({tuple(order[0, :2].tolist()) for order in orders}) > 2


def test_droq(monkeypatch):
    algo = recipes.droq.replace(batch_size=ROWS, policy_delay=1)
    plain, draws = PlainSAC(first := first_state(algo)), overheard(monkeypatch, "uniform")
    masks = []

    def dropout(self, x):
        masks.append(draws.pop(0) >= 0.01)
        return x * masks[-1] / 0.99

    def lowest(obs, action):
        return torch.minimum(*(q_of(target, obs, action) for target in plain.targets))

    for module in (*plain.critics, *plain.targets):
        for layer in module:
            if isinstance(layer, nn.Dropout):
                layer.forward = dropout.__get__(layer)
    for _, batch, noise, state in updates(algo, first):
        plain.fit_critics(batch, noise.next_action, lowest)
        plain.fit_actor(batch.obs, noise.action, torch.mean)
        plain.assert_is(state)
    assert not draws
    assert len({mask.numpy().tobytes() for mask in masks}) == len(masks) == 4 * 12


def test_crossq():
    algo = recipes.crossq.replace(batch_size=ROWS)
    plain = PlainSAC(first := first_state(algo), betas=(0.5, 0.999))
    critics = nn.ModuleList(plain.critics)
    for number, batch, noise, state in updates(algo, first):
        with torch.no_grad():
            action, cost, _ = plain.sample(batch.next_obs, noise.next_action)
        both = torch.cat([batch.obs, batch.next_obs]), torch.cat([batch.action, action])
        first_q, second_q = (q_of(critic, *both) for critic in critics.train())
        ahead = torch.minimum(first_q, second_q)[ROWS:].detach() - cost
        target = batch.reward + 0.99 * ~batch.terminated * ahead
        loss = sum(functional.mse_loss(q[:ROWS], target) for q in (first_q, second_q))
        descend(plain.critic_adam, loss)
        if number % 3 == 0:
            critics.eval()
            plain.fit_actor(batch.obs, noise.action, torch.amin)
        plain.assert_is(state)


def test_after_a_reset_sac_goes_on_as_a_new_agent_would():
    algo = recipes.resets.replace(batch_size=ROWS, critic_network=recipes.layer_norm_network)
    *_, (_, _, _, trained) = updates(algo, first_state(algo))
    fresh = intervened(
        algo, trained._replace(temperature=first_state(algo).temperature), random.key(1)
    )
    for old, new in zip(
        (trained.actor, *trained.critics), (fresh.actor, *fresh.critics), strict=True
    ):
        assert (module_of(old)[0].weight - module_of(new)[0].weight).abs().max() > 0.1
    plain = PlainSAC(fresh)

    def lowest(obs, action):
        return torch.minimum(*(q_of(target, obs, action) for target in plain.targets))

    for _, batch, noise, state in updates(algo, fresh, 2):
        plain.fit_critics(batch, noise.next_action, lowest)
        plain.fit_actor(batch.obs, noise.action, torch.amin)
        plain.assert_is(state)


def test_pqn():
    algo = recipes.pqn.replace(num_envs=2, rollout_steps=6, minibatches=3, epochs=2)
    algo = algo.replace(normalize_reward=False, max_grad_norm=0.5)
    state = first_state(algo, Discrete(2))
    adam = torch.optim.Adam((q := module_of(state.critic)).parameters(), 1e-3)
    for batch in batches(2, 6, 2, discrete=True):
        order = random.permutations(random.key(0), 2, 12).reshape(6, 4)
        state, _ = algo.update(state, batch, random.key(0))
        best, returns = q(batch.next_obs).amax(-1).detach(), torch.zeros(6, 2)
        for t in reversed(range(6)):
            mixed = best[t] if t == 5 else 0.05 * best[t] + 0.95 * returns[t + 1]
            ahead = torch.where(batch.truncated[t], best[t], mixed)
            returns[t] = batch.reward[t] + 0.99 * ~batch.terminated[t] * ahead
        for index in order:
            taken = q(batch.obs.flatten(0, 1))[index, batch.action.flatten()[index]]
            adam.zero_grad()
            functional.mse_loss(taken, returns.flatten()[index]).backward()
            nn.utils.clip_grad_norm_(q.parameters(), 0.5)
            adam.step()
        assert_same_weights(state.critic, q)


def test_the_quantile_critic():
    algo = recipes.qrdqn.replace(
        batch_size=ROWS, critic_head=recipes.Quantiles((4,)), target_interval=2
    )
    state = first_state(algo, Discrete(2))
    adam = torch.optim.Adam((net := module_of(state.critic)).parameters(), 1e-3)
    target = deepcopy(net)
    for number, batch in enumerate(batches(3, ROWS, discrete=True)):
        state, _ = algo.update(state, batch, random.key(0))
        loss = 0
        for obs, action, reward, next_obs, ended in zip(*batch[:5], strict=True):
            ahead = max(target(next_obs).detach().view(2, 4), key=torch.mean)
            for i, guess in enumerate(net(obs).view(2, 4)[action]):
                for sample in reward + 0.99 * ~ended * ahead:
                    weight = abs((i + 0.5) / 4 - float(sample < guess))
                    loss += weight * functional.huber_loss(guess, sample) / 4 / ROWS
        descend(adam, loss)
        target = deepcopy(net) if number % 2 == 0 else target
        assert_same_weights(state.critic, net)
        assert_same_weights(state.target, target)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["redq", "droq", "crossq", "resets", "pqn", "qrdqn"])
def test_a_recipe_keeps_the_contract(name):
    small = {"num_envs": 2, "rollout_steps": 4, "minibatches": 2} if name == "pqn" else {}
    check_algorithm(getattr(recipes, name).replace(**small or {"batch_size": 8}), compile=False)
