"""A user's `run_update` beside steps that overwrite their carry."""

from contextlib import closing
from dataclasses import dataclass

import pytest
from gymnasium.spaces import Box

import fnrl
from fnrl import FnrlError
from fnrl.engine.calls import make_call
from fnrl.experiment.plan.ignored_settings import refuse_ignored
from fnrl.experiment.plan.sweep import make_sweep
from fnrl.training.sources import resolve_sources
from fnrl.training.trainer import Trainer
from tests.experiment.runs import train

SMALL = {"hidden": (), "num_envs": 2, "rollout_steps": 4, "batch_size": 8, "epochs": 1}


def count(state):
    """Uses a setting as a counter."""
    return state._replace(settings=state.settings | {"clip": state.settings["clip"] + 1}), {}


def keep(x):
    return x


def gap(old, new):
    return new - old


@dataclass(frozen=True, kw_only=True)
class Reporting(fnrl.PPO):
    """`observe` follows the update, and moves the count of steps."""

    def run_update(self, call, state, batch, noise):
        before = call(keep, state.settings["clip"])
        state, _ = call.step(count, state)
        return state, {
            "steps": state.experience.steps,
            "clip": state.settings["clip"],
            "was": before,
        }


@dataclass(frozen=True, kw_only=True)
class ReportingAView(Reporting):
    def run_update(self, call, state, batch, noise):
        state, metrics = super().run_update(call, state, batch, noise)
        return state, metrics | {"steps": metrics["steps"][:, None]}


@pytest.mark.parametrize(
    ("algo", "compile", "device"),
    [
        (Reporting, False, "cpu"),
        pytest.param(Reporting, True, "cpu", marks=pytest.mark.compiled),
        pytest.param(ReportingAView, True, "cpu", marks=pytest.mark.compiled),
        pytest.param(
            Reporting, "inductor", "cpu", marks=[pytest.mark.compiled, pytest.mark.inductor]
        ),
        pytest.param(Reporting, True, "cuda", marks=[pytest.mark.compiled, pytest.mark.gpu]),
    ],
)
def test_a_metric_that_is_part_of_the_state_logs_its_value_at_that_moment(algo, compile, device):
    """Fault 69."""
    members, call = [algo(**SMALL, clip=0.5)] * 2, make_call(compile, device)
    with closing(Trainer(members, [0, 1], resolve_sources("CartPole-v1"), call, device)) as trainer:
        trainer.advance(10 * 8)
        [(_, means)] = trainer.drain(final=True).metrics
        is_recorded = any(work.repeated._recording for work in trainer._stages.values())

    assert {name: x.tolist() for name, x in means.items()} == {
        "steps": [8 * 4.5] * 2,
        "clip": [6.0] * 2,
        "was": [5.0] * 2,
    }
    assert is_recorded == (compile is True and algo is Reporting)


@pytest.mark.compiled
def test_an_ensembles_metric_outlasts_the_state_that_it_donates():
    algo, space = Reporting(**SMALL, clip=0.5), Box(-1, 1, (2,))
    update, state = fnrl.ensemble(algo, donate=True), algo.init(fnrl.random.key(0), space, space)

    state, first = update(fnrl.stack([state] * 2), (), ())
    _, second = update(state, (), ())

    assert (first["clip"].tolist(), second["clip"].tolist()) == ([1.5] * 2, [2.5] * 2)


def updating(finish):
    @dataclass(frozen=True, kw_only=True)
    class Stale(fnrl.PPO):
        def run_update(self, call, old, batch, noise):
            new, _ = call.step(count, old)
            return finish(call, old, new)

    return Stale(hidden=(), num_envs=2, rollout_steps=4, batch_size=8)


def rate(state):
    return state.settings["lr"]


@pytest.mark.parametrize(
    "finish",
    [
        lambda call, old, new: (new, {"was": old.settings["clip"]}),
        lambda call, old, new: (
            new,
            {"gap": call(gap, old.settings["clip"], new.settings["clip"])},
        ),
        lambda call, old, new: (old, {}),
    ],
    ids=["as a metric", "in a phase", "as the state"],
)
@pytest.mark.compiled
def test_the_use_of_an_overwritten_carry_is_refused_with_its_line(finish):
    with pytest.raises(FnrlError, match=r"test_donation.py:\d+: count overwrites 'settings.clip'"):
        train(updating(finish), compile=True)


def test_uncompiled_code_may_use_the_old_carry():
    run = train(updating(lambda call, old, new: (new, {"was": old.settings["clip"]})), steps=8)
    assert run.dataframe()["was"].tolist() == pytest.approx([fnrl.PPO().clip] * 2)


def test_the_parts_of_an_old_carry_that_a_step_left_alone_may_be_used():
    algo = updating(lambda call, old, new: (new, {"rate": call(rate, old)}))
    refuse_ignored(make_sweep(algo, "CartPole-v1", None, None, None), is_compiled=True)
    run = train(algo)
    assert run.dataframe()["rate"].tolist() == pytest.approx([fnrl.PPO().lr] * 2)
