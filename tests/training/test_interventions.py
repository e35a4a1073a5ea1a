"""An `intervention` acts on each member's state between iterations (fault 33)."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fnrl
from fnrl.core.tree import named_leaves, take
from tests.recipes import recipes
from tests.support import run, tiny

HOW = {"compile": False, "progress": False}


def own_module(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.Linear(8, outputs))


def resetting(**changes):
    algo, env = tiny("sac")
    own = {"intervention": recipes.reset_networks, "intervene_every": 18, "schedule_steps": 100}
    return algo.replace(**own | changes), env


def test_it_comes_once_for_each_member_before_the_first_iteration_past_each_multiple():
    seen = []

    def note(state, key):
        seen.append((int(state.experience.steps), int(key)))
        return state

    algo, env = resetting(intervention=note)
    noted = run([algo] * 2, [0, 1], env, False, 56)
    assert [steps for steps, _ in seen] == [20, 20, 36, 36]  # an iteration has 4 steps
    assert len({key for _, key in seen}) == 4
    plain = run([tiny("sac")[0].replace(schedule_steps=100)] * 2, [0, 1], env, False, 56)
    assert_close(named_leaves(noted.state), named_leaves(plain.state), atol=0, rtol=0)


def test_its_draws_from_global_generators_follow_the_members_seed():
    def draws(seeds):
        seen = []

        def note(state, key):
            seen.append((np.random.rand(), random.random(), torch.rand(()).item()))
            return state

        algo, env = resetting(intervention=note)
        run([algo] * len(seeds), seeds, env, False, 24)
        return seen

    first, second = draws([0, 1])
    assert draws([1]) == [second] and not set(first) & set(second)


def test_a_reset_draws_a_users_modules_anew_and_restarts_their_optimiser():
    algo, env = resetting(actor_network=own_module, critic_network=own_module, lr=0.0)
    before, after = (run([algo] * 2, [0, 1], env, False, steps).state for steps in (20, 24))
    old, new = (state.actor.params.weights for state in (before, after))
    first = next(name for name in old if name.endswith("0.weight"))
    assert not (old[first] == new[first]).any()
    assert not new[first][0].equal(new[first][1])
    assert after.actor.adam.steps.tolist() == (after.updates - before.updates).tolist()
    assert_close(after.targets[0].weights, after.critics[0].params.weights)


@pytest.mark.parametrize("stop", [20, 24])
def test_a_resumed_run_makes_the_same_ones(stop):
    algo, env = resetting(actor_network=own_module)
    fnrl.train(algo, env, steps=stop, dir="run", **HOW)
    resumed, whole = (fnrl.train(algo, env, steps=44, dir=d, **HOW) for d in ("run", None))
    assert_close(resumed.members[0].params, whole.members[0].params, atol=0, rtol=0)


@pytest.mark.compiled
def test_a_recording_goes_on_from_the_changed_state(float64):
    algo, env = resetting(intervene_every=40)
    compiled, eager = (run([algo] * 2, [0, 1], env, how, 100) for how in (True, False))
    assert_close(named_leaves(compiled.state), named_leaves(eager.state), atol=1e-7, rtol=1e-7)
    alone = run([algo], [1], env, True, 100)
    assert_close(*(named_leaves(take(t.state, -1)) for t in (alone, compiled)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state, key: None, "must return the state"),
        (lambda state, key: state._replace(updates=torch.zeros(2)), "changes 'updates'"),
        (lambda state, key: state._replace(targets=(state.targets[0],)), "changes 'targets.1"),
    ],
)
def test_one_that_changes_the_states_form_is_refused_before_training(change, message):
    algo, env = resetting(intervention=change, intervene_every=10**6)
    with pytest.raises(fnrl.FnrlError, match=message):
        fnrl.train(algo, env, steps=8, **HOW)


def test_it_can_declare_a_swept_setting():
    def shrink(state, key, *, keep=0.5):
        weights = {name: keep * x for name, x in state.actor.params.weights.items()}
        net = fnrl.parts.Net(weights, state.actor.params.architecture)
        return state._replace(actor=state.actor._replace(params=net))

    algo, env = resetting(intervention=shrink, lr=0.0)
    kept, halved = fnrl.train(algo, env, grid={"keep": [1, 0.5]}, steps=24, **HOW).members
    name = next(name for name in kept.params if name.startswith("actor"))
    assert_close(kept.params[name] / 2, halved.params[name])
