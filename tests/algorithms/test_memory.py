from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import fnrl
from fnrl import FnrlError, parts, random
from fnrl.envs.source import resolve
from fnrl.testing import check_algorithm
from fnrl.testing.examples import NoiseEnv, example_inputs
from tests.masked import Corridor

SMALL = {"hidden": (5,), "num_envs": 3, "rollout_steps": 8, "batch_size": 8, "epochs": 2}
SMALL |= {"memory_size": 4, "sequence_length": 4}
POLE = "fnrl/CartPoleNoVelocity-v0"


def inputs_of(algo):
    return example_inputs(algo, resolve(NoiseEnv(spaces.Discrete(3))), 1)[0]


class Plain(nn.Module):
    """A cell and an MLP, in torch's own layers."""

    def __init__(self, kind, state, role):
        super().__init__()
        cell, head = getattr(state.memory, role).params.weights, getattr(state, role).params.weights
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](5, 4)
        self.head = nn.ModuleList([nn.Linear(9, 5), nn.Linear(5, len(head["1.bias"]))])
        self.cell.load_state_dict(cell)
        self.head.load_state_dict(head)

    def forward(self, obs, memory):
        if isinstance(self.cell, nn.LSTMCell):
            memory = torch.cat(self.cell(obs, memory.chunk(2)))
        else:
            memory = self.cell(obs, memory)
        return self.head[1](self.head[0](torch.cat([obs, memory[:4]])).tanh()), memory


def plain_update(algo, state, batch, order):
    """One environment and one step at a time. It reads no stored memory or value."""
    nets = [Plain(algo.memory, state, role) for role in ("actor", "critic")]
    blank, ended = torch.zeros(4 if algo.memory == "gru" else 8), batch.terminated | batch.truncated
    met, (value, following, advantage) = {}, torch.zeros(3, 8, 3)
    with torch.no_grad():
        for e in range(3):
            memories, ahead = [blank, blank], 0
            for t in range(8):
                met[t, e] = memories
                (_, of_actor), (value[t, e], of_critic) = (
                    net(batch.obs[t, e], own) for net, own in zip(nets, memories, strict=True)
                )
                following[t, e] = nets[1](batch.next_obs[t, e], of_critic)[0]
                memories = [blank, blank] if ended[t, e] else [of_actor, of_critic]
            for t in reversed(range(8)):
                goal = batch.reward[t, e] + 0.99 * following[t, e] * ~batch.terminated[t, e]
                advantage[t, e] = ahead = goal - value[t, e] + 0.99 * 0.95 * ~ended[t, e] * ahead
    returns = advantage + value
    adam = torch.optim.Adam([p for net in nets for p in net.parameters()], algo.lr)
    for minibatch in order:
        losses = []
        for start in minibatch[0].tolist():
            first, e = divmod(start, 3)
            memories = met[first, e]
            for t in range(first, first + 4):
                (logits, of_actor), (v, of_critic) = (
                    net(batch.obs[t, e], own) for net, own in zip(nets, memories, strict=True)
                )
                memories = [blank, blank] if ended[t, e] else [of_actor, of_critic]
                policy = torch.distributions.Categorical(logits=logits)
                ratio = (policy.log_prob(batch.action[t, e]) - batch.extras["log_prob"][t, e]).exp()
                gain = torch.min(ratio * advantage[t, e], ratio.clamp(0.8, 1.2) * advantage[t, e])
                losses.append(0.5 * (v[0] - returns[t, e]) ** 2 - gain - 0.01 * policy.entropy())
        adam.zero_grad()
        torch.stack(losses).mean().backward()
        for part in (part for net in nets for part in net.children()):
            norm = torch.cat([p.grad.flatten() for p in part.parameters()]).norm()
            for p in part.parameters():
                p.grad *= min(1, 0.5 / (norm + 1e-6))
        adam.step()
    return nets


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_an_update_equals_plain_autograd(kind, compile):
    algo = fnrl.PPO(**SMALL, memory=kind, lr=0.03, entropy_coef=0.01, normalize_advantage=False)
    state, batch, noise = inputs = inputs_of(algo)
    inside = torch.arange(8) % 4 != 3
    assert batch.terminated[inside].any()
    assert (batch.truncated & ~batch.terminated)[inside].any()
    moved = parts.take(fnrl.ensemble(algo, compile=compile)(*fnrl.stack([inputs]))[0], 0)
    nets = plain_update(algo, state, batch, noise.minibatches)
    for role, net in zip(("actor", "critic"), nets, strict=True):
        ours = getattr(moved.memory, role).params.weights, getattr(moved, role).params.weights
        theirs = dict(net.cell.state_dict()), dict(net.head.state_dict())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-8)


def test_an_epoch_takes_each_row_once_in_runs_of_one_environment():
    order = inputs_of(fnrl.PPO(**SMALL, memory="gru")).noise.minibatches
    assert order.shape == (6, 4, 2)
    assert (order.diff(dim=1) == 3).all()
    assert order[:3].flatten().sort().values.tolist() == list(range(24))


def encoder(space):
    return Encoder()


class Encoder(nn.Linear):
    def __init__(self):
        super().__init__(3, 6)

    def forward(self, obs):
        return super().forward(obs["state"]).tanh()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("more", [{}, {"encoder": encoder}])
@pytest.mark.parametrize("kind", ["gru", "lstm", nn.RNNCell])
def test_the_first_ratios_are_one(kind, more):
    def gap(ratio, advantage):
        return -(ratio * advantage).mean(), {"gap": (ratio - 1).abs().max()}

    algo = fnrl.PPO(**SMALL, **more, memory=kind, policy_loss=gap, lr=0.0, action_mask=True)
    assert algo.update(*inputs_of(algo))[1]["gap"].max() < 1e-12


@pytest.mark.usefixtures("float64")
def test_nothing_from_before_a_reset_reaches_the_loss_after_it():
    def last_step(value, returns):
        return (value - returns).view(8, 3)[-1].square().sum()

    whole = {"sequence_length": 8, "batch_size": 24, "epochs": 1}
    algo = fnrl.PPO(**SMALL | whole, memory="lstm", value_loss=last_step)
    state, batch, noise = inputs_of(algo)
    batch.terminated[4], batch.terminated[5:], batch.truncated[5:] = True, False, False

    def loss(changed_step):
        obs = batch.obs + (torch.arange(8) == changed_step)[:, None, None]
        return algo.update(state, batch._replace(obs=obs), noise)[1]["value_loss"]

    assert loss(4) == loss(-1) != loss(5)


@pytest.mark.slow
def test_memory_combines_with_the_other_parts():
    def sharp(nets, batch, key):
        return nets.actor(batch.obs, batch.extras["actor_output"]).entropy().mean()

    others = {"extra_loss": sharp, "philosophers": 1, "swap_every": 1, "optimizer": "rmsprop"}
    check_algorithm(fnrl.PPO(**SMALL, **others, memory="gru", action_mask=True), compile=False)
    check_algorithm(fnrl.PPO(**SMALL, memory=nn.LSTMCell, encoder="cnn"), compile=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_length": 5}, "must divide both"),
        ({"batch_size": 37}, "no length from 2 to 32"),
        ({"memory": "rnn"}, "one of gru, lstm, or a function"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(FnrlError, match=message):
        fnrl.PPO(**{"memory": "gru"} | settings)


@dataclass(frozen=True, kw_only=True)
class Alternating(fnrl.PPO):
    """A user's own memory: a count of the episode's steps."""

    def first_memory(self, state):
        return {"count": torch.zeros_like(state.experience.steps)}

    def greedy_with_memory(self, state, memory, obs):
        ignored = 0 * self.greedy(state, obs)
        return ignored + memory["count"] % 2, {"count": memory["count"] + 1}


class Turns(gym.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, float(action != self.steps % 2), self.steps == 5, False, {}


def test_a_users_own_memory_reaches_evaluation_and_the_policy():
    algo = Alternating(num_envs=1, rollout_steps=4, batch_size=4, epochs=1)
    member = fnrl.train(algo, Turns, steps=4, compile=False, progress=False).members[0]
    assert member.score == 5
    first, memory = member.policy().step(0)
    assert (first, member.policy().step(0, memory)[0]) == (0, 1)


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    algo = fnrl.PPO(**SMALL, memory="lstm", action_mask=True, normalize_obs=True)
    directory = tmp_path_factory.mktemp("corridor")
    fnrl.train(algo, Corridor(), steps=48, dir=directory, compile=False, progress=False)
    return fnrl.load(directory).members[0].policy()


def test_step_carries_the_memory(corridor):
    obs, mask = np.ones(4, np.float32), [0, 0, 0, 0, 1, 0]
    action, first = corridor.step(obs, None, mask=mask)
    assert action == 4
    assert np.array_equal(first, corridor.step(obs, np.zeros(8), mask=mask)[1])
    second = corridor.step(obs, first, mask=mask)[1]
    assert not np.allclose(first, second)
    both = corridor.step(np.stack([obs] * 2), np.stack([0 * first, first]), mask=np.ones((2, 6)))
    np.testing.assert_allclose(both[1], [first, second], atol=1e-6)


def test_misuse_of_a_policy_with_memory_is_explained(corridor):
    obs, mask = np.ones(4), np.ones(6)
    with pytest.raises(FnrlError, match=r"policy\.step"):
        corridor.act(obs, mask=mask)
    with pytest.raises(FnrlError, match="what the last step gave"):
        corridor.step(obs, np.zeros(3), mask=mask)


@pytest.mark.slow
def test_an_export_takes_memory_and_masks(corridor):
    corridor.export("policy.pt2")
    obs, memory, mask = torch.rand(3, 4), torch.randn(3, 8), torch.eye(6, dtype=torch.bool)[3:]
    action, after = torch.export.load("policy.pt2").module()(obs, memory, mask=mask)
    assert action.tolist() == [3, 4, 5]
    np.testing.assert_allclose(after, corridor.step(obs.numpy(), memory, mask)[1], atol=1e-6)


def test_evaluation_plays_as_step_does():
    algo = fnrl.PPO(**SMALL, memory="gru", lr=0.1)
    run = fnrl.train(algo, POLE, steps=48, compile=False, progress=False)
    policy, env = run.members[0].policy(), resolve(POLE).tensor

    class Fixed(type(env)):
        def reset(self, key):
            return 0.01 + 0.0 * super().reset(key)

    state, memory, total, fallen = Fixed().reset(random.key(0)), None, 0, False
    while not fallen:
        action, memory = policy.step(env.observe(state).numpy(), memory)
        state, reward, fallen = env.step(state, torch.tensor(action), None)
        total += reward
    assert run.evaluate(2, env=Fixed()).tolist() == [[total, total]]


def test_a_stored_run_asks_for_the_users_cell():
    algo = fnrl.PPO(**SMALL, memory=nn.RNNCell)
    env = partial(gym.make, "CartPole-v1")
    fnrl.train(algo, env, steps=24, dir="run", compile=False, progress=False)
    member = fnrl.load("run").members[0]
    with pytest.raises(FnrlError, match="memory=RNNCell"):
        member.policy()
    assert member.policy(algo=algo).step(np.zeros(4))[1].shape == (4,)
