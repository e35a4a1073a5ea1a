"""Recorded iterations give what Python gives, and are made wherever that is sure."""

import gc
import itertools
import random as python_random
import weakref
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

import fnrl
import fnrl.parts
from fnrl.core.tree import Static, named_leaves, take, tree_map
from fnrl.engine import recording
from fnrl.engine.calls import make_call
from fnrl.engine.cuda import gpus, graphs
from fnrl.training.sources import resolve_sources
from fnrl.training.trainer import Trainer
from tests.engine import stand_in
from tests.fixtures.every_algorithm import Reinforce
from tests.support import EVERY_FORM, advanced, new_trainer, tiny


def trainer_of(algo, env, call, recorded=True):
    call.recorder = call.recorder if recorded else None
    return new_trainer([algo.replace(schedule_steps=100)] * 2, [0, 1], env, call)


def everything(trainer):
    held = {
        name: tree_map(
            lambda x, ring=ring: x[:, : int(ring.added.min().clamp(max=ring.capacity))], ring.rows
        )
        for name, ring in trainer.buffers.items()
    }
    snapshot, log = trainer.snapshot(), trainer.drain(final=True)
    return snapshot | named_leaves(
        {"rows": held, "episodes": [*log.episodes.values()], "means": log.metrics}
    )


def assert_same(first, second):
    assert_close(everything(first), everything(second), atol=0, rtol=0, equal_nan=True)


def phases_run_in_python(trainer, steps):
    with trainer.call.taping() as tape:
        advanced(trainer, steps)
    return len(tape)


@pytest.mark.compiled
@pytest.mark.parametrize("name", EVERY_FORM)
def test_a_recording_in_c_has_the_bits_of_python(name):
    recorded, plain = (
        trainer_of(*tiny(name), make_call(True, shared=True), way) for way in (True, False)
    )
    advanced(recorded, 504)

    in_python = phases_run_in_python(recorded, 1008)

    assert_same(recorded, advanced(plain, 1008))
    assert in_python == 0 or recorded.algo.loop == "model_based"  # a fit runs in Python


@pytest.mark.compiled
def test_logs_outgrow_their_room_and_further_updates_repeat(monkeypatch):
    monkeypatch.setattr(recording, "LOG_LENGTH", 7)
    algo, env = tiny("td3-default")
    algo = algo.replace(gradient_steps=3, buffer_size=23)

    ways = [trainer_of(algo, env, make_call(True, shared=True), way) for way in (True, False)]

    assert_same(*(advanced(each, 600) for each in ways))


@pytest.mark.compiled
def test_a_member_freezes_at_its_review_while_the_others_go_on():
    trainer = advanced(trainer_of(*tiny("dqn"), make_call(True, shared=True)), 600)
    trainer.state.critic.params.weights["0.bias"][0] = -torch.inf

    frozen = tree_map(torch.clone, take(advanced(trainer, 1000).state, 0))
    advanced(trainer, 1600)

    assert trainer.diverged_at[0] == 1000
    assert_close(
        *map(named_leaves, (take(trainer.state, 0), frozen)), atol=0, rtol=0, equal_nan=True
    )
    assert trainer.state.experience.steps.tolist() == [1000, 1600]


@pytest.mark.compiled
def test_a_restored_state_is_recorded_afresh():
    whole, again = (trainer_of(*tiny("ppo"), make_call(True, shared=True)) for _ in range(2))
    stored = tree_map(torch.clone, advanced(whole, 64).snapshot())

    advanced(again, 96).restore(stored)

    assert_close(advanced(again, 160).snapshot(), advanced(whole, 160).snapshot())


@pytest.mark.compiled
def test_iterations_in_c_return_after_about_the_time_given(monkeypatch):
    """By a clock on which each iteration takes a hundredth of a second."""
    trainer = trainer_of(*tiny("dqn"), make_call(True, shared=True))
    monkeypatch.setattr("time.perf_counter", lambda: trainer.steps / 400)
    lengths = []

    for _ in range(9):
        before = trainer.steps
        trainer.advance(10**9, seconds=0.5)
        lengths.append((trainer.steps - before) // 4)

    assert lengths[:4] == [1, 1, 1, 8]  # two of warm-up, then it learns their speed
    assert set(lengths[4:]) <= {49, 50}


CLIMBS, CALLS = 1, []


@dataclass(frozen=True, kw_only=True)
class Masking(Reinforce):
    def run_update(self, call, state, batch, noise):
        odd, rich = call(self.conditions, state, batch)
        metrics = {}
        for climb in range(CLIMBS):
            state, metrics[f"loss{climb}"] = self.once(call, state, batch, (odd & ~rich) | rich)
        return state, metrics

    def once(self, call, state, batch, where):
        state, metrics = call.step(self.climb, state, batch, where=where)
        return state, metrics["loss"]

    def conditions(self, state, batch):
        return state.experience.steps // 16 % 2 == 1, batch.action.sum() > 9


def deciding_by(decide, **fields):
    """An algorithm that learns whenever `decide(algo, call, state)` says so."""

    def run_update(self, call, state, batch, noise):
        return call.step(self.climb, state, batch) if decide(self, call, state) else (state, {})

    annotations = {name: object for name in fields if not name.startswith("__")}
    body = {"run_update": run_update, "__annotations__": annotations, **fields}
    return dataclass(frozen=True, kw_only=True)(type("Deciding", (Reinforce,), body))


def by_a_list(algo, call, state):
    CALLS.append(None)
    return len(CALLS) % 7


def by_a_closure():
    count = 0

    def decide(algo, call, state):
        nonlocal count
        count += 1
        return count % 7

    return deciding_by(decide)


def by_an_attribute(algo, call, state):
    by_an_attribute.count = getattr(by_an_attribute, "count", 0) + 1
    return by_an_attribute.count % 7


def is_early(state):
    return state.experience.steps < 100


class Tossing(NamedTuple):
    def heads(self):
        return python_random.random() < 0.9


class Tosser:
    heads = Tossing.heads


def by_its_noise(noise, decide):
    """Its `update_noise` also holds `noise`, and it learns whenever `decide(noise)` says so."""

    def run_update(self, call, state, batch, noise):
        return call.step(self.climb, state, batch) if decide(noise[0]) else (state, {})

    body = {"run_update": run_update, "update_noise": lambda self, state, key: (noise, key)}
    return dataclass(frozen=True, kw_only=True)(type("Deciding", (Reinforce,), body))


CHANGING = {
    "a method of a tuple": lambda: deciding_by(lambda *_: Tossing().heads()),
    "a method of an argument": lambda: by_its_noise(Tossing(), lambda x: x.heads()),
    "an object in a Static": lambda: by_its_noise(Static(Tosser()), lambda x: x.value.heads()),
    "a special method": lambda: deciding_by(lambda algo, *_: algo(), __call__=Tossing.heads),
    "a list": lambda: deciding_by(by_a_list),
    "a closure": by_a_closure,
    "an attribute": lambda: deciding_by(by_an_attribute),
    "a field": lambda: deciding_by(
        lambda algo, *_: next(algo.n) % 7, n=field(default_factory=itertools.count)
    ),
    "a coin": lambda: deciding_by(lambda *_: python_random.random() < 0.9),
    "a value": lambda: deciding_by(lambda _, call, state: state.experience.steps[0] < 100),
    "a listed value": lambda: deciding_by(
        lambda _, call, state: state.experience.steps.tolist()[0] < 100
    ),
    "call.any": lambda: deciding_by(lambda _, call, state: call.any(call(is_early, state))),
}


def users_trainer(cls, recorded):
    CALLS.clear(), vars(by_an_attribute).clear(), python_random.seed(0)
    algo = cls(hidden=(4,), num_envs=2, rollout_steps=8)
    return advanced(trainer_of(algo, "CartPole-v1", make_call(True), recorded), 320)


@pytest.mark.compiled
@pytest.mark.parametrize("cls", [Reinforce, Masking, deciding_by(lambda algo, *_: algo.num_envs)])
def test_a_users_algorithm_is_recorded(cls):
    recorded, plain = (users_trainer(cls, way) for way in (True, False))

    assert phases_run_in_python(recorded, 480) == 0
    assert_same(recorded, advanced(plain, 480))


@pytest.mark.compiled
@pytest.mark.parametrize("source", CHANGING)
def test_an_algorithm_that_decides_in_python_runs_unrecorded(source):
    tried, plain = (users_trainer(CHANGING[source](), way) for way in (True, False))

    assert 0 < plain.state.actor.adam.steps[0] < 20
    assert_same(tried, plain)


@pytest.mark.compiled
def test_a_global_that_is_set_anew_is_not_frozen(monkeypatch):
    recorded, plain = (users_trainer(Masking, way) for way in (True, False))

    monkeypatch.setitem(globals(), "CLIMBS", 2)

    assert_same(advanced(recorded, 480), advanced(plain, 480))


@dataclass(frozen=True, kw_only=True)
class Renewing(Reinforce):
    def run_update(self, call, state, batch, noise):
        return call.step(partial(self.climb), state, batch)


@pytest.mark.compiled
def test_a_phase_that_is_made_anew_each_time_is_never_captured():
    algo = Renewing(hidden=(4,), num_envs=2, rollout_steps=8)
    trainer = advanced(trainer_of(algo, "CartPole-v1", make_call(True)), 80)

    assert phases_run_in_python(trainer, 96) > 0


@pytest.fixture
def stand_in_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "capture", stand_in.Graph)


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in_graphs")
@pytest.mark.parametrize(
    "name", ["ppo", "trpo", "td3", "td3-episodic", "multistage", "ppo-gymnasium"]
)
def test_a_graph_has_the_bits_of_python(name):
    graphed, plain = (
        trainer_of(*tiny(name), stand_in.graphed_call(), way) for way in (True, False)
    )
    advanced(graphed, 48)

    assert phases_run_in_python(graphed, 80) == 0
    assert_same(graphed, advanced(plain, 80))


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in_graphs")
@pytest.mark.parametrize(
    ("name", "changes", "warm_up", "each"),
    [
        (
            "ppo",
            {"num_envs": 256, "rollout_steps": 2, "batch_size": 512},
            3,
            {"graphs": 2, "operators": 1},
        ),
        ("sac", {"train_freq": 1, "num_envs": 1}, 10, {"graphs": 1}),
    ],
)
def test_an_iteration_is_a_launch_or_three_and_never_waits(
    name, changes, warm_up, each, monkeypatch
):
    """PPO's iterations are long enough for a review each: a second graph, and setting its step."""
    algo, env = tiny(name)
    trainer = trainer_of(algo.replace(**changes), env, stand_in.graphed_call())
    length = trainer.loop.iteration_steps
    advanced(trainer, (warm_up + 2) * length)
    monkeypatch.setattr(trainer, "_log", lambda work: None)  # which comes once, for a report
    trainer.advance()

    with stand_in.Launches() as launched:
        trainer.advance(trainer.steps + 10 * length)

    assert launched.counts == {kind: 10 * count for kind, count in each.items()}


@pytest.mark.usefixtures("stand_in_graphs")
def test_an_intervention_needs_no_new_graph():
    algo, env = tiny("dqn")
    algo = algo.replace(intervention=halved_weights, intervene_every=16)
    graphed, plain = (trainer_of(algo, env, stand_in.graphed_call(), way) for way in (True, False))
    advanced(graphed, 40)

    assert phases_run_in_python(graphed, 72) == 0
    assert_same(graphed, advanced(plain, 72))


def halved_weights(state, key):
    return tree_map(lambda x: x / 2 if x.ndim == 2 else x, state)


@pytest.mark.usefixtures("stand_in_graphs")
def test_no_graph_is_destroyed_while_any_trainer_has_one():
    gpus.release_memory()
    first, second = (
        advanced(trainer_of(*tiny("dqn"), stand_in.graphed_call()), 20) for _ in range(2)
    )
    held = [weakref.ref(graph) for graph in graphs._graphs]

    del first
    gpus.release_memory()
    assert len(held) == 4
    assert all(graph() for graph in held)

    del second
    gc.collect()
    assert all(graph() for graph in held)  # the collector could run during a capture
    gpus.release_memory()
    assert not any(graph() for graph in held)


def compiled_by_a_second_train(algo, env, monkeypatch, **changes):
    options = {"steps": 32, "workers": 1, "progress": False}
    fnrl.train(algo, env, **options)
    names = []
    monkeypatch.setattr(
        "fnrl.experiment.running.status_files.StatusFiles.post_compiling",
        lambda _, name: names.append(name),
    )
    return fnrl.train(algo.replace(**changes), env, seeds=3, **options), names


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["ppo", "sharedppo", "td3", "multistage", "tom"])
def test_a_second_train_compiles_nothing_of_built_in_code(name, monkeypatch):
    algo, env = tiny(name)

    run, names = compiled_by_a_second_train(algo, env, monkeypatch, lr=0.01)

    assert names == []
    eager = fnrl.train(algo.replace(lr=0.01), env, steps=32, compile=False, progress=False)
    assert_close(run.members[0].params, eager.members[0].params, atol=2e-4, rtol=2e-3)


SCALE = 1.0


@wraps(fnrl.parts.mse, assigned=["__module__"])  # which makes it look like fnrl's own
def scaled_error(q, target):
    return SCALE * (q - target).square().mean()


@pytest.mark.compiled
def test_a_second_train_traces_the_users_code_again(monkeypatch):
    algo, env = tiny("dqn")
    losses = []

    for scale in (1.0, 0.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        run = fnrl.train(algo.replace(critic_loss=scaled_error), env, steps=32, progress=False)
        losses.append(run.dataframe()["critic_loss"].item())

    assert losses[0] > 0 == losses[1]


@pytest.mark.compiled
def test_another_static_setting_is_never_taken_for_the_last(monkeypatch):
    _, names = compiled_by_a_second_train(*tiny("dqn"), monkeypatch, target_interval=977)

    assert "DQN.counted_critic_step" in names


@pytest.mark.slow
def test_environments_on_several_cores_give_and_resume_the_same():
    algo, env = tiny("ppo-gymnasium")
    arguments = [algo] * 3, [0, 1, 2], resolve_sources(env), make_call(False)
    alone, spread = Trainer(*arguments), Trainer(*arguments, processes=2)
    processes = [part.process for part in spread.collectors[None]._envs._bridge._parts]

    with closing(spread):
        assert_same(advanced(spread, 32), advanced(alone, 32))
        stored = tree_map(torch.clone, alone.snapshot())
        advanced(spread, 48).restore(stored)
        assert_close(
            advanced(spread, 64).snapshot(), advanced(alone, 64).snapshot(), atol=0, rtol=0
        )

    assert [process.poll() for process in processes] == [0, 0]
