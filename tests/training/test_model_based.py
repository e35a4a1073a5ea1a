import gymnasium as gym
import pytest
import torch

from fnrl import MBPO
from fnrl.core.tree import leaves, named_leaves, take, tree_map
from fnrl.engine.calls import make_call
from fnrl.envs import termination
from fnrl.envs.source import resolve
from fnrl.envs.tensor.builtin.pendulum import Pendulum
from fnrl.training.model_based.loop import ModelBasedLoop
from fnrl.training.trainer import make_trainer
from tests.support import tiny

both_ways = pytest.mark.parametrize(
    "compile", [False, pytest.param(True, marks=pytest.mark.compiled)]
)


class ShortPendulum(Pendulum):
    max_steps = 3


def trainer_of(name, members=({}, {}), compile=False, env="Pendulum-v1", **settings):
    algo = tiny(name)[0].replace(schedule_steps=100, **settings)
    algos = [algo.replace(**own) for own in members]
    trainer = make_trainer(algos, range(len(algos)), resolve(env), make_call(compile))
    for buffer in trainer.buffers.values():
        for column in filter(torch.is_floating_point, leaves(buffer.rows)):
            column[:, 1:] = torch.nan  # what an unwritten row may hold
    return trainer


def trained(trainer, steps=40):
    while trainer.steps < steps:
        trainer.advance()
    return trainer


def assert_same(first, second):
    torch.testing.assert_close(named_leaves(first), named_leaves(second), rtol=0, atol=0)


def shared_parts(trainer, member):
    return take(trainer.state._replace(dual=(), settings={}), member)


@both_ways
def test_uniform_weights_give_mbpo_to_the_bit(compile):
    mbpo = trained(trainer_of("mbpo", compile=compile))
    tom = trained(trainer_of("tom", [{"uniform_share": 1}, {}], compile))
    assert_same(shared_parts(tom, 0), shared_parts(mbpo, 0))
    for part in "model", "actor":
        weighted, uniform = (leaves(getattr(shared_parts(t, 1), part))[0] for t in (tom, mbpo))
        assert not torch.equal(weighted, uniform)


@both_ways
def test_resuming_between_fits_is_exact(compile):
    whole, resumed = (trainer_of("tom", compile=compile, env=ShortPendulum()) for _ in range(2))
    trained(whole, 28)
    resumed.restore(tree_map(torch.clone, whole.snapshot()))
    for name, buffer in resumed.buffers.items():
        tree_map(torch.Tensor.copy_, buffer.rows, whole.buffers[name].rows)
        buffer.added.copy_(whole.buffers[name].added)
    assert_same(trained(resumed).state, trained(whole).state)


@both_ways
def test_a_diverged_neighbour_changes_nothing(compile):
    calm, wild = (trainer_of("tom", compile=compile) for _ in range(2))
    for leaf in leaves((wild.state.dual.params, wild.state.model.nets.params)):
        leaf[1] = torch.nan
    assert_same(take(trained(wild).state, 0), take(trained(calm).state, 0))
    wild.freeze_diverged()
    assert wild.current.alive.tolist() == [True, False]
    assert wild.buffers["model"].added.tolist() == [32, 0]


@pytest.mark.compiled
def test_nothing_compiles_as_the_replay_fills_and_wraps_and_rollouts_grow():
    ramp = {"final_rollout_length": 4, "rollout_ramp_start": 0, "rollout_ramp_end": 1000}
    trainer = trained(trainer_of("tom", compile=True, buffer_size=700, model_interval=200, **ramp))
    trainer.freeze_diverged()
    before = list(trainer.call.compilations)
    assert trained(trainer, 1100).call.compilations == before
    assert {record.backend for record in before} == {"kernel"}
    assert all(leaf.isfinite().all() for leaf in leaves(trainer.state))


def test_the_model_is_fitted_before_the_first_update_and_then_at_each_interval(monkeypatch):
    trainer, fits = trainer_of("mbpo", model_interval=10, model_epochs=1, gradient_steps=0), []
    monkeypatch.setattr(
        ModelBasedLoop,
        "refresh",
        lambda _, steps, call, loop, rollout: fits.append(steps) or (loop, []),
    )
    while trainer.steps < 56:
        trainer.advance(56)
    assert fits == [24, 32, 44, 52]


def test_rollouts_start_where_the_weight_is_and_end_by_the_rule(monkeypatch):
    monkeypatch.setattr("fnrl.training.model_based.loop.ROLLOUTS_AT_ONCE", 16)
    settings = {"model_rollouts": 20, "model_buffer_size": 99}
    trainer = trainer_of("mbpo", termination=lambda obs, action, _: action[:, 0] > 0, **settings)
    before, weights = trained(trainer, 20).current, torch.eye(20)[[3, 7]]
    trainer.current = trainer.loop.roll_out(trainer.call, before, weights, before.fitting, length=2)

    for member, place in enumerate([3, 7]):
        ring = take(trainer.buffers["model"], member)
        rows = take(ring.rows, slice(int(ring.added)))
        first = (rows.obs == trainer.buffers["replay"].rows.obs[member, place]).all(1)
        assert first.sum() == 20
        assert torch.equal(rows.terminated, rows.action[:, 0] > 0)
        assert 0 < (~first).sum() < 20
        assert torch.equal(rows.obs[~first], rows.next_obs[first & ~rows.terminated])


def test_starts_are_the_first_observations_of_episodes():
    trainer = trained(trainer_of("tom", env=ShortPendulum()), 20)
    by_time = trainer.buffers["replay"].rows.obs[:, :20].unflatten(1, (10, 2))
    assert trainer.buffers["starts"].added.tolist() == [8, 8]
    assert torch.equal(trainer.buffers["starts"].rows[:, :8], by_time[:, ::3].flatten(1, 2))


def test_a_known_rule_is_used_only_for_the_unchanged_task():
    def termination_rule(algo, env):
        return ModelBasedLoop.of(algo, env).rule

    pendulum = resolve("Pendulum-v1")
    assert termination_rule(MBPO(), pendulum) is termination.never
    assert termination_rule(MBPO(termination=termination.ant), pendulum) is termination.ant
    assert termination_rule(MBPO(), resolve("Pendulum-v1", {"g": 5.0})) is None
    assert termination_rule(MBPO(), resolve(lambda: gym.make("Pendulum-v1"))) is None
