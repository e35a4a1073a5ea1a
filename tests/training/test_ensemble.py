import pytest
import torch
from torch.testing import assert_close

import fnrl
from fnrl.core.tree import named_leaves, tree_map
from fnrl.envs.source import resolve
from fnrl.testing.examples import example_inputs
from tests.support import tiny


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_any_pure_function_runs_for_every_member(compile):
    def line(weights, x):
        return {"y": weights["slope"] * x.sum()}

    result = fnrl.ensemble(line, compile=compile)(
        {"slope": torch.tensor([1.0, 2.0])}, torch.ones(2, 3)
    )
    assert result["y"].tolist() == [3, 6]


@pytest.mark.compiled
def test_only_a_donated_state_is_overwritten():
    algo, env = tiny("sac")
    state, batch, noise = fnrl.stack(example_inputs(algo, resolve(env), members=2))
    before = tree_map(torch.clone, state)
    copied, _ = fnrl.ensemble(algo)(state, batch, noise)
    assert_close(named_leaves(state), named_leaves(before), atol=0, rtol=0)
    donated, _ = fnrl.ensemble(algo, donate=True)(state, batch, noise)
    assert_close(named_leaves(donated), named_leaves(copied), atol=0, rtol=0)
    assert state.actor.adam.steps.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fnrl.ensemble(fnrl.PPO), r"such as PPO\(\)"),
        (lambda: fnrl.ensemble(torch.add, compile="yes"), "compile must be"),
        (lambda: fnrl.ensemble(torch.add)(torch.ones(2), 1.0), "got a float"),
        (lambda: fnrl.ensemble(torch.add)(torch.ones(2), torch.ones(3)), "same member axis"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        call()
