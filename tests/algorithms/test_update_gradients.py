"""`torch.func.grad` of an update, with respect to its settings, against central differences."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn

import fnrl
from fnrl import parts, random
from fnrl.core.flat import ravel
from fnrl.core.tree import leaves, stack, tree_map
from fnrl.envs.source import Tasks, resolve
from fnrl.testing.examples import NoiseEnv, example_inputs
from fnrl.training.sources import resolve_sources
from fnrl.training.untrained_policy import trial_policy_for
from tests.support import EXTRA, MODES, TINY, moded_network, tiny

pytestmark = pytest.mark.usefixtures("float64")

STEP = 1e-6  # as a share of a setting's value
CONTINUOUS = spaces.Box(-1, 1, (2,))


class State(nn.Module):
    def forward(self, obs):
        return obs["state"].to(torch.get_default_dtype())


def moded_encoder(space):
    return nn.Sequential(State(), *moded_network(3, 4))


def plain_encoder(space):
    return nn.Sequential(State(), nn.Linear(3, 4), nn.Tanh())


def half_dead(inputs, outputs):
    first = nn.Linear(inputs, 8)
    nn.init.constant_(first.bias[:4], -100.0)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(8, outputs))


def dead(inputs, outputs):
    """No weight has a gradient."""
    first = nn.Linear(inputs, 2)
    nn.init.constant_(first.bias, -100.0)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(2, outputs, bias=False))


def spectral(inputs, outputs):
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(inputs, 8))
    return nn.Sequential(
        first, nn.Tanh(), nn.utils.spectral_norm(nn.Linear(8, outputs), n_power_iterations=2)
    )


def networks(factory):
    return {"actor_network": factory, "critic_network": factory}


CLIPPED = {"max_grad_norm": 0.01, "weight_decay": 0.1}
SAMPLED = {"prioritized": True, "n_step": 3, "buffer_size": 64}
# A bias before BatchNorm has only rounding errors for a gradient, which a small epsilon magnifies.
ALL_MODED = networks(moded_network) | {"encoder": moded_encoder, "adam_eps": 1e-4}
VARIANTS = {
    "sac-sampled": SAMPLED | {"optimizer": "sgd", "lr": 0.1},
    "dqn-sampled": SAMPLED | {"double": True, "adam_eps": 0.01},
    "sacv-extra": SAMPLED | EXTRA | CLIPPED | {"optimizer": "adamw"},
    "sac-encoder": ALL_MODED,
    "td3-encoder": {"encoder": moded_encoder, "exploration": "gaussian", "policy_delay": 1},
    "sacv-encoder": ALL_MODED,
    "dqn-encoder": {"encoder": moded_encoder, "tau": 0.5, "target_interval": 1},
    "ppo-encoder": {"encoder": moded_encoder, "philosophers": 1, "swap_every": 2},
    "trpo-encoder": {"encoder": plain_encoder},
    "ppo-gru": {"memory": "gru", "memory_size": 4, "encoder": moded_encoder},
    "ppo-spectral": networks(spectral),
    "sac-spectral": networks(spectral),
    "trpo-moded": CLIPPED | {"critic_network": moded_network},
    "multistage-moded": networks(moded_network) | {"tau": 0.5},
    "sharedppo-clipped": CLIPPED | {"optimizer": "rmsprop", "lr_shared": 0.01},
    "sac-dead": networks(half_dead) | CLIPPED,
    "ddpg-dead": networks(dead) | CLIPPED | {"optimizer": "rmsprop"},
    "ppo-dead": networks(dead),
    "trpo-dead": networks(half_dead) | {"critic_fit": "lbfgs", "critic_iters": 4},
    "trpo-all-dead": networks(dead) | {"critic_fit": "lbfgs", "discrete": True},
    "trpo-converged": {"hidden": (), "cg_iters": 12, "cg_tol": 1e-4, "accept_ratio": 0.95},
}


def inputs(name):
    """The algorithm and the arguments of its update. A variant is in an environment of noise."""
    algo, env = tiny(name)
    changes = {"schedule_steps": 100, "lr": 0.03} | VARIANTS.get(name, {})
    if name in VARIANTS:
        is_discrete = changes.pop("discrete", isinstance(algo, fnrl.DQN))
        env = NoiseEnv(spaces.Discrete(3) if is_discrete else CONTINUOUS)
        env = Tasks({"a": env, "b": env}) if algo.multi_task else env
    algo = algo.replace(**changes)
    return algo, *example_inputs(algo, resolve_sources(env, None, trial_policy_for([algo])), 1)[0]


def reals(state):
    return ravel([x for x in leaves(state._replace(settings={})) if x.is_floating_point()])


def checked_slopes(change, state):
    """Of a random linear function of `change(state)`, by each setting's logarithm if it has one."""
    scales = {name: abs(float(x)) or 1.0 for name, x in state.settings.items()}

    def changed(state, offsets):
        settings = {name: x + scales[name] * offsets[name] for name, x in state.settings.items()}
        return reals(change(state._replace(settings=settings)))

    direction = random.normal(random.key(0), reals(state).shape)
    zeros = tree_map(torch.zeros_like, state.settings)
    found = torch.func.grad(lambda offsets: changed(state, offsets) @ direction)(zeros)
    steps = STEP * torch.eye(len(scales))
    offsets = dict(zip(scales, torch.cat([steps, -steps], 1), strict=True))
    above, below = torch.func.vmap(changed)(stack([state] * 2 * len(scales)), offsets).chunk(2)
    expected = dict(zip(scales, (above - below) @ direction / (2 * STEP), strict=True))
    wrong = {
        name: (float(found[name]), float(slope))
        for name, slope in expected.items()
        if not torch.isclose(found[name], slope, rtol=1e-4, atol=1e-7)
    }
    assert not wrong
    return found


def updated(algo, batch, noise, times, state):
    for _ in range(times):
        state = algo.update(state, batch, noise)[0]
    return state


def slow(names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", [*TINY, *slow(MODES | VARIANTS)])
def test_the_gradient_of_a_first_update_and_of_two_later_ones(name):
    algo, state, batch, noise = inputs(name)
    update = partial(updated, algo, batch, noise)

    first = checked_slopes(partial(update, 1), state)
    checked_slopes(partial(update, 2), update(2, state))

    has_discounts = algo.settings().get("n_step", 1) > 1  # in its batch
    assert abs(first["gamma"]) > 1e-6 or has_discounts or "dead" in name


@pytest.mark.parametrize("changes", [{}, {"critic_network": moded_network, "sde_full_std": True}])
def test_the_gradient_of_gsdes_learning(changes):
    algo = tiny("td3")[0].replace(sde_lr=0.03, sde_max_grad_norm=0.01, weight_decay=0.1, **changes)
    state, rows, _ = example_inputs(algo, resolve(NoiseEnv(CONTINUOUS)), 1)[0]
    rollout = tree_map(lambda x: x.unflatten(0, (-1, algo.num_envs)), rows)

    slopes = checked_slopes(lambda state: algo.observe(state, rollout)[0], state)

    used = "gamma", "sde_lr", "sde_entropy_coef", "sde_value_coef", "sde_max_grad_norm"
    assert all(abs(slopes[name]) > 1e-6 for name in (*used, "weight_decay"))


def by_parts(loss, x):
    return parts.gradient(lambda x: (loss(x), ()), x)[0]


def by_func(loss, x):
    return torch.func.grad(loss)(x)


def by_autograd(loss, x):
    return torch.autograd.grad(loss(x := x.detach().requires_grad_()), x)[0]


def in_a_scan(loss, x):
    def through(x):
        return parts.scan(lambda total, _, x: (total + loss(x), ()), x.sum() * 0, x, x)[0] / len(x)

    return by_parts(through, x)


@dataclass(frozen=True, kw_only=True)
class TD(fnrl.DQN):
    """One step down `sum((v - target)^2) / 2` for the values `v`, with a reward of 1."""

    slope: Callable = by_parts
    target_in_loss: bool = True

    def run_update(self, call, values, gamma, noise):
        def target(v):
            return parts.td_target(torch.ones_like(v), v, torch.zeros_like(v).bool(), gamma)

        def loss(v):
            return (v - (target(v) if self.target_in_loss else before)).square().sum() / 2

        before = target(values)
        return values - self.slope(loss, values), {}


@pytest.mark.parametrize("slope", [by_parts, by_func, by_autograd, in_a_scan])
def test_a_td_target_is_constant_for_the_gradient_of_its_loss(slope):
    values, algo = torch.tensor([2.0, 5.0]), TD(slope=slope)

    def step(values):
        return algo.update(values, 0.5, ())[0]

    results = [step(values), algo.run_update(None, values, 0.5, ())[0]]
    if slope is not by_autograd:
        results += [torch.func.vmap(step)(values[None])[0], torch.func.vjp(step, values)[0]]

    for moved in results:
        torch.testing.assert_close(moved, 1 + 0.5 * values)


@pytest.mark.parametrize("target_in_loss", [True, False])
@pytest.mark.parametrize("slope", [by_parts, by_func])
def test_a_gradient_of_the_update_sees_through_a_td_target(slope, target_in_loss):
    values, algo = torch.tensor([2.0, 5.0]), TD(slope=slope, target_in_loss=target_in_loss)

    found = torch.func.grad(lambda gamma: algo.update(values, gamma, ())[0].sum())(
        torch.tensor(0.5)
    )

    assert found == values.sum()


@pytest.mark.compiled
def test_an_ensemble_compiles_the_gradient_of_sacs_update():
    algo, state, batch, noise = inputs("sac")
    states = [state, updated(algo, batch, noise, 1, state)]

    def slopes(state, batch, noise):
        def result(settings):
            return (
                reals(algo.update(state._replace(settings=settings), batch, noise)[0]).sin().sum()
            )

        return torch.func.grad(result)(state.settings)

    found = fnrl.ensemble(slopes)(*stack([(each, batch, noise) for each in states]))

    torch.testing.assert_close(found, stack([slopes(each, batch, noise) for each in states]))
    assert found["gamma"].abs().min() > 1e-6
