"""`check_algorithm` with samplers, and the spaces that it picks."""

import itertools
from dataclasses import dataclass

import pytest
import torch

import fnrl
from fnrl.parts import ReplaySettings, Sampler, discount, row_weights, td_target
from fnrl.testing import check_algorithm
from tests.testing.test_contract import Toy

SMALL = {"hidden": (4,), "batch_size": 8}


@dataclass(frozen=True, kw_only=True)
class Sampled(ReplaySettings, Toy):
    """A user's algorithm that takes samplers by the public names, unless it `forgets` one."""

    forgets: str = ""

    def step(self, state, batch):
        gamma = (
            state.settings["gamma"] if self.forgets == "discount" else discount(self, state, batch)
        )
        error = (
            td_target(batch.reward, batch.next_obs[:, -1], batch.terminated, gamma) - state.value
        )
        weight = row_weights(self, batch)
        step = error if weight is None or self.forgets == "weight" else weight * error
        metrics = {} if weight is None else {"td_error": error.abs()}
        return state._replace(value=state.value + 0.1 * step.mean()), metrics


class Counting(Sampler):
    """It keeps its count in Python, where no checkpoint sees it."""

    def __init__(self):
        self.calls = itertools.count()

    def sample(self, state, replay, key, batch):
        return batch._replace(reward=batch.reward + next(self.calls))


@pytest.mark.parametrize(
    "algo",
    [
        Sampled(batch_size=8, n_step=2, prioritized=True, hindsight=1),
        fnrl.DQN(**SMALL, n_step=3, prioritized=True, hindsight=4, encoder="cnn"),
        *(
            pytest.param(kind(**SMALL, n_step=3, prioritized=True), marks=pytest.mark.slow)
            for kind in (fnrl.DDPG, fnrl.TD3, fnrl.SAC)
        ),
    ],
    ids=lambda algo: type(algo).__name__,
)
def test_the_contract_holds_with_samplers(algo):
    check_algorithm(algo, compile=False)


@pytest.mark.compiled
def test_the_contract_holds_compiled():
    check_algorithm(Sampled(batch_size=8, n_step=2, prioritized=True, hindsight=1))


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"n_step": 2, "forgets": "discount"}, "ignores a row's discount"),
        ({"prioritized": True, "forgets": "weight"}, "ignores a row's weight"),
        ({"sampler": Counting()}, "resuming differs"),
    ],
)
def test_a_planted_fault_is_named(settings, fault):
    with pytest.raises(AssertionError, match=fault):
        check_algorithm(Sampled(batch_size=8, **settings), compile=False)


@dataclass(frozen=True, kw_only=True)
class Careless(Toy):
    def init(self, key, observation_space, action_space):
        _ = action_space.high
        return super().init(key, observation_space, action_space)


def test_any_error_on_one_kind_of_action_leaves_the_other_to_check():
    algo = Careless(rule=lambda algo, state, batch: state.value + torch.rand(()))
    with (
        pytest.warns(RuntimeWarning, match="discrete actions are not checked.*AttributeError"),
        pytest.raises(AssertionError, match="torch's generator"),
    ):
        check_algorithm(algo, compile=False)


def test_an_error_on_every_space_is_raised():
    with pytest.raises(ZeroDivisionError):
        check_algorithm(fnrl.DQN(critic_network=lambda inputs, outputs: 1 / 0), compile=False)
