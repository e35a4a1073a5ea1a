import pytest
import torch
from gymnasium import spaces

from fnrl.core import random
from fnrl.core.tree import leaves, take, tree_map
from fnrl.engine.calls import make_call
from fnrl.engine.eager import Eager
from fnrl.envs.codecs import constant_action
from fnrl.envs.tensor.builtin import OWN_TASKS, TWINS
from fnrl.envs.tensor.env import TensorBatch
from tests.envs.toys import TensorCounter

BUILT_IN = TWINS | OWN_TASKS
each_built_in = pytest.mark.parametrize("env", BUILT_IN.values(), ids=BUILT_IN)


def test_episodes_restart_and_report_their_true_last_observation():
    batch = TensorBatch(TensorCounter(), 2)
    state, seen, rewards = batch.start(random.key(0)), [], []
    for action in [0, 1, 0, 0, 1]:
        before = state.obs[:, 0].tolist()
        state, outcome = batch.step(state, torch.tensor([0, action]))
        flags = outcome.terminated.tolist(), outcome.truncated.tolist()
        seen.append(list(zip(before, outcome.next_obs[:, 0].tolist(), *flags, strict=True)))
        rewards += outcome.reward.tolist()

    timed_out, stopped = zip(*seen, strict=True)
    assert timed_out == ((0, 1, 0, 0), (1, 2, 0, 0), (2, 3, 0, 1), (0, 1, 0, 0), (1, 2, 0, 0))
    assert stopped == ((0, 1, 0, 0), (1, 2, 1, 0), (0, 1, 0, 0), (1, 2, 0, 0), (2, 3, 1, 1))
    assert len(set(rewards)) == 10


def test_every_environment_and_episode_starts_differently_but_repeatably():
    batch, keys = TensorBatch(TWINS["Pendulum-v1"], 4), torch.arange(2)
    first = Eager()(batch.start, keys)
    ending = first._replace(elapsed=first.elapsed + 199)
    second, _ = Eager().step(batch.step, ending, torch.zeros(2, 4, 1))

    assert len(torch.cat([first.obs, second.obs]).flatten(0, 1).unique(dim=0)) == 16
    torch.testing.assert_close(take(first, 1), batch.start(keys[1]))


@each_built_in
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_state_keeps_its_shapes_dtypes_and_device(env, device):
    batch = TensorBatch(env, 3)
    before = Eager()(batch.start, torch.arange(2, device=device))
    action = constant_action(env.action_space, (2, 3)).to(device)

    after, outcome = Eager().step(batch.step, before, action)

    assert tree_map(lambda x: (x.shape, x.dtype), after) == tree_map(
        lambda x: (x.shape, x.dtype), before
    )
    assert {leaf.device.type for leaf in leaves((after, outcome))} == {device}


class Pushed(TensorCounter):
    action_space = spaces.Dict(
        scale=spaces.Discrete(2, start=1), push=spaces.Box(0, 4, (1,), "float64")
    )

    def step(self, state, action, key):
        return {"count": state["count"] + action["scale"] * action["push"]}, 0, False


def test_actions_arrive_raw_and_never_as_nan_and_the_state_keeps_its_dtype():
    batch = TensorBatch(Pushed(), 2)
    action = {"scale": torch.tensor([1, 0]), "push": torch.tensor([[1.0], [torch.nan]])}
    state, _ = batch.step(batch.start(random.key(0)), action)
    torch.testing.assert_close(state.state["count"], torch.tensor([[8.0], [2.0]]))


@pytest.mark.compiled
@each_built_in
def test_compiled_steps_equal_eager_ones_across_a_reset(env):
    batch = TensorBatch(env, 3)
    state = Eager()(batch.start, torch.arange(2))
    state = state._replace(elapsed=state.elapsed + env.max_steps - 2)
    actions = constant_action(env.action_space, (2, 4, 3)) + 1

    expected = Eager().scan(batch.step, state, actions)
    compiled = make_call(True).scan(batch.step, tree_map(torch.clone, state), actions)

    torch.testing.assert_close(compiled, expected)
