import pickle
import subprocess
import sys
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property, partial
from pathlib import Path

import cloudpickle
import pytest
import torch
from gymnasium.spaces import Discrete
from torch.nn import functional

from fnrl import DQN, PPO, SAC, FnrlError, preset
from fnrl.algorithms.presets import find_preset
from fnrl.algorithms.table import ALGORITHMS
from fnrl.core.losses import call_loss
from fnrl.core.setting_hints import COUNTERPARTS
from fnrl.core.settings import count, swept
from tests.algorithms.off_policy_support import assert_same, first_state, rows, updated


def penalised(ratio, advantage, clip, *, beta=0.5):
    return -(ratio * advantage).mean() + beta * clip, {"beta": beta}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "unknown PPO setting 'gama'; did you mean 'gamma'?"),
        ({"gae_lambda": 0.9}, "'gae_lambda'; use 'lam'"),
        ({"policy_kwargs": {}}, "use 'hidden' and 'activation'"),
        ({"seed": 0}, "give fnrl.train seeds="),
        ({"beta": 0.5}, "keyword-only float: (..., *, beta=0.5)"),
        ({"policy_loss": lambda advantage, r: r}, "its 'advantage' would get ratio; swap"),
        ({"value_loss": lambda returns, v: v}, "its 'returns' would get prediction; swap"),
        ({"policy_loss": lambda r, a, entropy: r}, "(ratio, advantage), and after those only"),
        ({"lr": -1}, "lr must be a finite number of at least 0; got -1"),
        ({"lr": float("nan")}, "lr must be"),
        ({"lr": "3e-4"}, "lr must be"),
        ({"lr": None}, "lr must be"),
        ({"adam_eps": None}, "adam_eps must be a number above 0; got None"),
        ({"adam_beta1": None}, "adam_beta1 must be a number from 0 to below 1; got None"),
        ({"optimizer": None}, "optimizer must be one of adam, adamw"),
        ({"action_mask": None}, "action_mask must be True or False; got None"),
        ({"memory_size": None}, "memory_size must be a whole number from 1 to 8,192; got None"),
        ({"gamma": 1.5}, "gamma must be a finite number from 0 to 1"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"hidden": 64}, "such as [64, 64]"),
        ({"hidden": (64, 0)}, "hidden must be"),
        ({"activation": "swish"}, "one of tanh, relu, elu, silu"),
        ({"batch_size": 1000}, "more than the 512 rows"),
        ({"policy_loss": lambda ratio: ratio}, "function of 2 arguments, (ratio, advantage)"),
        ({"policy_loss": lambda r, a, clp: r}, "did you mean 'clip'?"),
        ({"policy_loss": lambda r, a, *, epochs=1.0: r}, "rename the parameter"),
        ({"value_loss": lambda v, r, gamma=2.0: v}, "gamma=2.0, but would get the setting 'gamma'"),
        ({"value_loss": lambda v, r, *, lam=0.1: v}, "lam=0.1, but would get the setting 'lam'"),
        ({"policy_loss": penalised, "value_loss": functional.smooth_l1_loss}, "beta=1.0, but"),
        (
            {"policy_loss": lambda r, a, *, weight=0.5: r, "value_loss": functional.huber_loss},
            "value_loss has weight=None, but",
        ),
    ],
)
def test_bad_settings_get_one_line(settings, message):
    for build in (PPO, PPO().replace):
        with pytest.raises(FnrlError) as error:
            build(**settings)
        assert message in str(error.value)
        assert "\n" not in str(error.value)


def test_values_as_files_give_them_equal_the_clean_ones():
    typed = PPO(hidden=[32, 32.0], activation="ReLU", epochs=1e1, gamma=1)
    assert typed == PPO(hidden=(32, 32), activation="relu", epochs=10, gamma=1.0)
    assert pickle.loads(pickle.dumps(typed)) == typed


def test_swept_values_leave_the_static_settings_equal():
    assert PPO(lr=0.1, clip=0.3).static_settings() == PPO().static_settings()
    assert PPO(epochs=2).static_settings() != PPO().static_settings()
    assert PPO(target_kl=0.1).static_settings() != PPO().static_settings()


def test_a_loss_declares_a_swept_setting():
    algo = PPO(policy_loss=penalised)
    assert algo.swept_settings()["beta"] == 0.5
    algo = algo.replace(beta=2).replace(clip=0.25)
    value, metrics = call_loss(penalised, algo.setting_tensors(), torch.ones(2), torch.zeros(2))
    assert (value, metrics) == (0.5, {"beta": 2.0})
    assert "beta" not in algo.replace(policy_loss=PPO().policy_loss).settings()


@pytest.mark.parametrize(
    "loss", [functional.smooth_l1_loss, partial(functional.huber_loss, delta=1.0)]
)
def test_torch_losses_work_as_they_are(loss):
    settings = SAC(critic_loss=loss).setting_tensors()
    assert settings.keys() == SAC().setting_tensors().keys()
    assert call_loss(loss, settings, torch.tensor([3.0]), torch.zeros(1))[0] == 2.5


def test_a_loss_may_repeat_a_settings_default():
    def clipped(ratio, advantage, clip=0.2, value_clip=None, *, beta=0.5):
        return clip + value_clip + beta

    algo = PPO(policy_loss=penalised, value_loss=clipped, clip=0.25, value_clip=1).replace(beta=2)
    assert call_loss(clipped, algo.setting_tensors(), (), ())[0] == 3.25


def test_a_loss_must_give_a_scalar():
    with pytest.raises(FnrlError, match=r"scalar tensor, such as a mean; got shape \[2\]"):
        call_loss(lambda a, b: a - b, {}, torch.ones(2), torch.ones(2))


def test_a_subclass_that_changes_a_default_keeps_the_settings_rule():
    @dataclass(frozen=True, kw_only=True)
    class Clipped(SAC):
        max_grad_norm: float | None = 0.5

    assert Clipped().setting_tensors()["max_grad_norm"] == 0.5
    with pytest.raises(FnrlError, match="max_grad_norm must be"):
        Clipped(max_grad_norm=-1)


@pytest.mark.parametrize("setting", [{"lr": 0.1}, {"beta": swept(0.1)}])
def test_a_setting_that_is_no_dataclass_field_is_refused(setting):
    with pytest.raises(FnrlError, match=r"Mine\.\w+ would be ignored; .*@dataclass"):
        type("Mine", (SAC,), setting)()


@pytest.mark.parametrize("name", ["n_step", "prioritized", "critics", "critic_head", "target_mode"])
def test_none_is_refused_for_a_setting_that_has_a_real_default(name):
    with pytest.raises(FnrlError, match=f"^{name} must be .*; got None$"):
        SAC(**{name: None})


@pytest.mark.parametrize("base", ALGORITHMS.values())
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("encoder", lambda: "mine"),
        ("optimizer", lambda: swept(3.0)),
        ("extra_loss", lambda: 0.5),
        ("intervene_every", lambda: swept(3.0)),
        ("weight_decay", lambda: count(3)),
    ],
)
def test_a_field_that_clashes_with_a_setting_is_refused_by_name(base, name, value):
    mine = make_dataclass(
        "Mine", [(name, object, value())], bases=(base,), frozen=True, kw_only=True
    )
    with pytest.raises(FnrlError, match=rf"Mine\.{name} clashes with .*; rename the field"):
        mine()


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, property, cached_property, staticmethod, classmethod]
)
@pytest.mark.parametrize("name", ["encoder", "optimizer", "adam_eps"])
def test_a_method_or_property_with_a_settings_name_is_refused_by_name(name, wrap, decorated):
    mine = type("Mine", (PPO,), {name: wrap(lambda *_: "mine")})
    mine = dataclass(frozen=True, kw_only=True)(mine) if decorated else mine
    with pytest.raises(FnrlError, match=rf"Mine\.{name} has the name of a setting; rename it"):
        mine()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda q, y, *, encoder=2.0: q, "declares 'encoder'"),
        (lambda q, y, *, n_step=2.0: q, "declares 'n_step'"),
        (lambda q, y, *, weight_decay=2.0: q, "declares 'weight_decay'"),
        (lambda q, y, *, adam_eps=2.0: q, "would get the setting 'adam_eps'"),
        (lambda q, y, *, priority_beta=2.0: q, "would get the setting 'priority_beta'"),
    ],
)
def test_a_loss_keyword_that_clashes_with_a_setting_is_refused_by_name(loss, message):
    with pytest.raises(FnrlError, match=f"{message}.*; rename the parameter"):
        SAC(critic_loss=loss)


def test_a_subclass_learns_with_its_new_default():
    @dataclass(frozen=True, kw_only=True)
    class Blunt(DQN):
        adam_eps: float = 0.5

    ours, given, usual = (
        updated(algo, first_state(algo, Discrete(2)), rows(4, discrete=True))[0].critic.params
        for algo in (Blunt(), DQN(adam_eps=0.5), DQN())
    )
    assert_same(ours, given)
    assert not ours.weights["0.bias"].equal(usual.weights["0.bias"])


def test_repr_shows_what_differs_from_the_defaults():
    @dataclass(frozen=True, kw_only=True)
    class Mine(PPO):
        lr: float = 0.5
        bonus: float = swept(0.1)
        token: str = field(default="", repr=False)

    assert [repr(cls()) for cls in ALGORITHMS.values()] == [
        f"{cls.__name__}()" for cls in ALGORITHMS.values()
    ]
    assert repr(PPO(hidden=[64, 64], gamma=0.9, epochs=2)) == "PPO(gamma=0.9, epochs=2)"
    assert repr(PPO(policy_loss=penalised)) == "PPO(policy_loss=penalised)"
    changed = PPO(policy_loss=penalised).replace(beta=2)
    assert repr(changed) == "PPO(policy_loss=penalised).replace(beta=2.0)"
    assert repr(Mine(token="hidden")) == "Mine()"
    assert repr(Mine(lr=PPO().lr, bonus=1)) == "Mine(lr=0.001, bonus=1.0)"


@pytest.mark.slow
def test_a_users_class_keeps_its_settings_in_another_process():
    @dataclass(frozen=True, kw_only=True)
    class Mine(SAC):
        tau: float = 0.25

    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).swept_settings()['tau'])"
    printed = subprocess.check_output([sys.executable, "-c", code], input=cloudpickle.dumps(Mine()))
    assert float(printed) == 0.25


def test_every_counterpart_is_a_setting_and_the_manual_has_its_other_name():
    settings = {name for cls in ALGORITHMS.values() for name in cls().settings()}
    manual = (Path(__file__).parents[2] / "docs" / "stable-baselines3.md").read_text()
    for theirs, ours in COUNTERPARTS.items():
        assert set(ours) <= settings
        assert theirs in manual


def test_presets():
    assert preset("PPO", "CartPole-v1") == find_preset("ppo", "CartPole-v1").algo
    with pytest.raises(FnrlError, match="did you mean 'ppo'"):
        preset("pop", "CartPole-v1")
    with pytest.raises(FnrlError, match=r"has presets for .*Pendulum-v1"):
        preset("sac", "CartPole-v1")
