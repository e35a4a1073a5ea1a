"""Settings from after the first release give way to users' names, and warn if they are idle."""

import warnings
from dataclasses import dataclass, fields, make_dataclass
from importlib.resources import files
from inspect import Parameter, Signature
from tomllib import loads

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from torch import nn

import fnrl
from fnrl.algorithms.table import ALGORITHMS
from fnrl.core.tree import flatten
from fnrl.parts import mse, swept
from fnrl.training.sources import first_state, resolve_sources
from tests.algorithms.off_policy_support import first_state as state_in_boxes
from tests.support import tiny


def added_names(algo):
    return [entry.name for entry in fields(algo) if "added" in entry.metadata]


def form(algo, env):
    """The structure of its state, apart from the settings."""
    state = first_state(algo, 0, resolve_sources(env))
    return flatten(state._replace(settings={}))[1]


def declaring(names):
    def loss(prediction, target, **own):
        return mse(prediction, target), {f"seen {name}": value + 0 for name, value in own.items()}

    tensors = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("x", "y")]
    keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=3.0) for name in names]
    loss.__signature__ = Signature(tensors + keywords)
    return loss


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.filterwarnings("error")
def test_fields_and_methods_named_like_added_settings_stay_the_users(name):
    algo, env = tiny(name)
    names = added_names(algo)
    old = {key: value for key, value in algo.settings().items() if key not in names}
    own = [(each, float, swept(3.0)) for each in names]
    with_fields = make_dataclass("Mine", own, bases=(type(algo),), frozen=True, kw_only=True)(**old)
    with_methods = type("Mine", (type(algo),), dict.fromkeys(names, lambda self: 3))(**old)
    assert all(with_fields.swept_settings()[each] == 3 for each in names)
    assert all(getattr(with_methods, each)() == 3 for each in names)
    assert form(with_fields, env) == form(with_methods, env) == form(algo, env)
    assert with_methods.for_task("pole").lr == algo.lr


@pytest.mark.parametrize("name", ["ppo", "sac", "td3", "dqn"])
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_loss_keywords_named_like_added_settings_stay_the_users_in_grids_too(name):
    algo, env = tiny(name)
    names, which = added_names(algo), "value_loss" if name == "ppo" else "critic_loss"
    grid = {which: [declaring(names)]} | {each: [2.0] for each in names}
    how = {"steps": 16, "compile": False, "progress": False}
    ours, plain = fnrl.train(algo, env, grid=grid, dir="run", **how), fnrl.train(algo, env, **how)
    assert {ours.dataframe()[f"seen {each}"].iloc[-1] for each in names} == {2}
    weights = plain.members[0].params
    assert all(x.equal(weights[key]) for key, x in ours.members[0].params.items())
    policies = fnrl.load("run").members[0].policy(), plain.members[0].policy()
    obs = policies[0].observation_space.sample()
    assert np.array_equal(*(policy.act(obs) for policy in policies))


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs)


@pytest.mark.parametrize(
    ("kind", "settings", "idle"),
    [
        (fnrl.PPO, {"lr_philosopher": 0.1}, "lr_philosopher"),
        (fnrl.PPO, {"log_std_min": -5}, "log_std_min"),
        (fnrl.PPO, {"optimizer": "sgd", "adam_eps": 1e-5}, "adam_eps"),
        (fnrl.PPO, {"extra_network": linear}, "extra_network"),
        (fnrl.PPO, {"actor_network": linear, "critic_network": linear, "hidden": (8,)}, "hidden"),
        (fnrl.DQN, {"critic_network": linear, "activation": "elu"}, "activation"),
        (fnrl.TRPO, {"critic_fit": "lbfgs", "weight_decay": 0.1}, "weight_decay"),
        (fnrl.TRPO, {"squash": True}, "squash"),
        (fnrl.DDPG, {"actor_q": "mean"}, "actor_q"),
        (fnrl.TD3, {"lr": 0.1, "actor_lr": 0.1, "critic_lr": 0.1}, "lr"),
        (fnrl.SAC, {"target_mode": "train"}, "target_mode"),
        (fnrl.SACV, {"intervene_every": 10}, "intervene_every"),
        (fnrl.MBPO, {"rollout_ramp_start": 10}, "rollout_ramp_start"),
        (fnrl.TOM, {"occupancy_reward": "recent", "penalty_coef": 1}, "penalty_coef"),
    ],
)
def test_a_setting_with_no_effect_gets_a_warning(kind, settings, idle):
    actions = [Discrete(2)] if kind in (fnrl.DQN, fnrl.TRPO) else []
    with pytest.warns(RuntimeWarning, match=f"^{idle} has no effect"):
        state_in_boxes(kind(**settings), *actions)


@pytest.mark.filterwarnings("error")
def test_no_warning_if_the_user_may_read_the_setting_nor_for_a_preset():
    @dataclass(frozen=True, kw_only=True)
    class Mine(fnrl.PPO):
        pass

    Mine(swap_every=3)
    fnrl.PPO(lr_philosopher=0.1, value_loss=lambda value, returns, lr_philosopher: value.sum())
    presets = [
        path for path in files("fnrl.algorithms.presets").iterdir() if path.suffix == ".toml"
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for path in presets:
            for env in loads(path.read_text()):
                fnrl.preset(path.stem, env)
    assert presets and not caught


def test_trpo_refuses_a_layer_with_modes_in_its_actor():
    def dropping(inputs, outputs):
        return nn.Sequential(nn.Dropout(), nn.Linear(inputs, outputs))

    with pytest.raises(fnrl.FnrlError, match=r"^Dropout would change the function"):
        state_in_boxes(fnrl.TRPO(actor_network=dropping))
