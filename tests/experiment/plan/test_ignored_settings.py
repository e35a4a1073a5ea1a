"""A setting that was changed, and that training would ignore, is refused by name."""

import random
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import fnrl
from fnrl import parts
from fnrl.experiment.plan import ignored_settings
from fnrl.experiment.plan.ignored_settings import refuse_ignored
from fnrl.experiment.plan.sweep import make_sweep
from fnrl.testing import check_algorithm
from fnrl.training.dry_run import dry_run
from tests.support import EVERY_FORM, tiny

BOX, CHOICE = "Pendulum-v1", "CartPole-v1"
QUICK = {"compile": False, "progress": False}


@pytest.fixture(autouse=True)
def every_dry_run_ends(monkeypatch):
    """One that fails refuses nothing, and would pass a test for the wrong reason."""
    failures = []

    def noting(algo, env):
        try:
            return dry_run(algo, env)
        except Exception as error:
            failures.append(error)
            raise

    monkeypatch.setattr(ignored_settings, "dry_run", noting)
    yield failures
    assert not failures


def check(algo, env=BOX, **grid):
    refuse_ignored(make_sweep(algo, env, grid, None, None))


def refused(text):
    return pytest.raises(fnrl.FnrlError, match=text)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs)


def same_size(space):
    return nn.Linear(space.shape[0], space.shape[0])


def l1(q, target):
    return (q - target).abs().mean()


def small_actions(nets, batch, key):
    return nets.actor(batch.obs).mean.square().mean()


def unclipped(ratio, advantage):
    return -(ratio * advantage).mean()


@dataclass(frozen=True, kw_only=True)
class Bare(fnrl.SAC):
    """Its update has none of the parts."""

    def run_update(self, call, state, batch, noise):
        return call.step(self.fit, state, batch)

    def fit(self, state, batch):
        def loss(critics):
            target = self.discount(state) * state.targets[0](batch.next_obs, batch.action)
            q = torch.stack([critic(batch.obs, batch.action) for critic in critics])
            return (q - batch.reward - target).square().mean(), ()

        grads, _, _ = parts.gradient(loss, [critic.params for critic in state.critics])
        pairs = zip(state.critics, grads, strict=True)
        critics = tuple(critic.step(slope, self.rate(state))[0] for critic, slope in pairs)
        return state._replace(critics=critics), {"td_error": batch.reward.abs()}

    def discount(self, state):
        return state.settings["gamma"]


@pytest.mark.parametrize(
    ("kind", "others", "name", "value"),
    [
        (fnrl.PPO, {}, "lr_philosopher", 0.1),
        (fnrl.PPO, {}, "swap_every", 3),
        (fnrl.PPO, {}, "memory_size", 3),
        (fnrl.PPO, {}, "log_std_min", -5),
        (fnrl.PPO, {}, "extra_network", linear),
        (fnrl.PPO, {"extra_loss": small_actions}, "extra_network", linear),
        (fnrl.PPO, {"state_dependent_std": True}, "log_std_init", -1),
        (fnrl.PPO, {"optimizer": "sgd"}, "adam_eps", 1e-5),
        (fnrl.PPO, {"policy_loss": unclipped}, "clip", 0.123),  # only a metric has it
        (fnrl.PPO, {"actor_network": linear, "critic_network": linear}, "hidden", (8,)),
        (fnrl.DQN, {"critic_network": linear}, "activation", "elu"),
        (fnrl.DQN, {}, "actor_network", linear),
        (fnrl.TRPO, {"critic_fit": "lbfgs"}, "weight_decay", 0.1),
        (fnrl.TRPO, {}, "squash", True),
        (fnrl.DDPG, {}, "actor_q", "mean"),
        (fnrl.DDPG, {}, "ou_theta", 0.3),
        (fnrl.TD3, {"actor_lr": 0.1, "critic_lr": 0.1}, "lr", 0.1),
        (fnrl.TD3, {}, "sde_lr", 0.1),
        (fnrl.TD3, {"exploration": "gsde"}, "exploration_noise", 0.3),
        (fnrl.TD3, {"exploration": "gsde", "sde_schedule": torch.neg}, "sde_lr", 0.1),
        (fnrl.SAC, {}, "target_mode", "train"),
        (fnrl.SAC, {}, "alpha_min", 0.1),
        (fnrl.SAC, {}, "priority_beta", 0.3),
        (fnrl.SACV, {}, "intervene_every", 10),
        (fnrl.MBPO, {}, "rollout_ramp_start", 10),
        (fnrl.TOM, {"occupancy_reward": "recent"}, "penalty_coef", 1),
        (fnrl.MultiStage, {}, "dqn_tau", 0.5),
        (fnrl.MultiStage, {}, "double", True),
        (fnrl.MultiStage, {}, "ou_dt", 1),
        (fnrl.MultiStage, {}, "tau", 0.5),
        (fnrl.SharedPPO, {}, "lr_shared", 0.1),  # with one task
        (fnrl.SharedPPO, {}, "log_std_min", -5),
    ],
)
def test_a_built_in_refuses_just_the_idle_setting(kind, others, name, value):
    env = CHOICE if kind in (fnrl.DQN, fnrl.TRPO) else BOX
    if kind is fnrl.MultiStage:
        env = "fnrl/StagedCorridor-v0" if name == "tau" else "fnrl/StagedPoint-v0"
    with refused(f"^{name} has no effect in {kind.__name__}"):
        check(kind(**others, **{name: value}), fnrl.Tasks({"a": env}) if kind.multi_task else env)


@pytest.mark.parametrize("name", EVERY_FORM)
def test_every_form_passes(name):
    check(*tiny(name))


@pytest.mark.slow
def test_no_preset_has_an_idle_setting(monkeypatch):
    monkeypatch.setattr(ignored_settings, "given_by_preset", lambda algo: set())
    for path in files("fnrl.algorithms.presets").iterdir():
        for env in tomllib.loads(path.read_text()) if path.suffix == ".toml" else ():
            if env in (BOX, CHOICE) or env.startswith("fnrl/"):
                check(fnrl.preset(path.stem, env), env)


def test_a_subclass_is_told_all_that_its_update_ignores():
    lost = {"max_grad_norm": 1e-9, "extra_loss": small_actions, "critic_loss": l1}
    lost |= {"actor_q": "mean", "encoder": same_size, "n_step": 3, "prioritized": True}
    with refused("have no effect in Bare") as caught:
        check(Bare(**lost, adam_beta1=0.5, gamma=0.9, hidden=(4,)))
    names = str(caught.value).partition(" have")[0].replace(" and ", ", ").split(", ")
    assert set(names) == {*lost}
    assert all(x in str(caught.value) for x in ("parts.discount", "row_weights", "state.encoder"))
    with refused("^normalize_reward has no effect.*experience.normalize"):
        check(Bare(normalize_reward=True))


def test_an_update_that_fails_on_a_part_is_told_which(every_dry_run_ends):
    with refused("^Bare fails with encoder and not without it: "):
        check(Bare(encoder=lambda space: nn.Linear(3, 5)))
    every_dry_run_ends.clear()


def test_a_frozen_encoder_needs_no_step():
    check(fnrl.SAC(encoder=lambda space: same_size(space).requires_grad_(False)))


@dataclass(frozen=True, kw_only=True)
class Rebuilt(Bare):
    def init(self, key, observation_space, action_space):
        state = super().init(key, observation_space, action_space)
        return state._replace(critics=tuple(parts.Learner.of(x.params) for x in state.critics))


@pytest.mark.parametrize("setting", [{"optimizer": "sgd"}, {"weight_decay": 0.1}, {"adam_eps": 1}])
def test_a_learner_that_was_given_no_optimiser_is_named(setting):
    check(Bare(**setting))
    with refused(rf"^{next(iter(setting))} has no effect.*self.new_learner\(net\)"):
        check(Rebuilt(**setting))


def test_a_swept_setting_that_a_phase_takes_from_self_cannot_be_swept():
    @dataclass(frozen=True, kw_only=True)
    class Shared(Bare):
        def discount(self, state):
            return self.gamma

    check(Shared(gamma=0.5))
    with refused(r"reads self.gamma .* state.settings\['gamma'\]"):
        check(Shared(), gamma=[0.5, 0.9])
    with refused("reads self.gamma"):
        check({"near": Shared(gamma=0.5), "far": Shared()})
    check(Bare(), gamma=[0.5, 0.9])


@dataclass(frozen=True, kw_only=True)
class Roundabout(fnrl.PPO):
    """Each of its settings but `unread` is used in another way."""

    swap_every: int = 7
    derived: int = 1
    rare: float = parts.swept(0.1)
    usual: float = parts.swept(0.1)
    shown: float = parts.swept(0.1)
    unread: float = parts.swept(0.1)

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "twice", 2 * self.derived)

    def check_settings(self):
        assert self.unread < 1

    def run_update(self, call, state, batch, noise):
        phase = self.rarely if call.any(state.experience.steps < 0) else self.usually
        state, metrics = call.step(phase, state)
        return super().run_update(call, state, batch, noise)[0], metrics

    def rarely(self, state):
        return self.scaled(state, **state.settings), {}

    def usually(self, state):
        settings = {**state.settings}
        return self.scaled(state, settings["usual"]), {"shown": 2 * settings["shown"]}

    def scaled(self, state, rare, **_):
        params = parts.tree_map(lambda x: x * rare * self.twice, state.critic.params)
        return state._replace(critic=state.critic._replace(params=params))


def test_a_setting_counts_however_it_is_used_but_not_for_being_validated():
    with refused("^unread has no effect"):
        check(Roundabout(derived=2, rare=0.2, usual=0.2, shown=0.2, unread=0.2))
    with refused("^swap_every has no effect"):
        check(Roundabout(swap_every=100))


def test_code_that_asks_for_all_settings_may_use_any():
    class Curious(Bare):
        def discount(self, state):
            return state.settings["gamma"] ** self.settings()["target_interval"]

    check(Curious(target_interval=2), gamma=[0.5, 0.9])


def test_settings_that_functions_declare():
    def loss(value, returns, *, power=2.0, spare=1.0):
        return (value - returns).abs().pow(power).mean()

    def borrowing(value, returns, lr_philosopher):
        return lr_philosopher * parts.mse(value, returns)

    def shrink(state, key, *, after=1e6, share=0.5):
        if state.experience.steps < after:
            return state
        return state._replace(settings=state.settings | {"lr": share * state.settings["lr"]})

    algo = fnrl.PPO(value_loss=loss, optimizer="sgd", intervention=shrink, intervene_every=9)
    with refused("^spare has no effect"):
        check(algo.replace(power=1, spare=2, momentum=0.9, share=0.1))
    check(algo.replace(value_loss=borrowing, lr_philosopher=0.1))


def test_a_grid_may_have_controls_but_no_class_that_ignores_its_key():
    betas = {"priority_beta": [0.3, 0.6]}
    check(fnrl.SAC(priority_alpha=0.7), prioritized=[False, True], **betas)
    check({"plain": fnrl.SAC(), "prioritized": fnrl.SAC(prioritized=True)}, **betas)
    check(fnrl.PPO(log_std_init=-1), {"choice": CHOICE, "box": BOX})
    with refused("^priority_beta has no effect.*\n  priority_beta: .*prioritized"):
        check(fnrl.SAC(), **betas)
    with refused(r"^critic_loss has no effect in Bare \(the variant 'mine'\)"):
        check({"sac": fnrl.SAC(), "mine": Bare()}, critic_loss=[parts.mse, l1])


def test_a_horizon_or_none_is_refused_only_in_a_grid():
    @dataclass(frozen=True, kw_only=True)
    class Clipped(Bare):
        max_grad_norm: float | None = parts.swept(1.0, optional=True)

    check(Clipped(max_grad_norm=None, schedule_steps=10))
    with refused("^schedule_steps and max_grad_norm have no effect"):
        check(Clipped(), max_grad_norm=[1.0, None], schedule_steps=[10, 20])
    check(fnrl.PPO(lr_schedule="linear"), max_grad_norm=[0.5, None], schedule_steps=[10, 20])


def test_what_a_preset_gave_is_not_the_users_change():
    algo = fnrl.preset("mbpo", BOX).replace(actor_network=linear, critic_network=linear)
    check(algo, "MountainCarContinuous-v0")
    with refused("^hidden has no effect"):
        check(algo.replace(hidden=(8,)))


def test_a_stored_run_resumes_and_takes_no_new_idle_setting():
    algo, how = tiny("ppo")[0].replace(swap_every=3), {"dir": "run", **QUICK}
    with refused("^swap_every has no effect"):
        fnrl.train(algo, CHOICE, steps=16, **how)
    algo = algo.replace(lr_schedule="constant")
    with mock.patch.object(ignored_settings, "refuse_ignored"):
        fnrl.train(algo, CHOICE, steps=16, **how)
    assert fnrl.train(algo, CHOICE, steps=32, **how).members[0].steps == 32
    with refused(r"(?s)^swap_every has no effect in PPO \(the variant 'new'\),(?!.*no effect)"):
        fnrl.train({"ppo": algo, "new": algo.replace(lr=0.1)}, CHOICE, steps=32, **how)


def test_tune_profile_and_check_algorithm_refuse_too():
    with refused("^swap_every has no effect"):
        fnrl.profile(fnrl.PPO(swap_every=3), CHOICE)
    with pytest.raises(AssertionError, match=r"^swap_every has no effect"):
        check_algorithm(tiny("ppo")[0].replace(swap_every=3), compile=False)
    pytest.importorskip("optuna")
    with refused("^priority_beta has no effect"):
        fnrl.tune(fnrl.SAC(), BOX, space={"priority_beta": (0.1, 0.9)}, steps=1000, trials=4)


def test_the_check_touches_no_environment_and_no_generator():
    def noisy(inputs, outputs):
        np.random.rand(), random.random()
        return linear(inputs, outputs)

    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1:3], random.getstate()

    make = mock.Mock(side_effect=lambda: gym.make(BOX))
    sweep = make_sweep(fnrl.SAC(actor_network=noisy), lambda: make(), None, None, None)
    made, before = make.call_count, generators()
    refuse_ignored(sweep)
    assert make.call_count == made
    np.testing.assert_equal(generators(), before)


def test_there_is_one_dry_run_for_a_grid_of_swept_settings_and_none_for_the_defaults():
    with mock.patch.object(ignored_settings, "dry_run", wraps=dry_run) as run:
        check(fnrl.PPO())
        assert run.call_count == 0
        check(Bare(), lr=[0.1, 0.2], gamma=[0.5, 0.6])
        assert run.call_count == 1


def test_sizes_that_cannot_shrink_are_run_as_they_are():
    class Large(fnrl.PPO):
        def check_settings(self):
            assert self.batch_size > 100

    with refused("^swap_every has no effect"):
        check(Large(swap_every=3))


def test_a_module_in_both_networks_is_refused_unless_the_run_is_stored():
    trunk = nn.Linear(3, 4)

    def network(inputs, outputs):
        return nn.Sequential(trunk, nn.Linear(4, outputs))

    sweep = make_sweep(fnrl.PPO(actor_network=network, critic_network=network), BOX, *[None] * 3)
    refuse_ignored(sweep, stored={0})
    with refused("hold the same module"):
        refuse_ignored(sweep)
