from copy import deepcopy

import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn
from torch.nn import functional

import fnrl
from fnrl import random
from fnrl.core.tree import leaves
from tests.algorithms.off_policy_support import assert_same, first_state, normal, rows, updated
from tests.algorithms.plain import assert_same_weights, descend, module_of, q_of

pytestmark = pytest.mark.usefixtures("float64")


def predictor(features, actions):
    return nn.Linear(features + actions, 1)


def encoder(space):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh())


def assert_same_tensors(net, module):
    ours = {name.rpartition(".")[2]: x for name, x in net.params.weights.items()}
    theirs = {name.rpartition(".")[2]: x for name, x in module.state_dict().items()}
    torch.testing.assert_close(ours, theirs, atol=1e-8, rtol=0)


def test_ppo_adds_it_to_its_objective_and_trains_its_network():
    def reward_model(nets, batch, key, *, weight=0.5):
        guess = nets.extra(torch.cat([nets.encoder(batch.next_obs), batch.action], 1))[:, 0]
        shrink = (nets.critic(batch.obs) * batch.extras["returns"]).mean()
        return weight * functional.mse_loss(guess, batch.reward) + shrink, {"guess": guess.mean()}

    algo = fnrl.PPO(
        encoder=encoder, extra_loss=reward_model, extra_network=predictor, hidden=(), gamma=0
    ).replace(num_envs=2, rollout_steps=3, batch_size=3, epochs=2, weight=2, max_grad_norm=None)
    state, batch = first_state(algo), rows(3, 2)
    old = {"sample": batch.action, "log_prob": normal("p", 3, 2), "value": normal("v", 3, 2)}
    noise = algo.update_noise(state, random.key(0))
    after, metrics = algo.update(state, batch._replace(extras=old), noise)

    critic, extra, shared = module_of(state.critic), module_of(state.extra), encoder(None)
    shared[0].load_state_dict(
        {n.split(".")[-1]: x for n, x in state.encoder.params.weights.items()}
    )
    actor, log_std = module_of(state.actor), torch.zeros(2, requires_grad=True)
    adam = torch.optim.Adam([*nn.ModuleList([actor, critic, extra, shared]).parameters(), log_std])
    obs, action, reward, next_obs = (x.flatten(0, 1) for x in batch[:4])
    advantage = reward - old["value"].flatten()
    advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
    for i in noise.minibatches:
        policy = torch.distributions.Normal(actor(shared(obs[i])), log_std.exp())
        ratio = (policy.log_prob(action[i]).sum(1) - old["log_prob"].flatten()[i]).exp()
        gain = torch.minimum(ratio * advantage[i], ratio.clamp(0.8, 1.2) * advantage[i]).mean()
        value, guess = critic(shared(obs[i]))[:, 0], q_of(extra, shared(next_obs[i]), action[i])
        term = 2 * functional.mse_loss(guess, reward[i]) + (value * reward[i]).mean()
        descend(adam, 0.5 * functional.mse_loss(value, reward[i]) - gain + term)
    assert_same_weights(after.actor, actor)
    assert_same_weights(after.critic, critic)
    assert_same_tensors(after.extra, extra)
    assert_same_tensors(after.encoder, shared)
    assert metrics["extra_loss"][-1].item() == pytest.approx(term.item())
    assert metrics["guess"][-1].item() == pytest.approx(guess.mean().item())


def test_a_delayed_actor_takes_only_the_term_of_its_own_batch_and_clips_the_sum():
    def cloning(nets, batch, key):
        return functional.mse_loss(nets.actor(batch.obs), batch.action)

    algo = fnrl.DDPG(extra_loss=cloning, policy_delay=2, critic_lr=0, max_grad_norm=0.01)
    state = first_state(algo)
    actor, critic = nn.Sequential(module_of(state.actor), nn.Tanh()), module_of(state.critics[0])
    adam = torch.optim.Adam(actor.parameters())
    for number in range(3):
        batch = rows(5)._replace(action=normal(number, 5, 2))
        state, _ = updated(algo, state, batch)
        if number != 1:
            adam.zero_grad()
            chosen = actor(batch.obs)
            loss = (
                functional.mse_loss(chosen, batch.action) - q_of(critic, batch.obs, chosen).mean()
            )
            loss.backward()
            nn.utils.clip_grad_norm_(actor.parameters(), 0.01)
            adam.step()
    assert_same_weights(state.actor, actor[0])


def test_the_actors_share_is_taken_after_the_critics_step():
    def valued(nets, batch, key):
        return nets.critic(batch.obs, nets.actor(batch.obs)).square().mean()

    algo, batch = (
        fnrl.DDPG(extra_loss=valued, hidden=(8,), gamma=0, optimizer="sgd", lr=0.1),
        rows(5),
    )
    state = first_state(algo)
    actor, critic = nn.Sequential(module_of(state.actor), nn.Tanh()), module_of(state.critics[0])
    error = functional.mse_loss(q_of(critic, batch.obs, batch.action), batch.reward)
    q = q_of(critic, batch.obs, actor(batch.obs))
    descend(torch.optim.SGD(critic.parameters(), 0.1), error + q.square().mean())
    q = q_of(critic, batch.obs, actor(batch.obs))
    descend(torch.optim.SGD(actor.parameters(), 0.1), q.square().mean() - q.mean())
    state, _ = updated(algo, state, batch)
    assert_same_weights(state.critics[0], critic)
    assert_same_weights(state.actor, actor[0])


@pytest.mark.parametrize("kind", [fnrl.PPO, fnrl.DQN, fnrl.TD3, fnrl.SAC, fnrl.SACV])
def test_its_network_can_be_called_from_the_state(kind):
    algo = kind(extra_loss=lambda nets, batch, key: 0, extra_network=predictor, hidden=(4,))
    state = first_state(algo, Discrete(2)) if kind is fnrl.DQN else first_state(algo)
    weights = {name.rpartition(".")[2]: x for name, x in state.extra.params.weights.items()}
    x = normal("x", 4, 5)
    torch.testing.assert_close(state.extra(x), functional.linear(x, **weights))


def test_dqn_adds_it_to_its_td_loss():
    def conservative(nets, batch, key):
        return nets.critic(batch.obs).logsumexp(1).mean() + nets.critic.weights["0.bias"].sum()

    algo, batch = fnrl.DQN(extra_loss=conservative, hidden=(8,)), rows(5, discrete=True)
    state = first_state(algo, Discrete(2))
    adam = torch.optim.Adam((q := module_of(state.critic)).parameters())
    target = batch.reward + 0.99 * deepcopy(q)(batch.next_obs).amax(1).detach()
    error = functional.mse_loss(q(batch.obs)[range(5), batch.action], target)
    descend(adam, error + q(batch.obs).logsumexp(1).mean() + q[0].bias.sum())
    assert_same_weights(updated(algo, state, batch)[0].critic, q)


@pytest.mark.parametrize("kind", [fnrl.SAC, fnrl.TD3])
def test_each_update_has_a_new_key_and_a_zero_term_changes_nothing(kind):
    keys = []

    def nothing(nets, batch, key):
        keys.append(int(key))
        return 0 * sum(critic(batch.obs, batch.action).sum() for critic in nets.critics)

    ends = []
    for algo in (kind(batch_size=5), kind(batch_size=5, extra_loss=nothing)):
        state = first_state(algo)
        for number in range(3):
            state, _ = updated(algo, state, rows(5), number)
        ends.append(leaves([each.params for each in (state.actor, *state.critics)]))
    assert_same(*ends)
    assert len(set(keys)) == 3
