"""`encoder=`, against ordinary modules and plain autograd."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import fnrl
from fnrl.core import random
from fnrl.core.tree import named_leaves, tree_map
from fnrl.envs.codecs import observation_encoder
from fnrl.nets.cnn import CNN
from fnrl.nets.net import Net
from tests.algorithms.off_policy_support import first_state, rows
from tests.algorithms.rollouts import member, same_bits
from tests.experiment.runs import train
from tests.pictures import MIXED, Dot, Noise

KEY = random.key(0)
IMAGE = spaces.Box(0, 255, (2, 5, 5), np.uint8)
SMALL = {"hidden": (4,), "num_envs": 2, "schedule_steps": 1e6}
REPLAY = SMALL | {"train_freq": 4, "batch_size": 4, "buffer_size": 16, "learning_starts": 4}
ALGORITHMS = {
    "ppo": fnrl.PPO(**SMALL, rollout_steps=4, batch_size=4, epochs=1, philosophers=1),
    "trpo": fnrl.TRPO(**SMALL, rollout_steps=4, cg_iters=2, critic_iters=2, max_backtracks=3),
    **{cls.__name__.lower(): cls(**REPLAY) for cls in (fnrl.DQN, fnrl.DDPG, fnrl.TD3, fnrl.SAC)},
}
NATURE = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]


class Reader(nn.Module):
    """Takes `MIXED`, and notes what it is given."""

    seen = None

    def __init__(self, space):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 2, 2), nn.MaxPool2d(2), nn.Flatten())
        self.choices = nn.Embedding(3, 2)

    def forward(self, obs):
        Reader.seen = obs
        image = self.layers(obs["camera"].movedim(-1, 1) / 255)
        return torch.cat([image, self.choices(obs["choice"] + 1), obs["before"]], 1)


def samples(space, count):
    space.seed(0)
    return tree_map(
        lambda *x: torch.as_tensor(np.stack(x)), *(space.sample() for _ in range(count))
    )


def plain_tower(weights, x, strides, prefix="image0."):
    for index, stride in enumerate(strides):
        x = F.conv2d(
            x, weights[f"{prefix}{index}.weight"], weights[f"{prefix}{index}.bias"], stride
        ).relu()
    last = f"{prefix}{len(strides)}"
    by_place = weights[f"{last}.weight"].unflatten(1, (*x.shape[2:], x.shape[1]))
    return (torch.einsum("bchw,ohwc->bo", x, by_place) + weights[f"{last}.bias"]).relu()


@pytest.mark.parametrize(
    ("shape", "dtype", "channels_first", "layers", "outputs"),
    [
        ((4, 84, 84), np.uint8, lambda x: x / 255, NATURE, 512),
        ((60, 40, 3), np.uint8, lambda x: x.permute(0, 3, 1, 2) / 255, NATURE, 512),
        ((3, 60, 40), np.float32, lambda x: x, NATURE, 512),
        ((2, 36, 36, 3), np.uint8, lambda x: x.movedim(-1, 2).flatten(1, 2) / 255, NATURE, 512),
        ((210, 160), np.uint8, lambda x: x[:, None] / 255, [*NATURE, (64, 3, 2)], 512),
        ((2, 3, 16, 16), np.uint8, lambda x: x.flatten(1, 2) / 255, [(32, 4, 2), (64, 3, 2)], 256),
        ((10, 10, 10), bool, lambda x: x.permute(0, 3, 1, 2).float(), [(16, 3, 1)], 128),
        ((7, 7, 20), bool, lambda x: x.permute(0, 3, 1, 2).float(), [(16, 3, 1)], 128),
        ((20, 2, 2), bool, lambda x: x.float(), [(16, 2, 1)], 128),
    ],
)
def test_the_cnn_suits_the_image(shape, dtype, channels_first, layers, outputs):
    space = spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)
    net, obs = Net.init(CNN.of(space, None), KEY), samples(space, 2)
    kernels = [net.weights[f"image0.{index}.weight"].shape[::2] for index in range(len(layers))]
    assert kernels == [layer[:2] for layer in layers]
    expected = plain_tower(net.weights, channels_first(obs), [layer[2] for layer in layers])
    assert expected.shape == (2, outputs) and expected.any()
    assert_close(net(observation_encoder(space)(obs)), expected)


def test_the_cnn_passes_the_vectors_of_a_dict_on():
    net, obs = Net.init(CNN.of(MIXED, None), KEY), samples(MIXED, 3)
    camera = plain_tower(net.weights, obs["camera"].movedim(-1, 1) / 255, [1])
    depth = plain_tower(net.weights, obs["depth"], [1], "image1.")
    vectors = obs["before"], F.one_hot(obs["choice"] + 1, 3), obs["flags"]
    assert_close(net(observation_encoder(MIXED)(obs)), torch.cat([camera, depth, *vectors], 1))


def test_a_users_encoder_gets_the_spaces_own_values_and_only_vectors_are_normalised():
    algo, obs = fnrl.PPO(encoder=Reader, normalize_obs=True), samples(MIXED, 3)
    state = algo.init(KEY, MIXED, spaces.Discrete(2))
    moments = state.experience.moments["obs"].including(flat := observation_encoder(MIXED)(obs))
    algo.greedy(
        state._replace(experience=state.experience._replace(moments={"obs": moments})), flat
    )
    standard = (obs["before"] - obs["before"].mean(0)) / obs["before"].std(0, correction=0)
    assert_close(Reader.seen, obs | {"before": standard})


def with_gradients(*nets):
    return [tree_map(lambda x: x.clone().requires_grad_(), net) for net in nets]


def assert_moved_by_adam(after, before, lr):
    """Adam's first step is `lr g / (|g| + 1e-8)`."""
    for name, weight in before.weights.items():
        step = lr * weight.grad / (weight.grad.abs() + 1e-8)
        assert_close(after.weights[name], weight.detach() - step, atol=1e-8, rtol=0)
    assert any(weight.grad.any() for weight in before.weights.values())


def random_steps(*shape):
    obs, next_obs = (random.randint(random.key(i), (*shape, 50), 256).double() for i in (1, 2))
    ends = random.randint(KEY, shape, 4)
    return obs, random.normal(KEY, shape), next_obs, ends == 0, ends == 1


def test_ppos_shared_encoder_learns_from_both_losses(float64):
    algo = fnrl.PPO(**SMALL, encoder="cnn", rollout_steps=8, batch_size=16, epochs=1)
    algo = algo.replace(max_grad_norm=None, entropy_coef=0.1, normalize_advantage=False)
    state = algo.init(KEY, IMAGE, spaces.Discrete(3))
    obs, reward, next_obs, terminated, truncated = random_steps(8, 2)
    assert terminated[:-1].any() and truncated[:-1].any()
    next_obs[:-1] = torch.where((terminated | truncated)[:-1, :, None], next_obs[:-1], obs[1:])
    action, _, extras = algo.act(state, (), obs, random.gumbel(KEY, (8, 2, 3)))
    rollout = fnrl.Transition(obs, action, reward, next_obs, terminated, truncated, extras)

    moved, metrics = algo.update(state, rollout, algo.update_noise(state, KEY))

    actor, critic, encoder = with_gradients(
        state.actor.params, state.critic.params, state.encoder.params
    )
    encode = lambda x: plain_tower(encoder.weights, x.view(16, 2, 5, 5) / 255, [1]).view(8, 2, -1)  # noqa: E731
    value, policy = (
        critic(encode(obs)),
        torch.distributions.Categorical(logits=actor(encode(obs)).logits),
    )
    errors = (reward + 0.99 * ~terminated * critic(encode(next_obs)) - value).detach()
    advantage, ahead = torch.zeros(8, 2), 0
    for t in reversed(range(8)):
        advantage[t] = ahead = errors[t] + 0.99 * 0.95 * ~(terminated | truncated)[t] * ahead
    ratio = (policy.log_prob(action) - extras["log_prob"]).exp()
    value_loss = (value - value.detach() - advantage).square().mean()
    total = -(ratio * advantage).mean() + 0.5 * value_loss - 0.1 * policy.entropy().mean()
    total.backward()
    assert_close(metrics["loss"][0], total.detach(), atol=1e-10, rtol=0)
    norm = torch.cat([weight.grad.flatten() for weight in encoder.weights.values()]).norm()
    assert_close(metrics["encoder_grad_norm"][0], norm, atol=1e-10, rtol=0)
    for after, before in ((moved.actor, actor), (moved.critic, critic), (moved.encoder, encoder)):
        assert_moved_by_adam(after.params, before, algo.lr)


@pytest.mark.parametrize("name", ["ddpg", "td3", "sac"])
def test_off_policy_encoders_learn_from_the_critics_alone(name, float64):
    """The other networks move as they would with no encoder, on the encoded batch."""
    plain = ALGORITHMS[name].replace(batch_size=6)
    algo, actions = plain.replace(encoder="cnn"), spaces.Box(-1, 1, (2,))
    state, (obs, reward, next_obs, *ends) = algo.init(KEY, IMAGE, actions), random_steps(6)
    batch = fnrl.Transition(obs, random.uniform(KEY, (6, 2)), reward, next_obs, *ends, {})
    noise, targets = algo.update_noise(state, KEY), []

    moved, _ = algo.update(state, batch, noise)

    [encoder] = with_gradients(state.encoder.params)
    seen, after = (
        plain_tower(encoder.weights, x.view(6, 2, 5, 5) / 255, [1]) for x in (obs, next_obs)
    )
    noting = plain.replace(critic_loss=lambda q, y: targets.append(y) or (q - y).square().mean())
    encoded = batch._replace(obs=seen.detach(), next_obs=after.detach())
    expected, _ = noting.update(state._replace(encoder=()), encoded, noise)
    assert_close(named_leaves(moved.critics), named_leaves(expected.critics), atol=1e-8, rtol=0)
    sum(F.mse_loss(critic(seen, batch.action), targets[0]) for critic in state.critics).backward()
    assert_moved_by_adam(moved.encoder.params, encoder, algo.lr)


@pytest.mark.parametrize("encoder", ["CNN", Reader])
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.slow
def test_each_algorithm_trains_its_encoder_and_gives_a_policy(name, encoder):
    algo = ALGORITHMS[name].replace(encoder=encoder, normalize_obs=True)
    env = partial(Noise, MIXED, continuous=name != "dqn")
    first = train(algo, env, steps=8, dir="run").members[0].params
    later = train(algo, env, steps=24, dir="run").members[0]
    convolutions = [
        n for n, x in first.items() if "encoder" in n and x.ndim == 4 and "target" not in n
    ]
    assert convolutions and not any(first[n].equal(later.params[n]) for n in convolutions)
    stored, obs = fnrl.load("run").members[0], samples(MIXED, 3)
    if encoder is Reader:
        with pytest.raises(fnrl.FnrlError, match=r"encoder=Reader.*pass it as algo="):
            stored.policy()
    policy = stored.policy(algo=algo if encoder is Reader else None)
    assert_close(policy(obs), later.policy()(obs))
    assert_close(torch.as_tensor(policy.act(tree_map(torch.Tensor.numpy, obs))), policy(obs))


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["cnn", Reader])
def test_a_policy_with_an_encoder_exports(encoder):
    algo = ALGORITHMS["ppo"].replace(encoder=encoder)
    policy = train(algo, partial(Noise, MIXED, continuous=True)).members[0].policy()
    policy.export("policy.pt2")
    assert_close(torch.export.load("policy.pt2").module()(obs := samples(MIXED, 5)), policy(obs))


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("name", "compile"),
    [("sac", True)]
    + [pytest.param(name, True, marks=pytest.mark.thorough) for name in ("trpo", "td3")]
    + [pytest.param(name, True, marks=pytest.mark.inductor) for name in ("ppo", "dqn", "ddpg")]
    + [pytest.param(name, "inductor", marks=pytest.mark.inductor) for name in ALGORITHMS],
)
@pytest.mark.filterwarnings("error:the CPU compiler lacks")
def test_compiled_encoders_follow_eager_ones(name, compile, float64):
    algo = ALGORITHMS[name].replace(encoder=Reader if name == "td3" else "cnn")
    env = Dot() if name == "dqn" else partial(Noise, MIXED, continuous=True)
    ours, eager = (train(algo, env, steps=32, compile=way) for way in (compile, False))
    assert_close(ours.members[1].params, eager.members[1].params, atol=1e-6, rtol=1e-6)


def test_one_module_in_both_factories_is_refused():
    trunk = nn.Linear(32, 3)
    network = lambda inputs, outputs: nn.Sequential(trunk, nn.Linear(3, outputs))  # noqa: E731
    algo = fnrl.PPO(**SMALL, rollout_steps=4, batch_size=8, actor_network=network)
    with pytest.raises(fnrl.FnrlError, match=r"each would train a copy.*encoder="):
        train(algo.replace(critic_network=network, hidden=(64, 64)), Dot())


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in ("dqn", "trpo")])
def test_a_wholly_frozen_encoder_stays_as_it_is_while_the_rest_learns(name):
    def frozen(space):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh()).requires_grad_(False)

    algo = ALGORITHMS[name].replace(encoder=frozen, weight_decay=0.1, max_grad_norm=0.5)
    if name == "ppo":
        before, batch, noise = member(algo)
    else:
        before, batch = first_state(algo), rows(4)
        noise = algo.update_noise(before, KEY)
    after, metrics = algo.update(before, batch, noise)
    assert same_bits(after.encoder.params, before.encoder.params)
    assert not same_bits(after.actor.params, before.actor.params)
    assert not metrics["encoder_grad_norm"].any()


@pytest.mark.parametrize(
    ("settings", "env", "message"),
    [
        ({"encoder": "resnet"}, Dot(), "encoder must be one of cnn"),
        ({"encoder": "cnn"}, "CartPole-v1", "needs an image"),
        ({"encoder": nn.Linear(2, 2)}, Dot(), "built already"),
        ({"encoder": lambda space: nn.Conv2d(2, 2, 1)}, Dot(), "encoder fails.*uint8"),
        ({"encoder": lambda space: nn.Conv2d(1, 2, 1)}, partial(Noise, MIXED["depth"]), "Flatten"),
        ({"encoder": lambda inputs, outputs: None}, Dot(), "from the space alone"),
    ],
)
def test_a_bad_encoder_is_refused(settings, env, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        train(fnrl.PPO(**settings), env)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_an_unbounded_image_is_not_scaled(dtype):
    [tower] = CNN.of(spaces.Box(0, np.inf, (8, 8, 2), dtype), None).towers
    assert tower.scale == 1


def test_floats_with_the_bounds_of_bytes_learn_as_bytes_do():
    algo = fnrl.PPO(encoder="cnn", hidden=(), rollout_steps=4, batch_size=4, weight_decay=0.5)
    as_bytes = partial(Noise, spaces.Box(0, 255, (4, 4, 1), np.uint8))

    def as_floats():
        space = spaces.Box(0, 255, (4, 4, 1), np.float32)
        return gym.wrappers.TransformObservation(as_bytes(), np.float32, space)

    whole, real = (train(algo, env).members[0].params for env in (as_bytes, as_floats))
    assert real.pop("encoder.image0.scale") == 255
    torch.testing.assert_close(real, whole)
