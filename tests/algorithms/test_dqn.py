import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn
from torch.nn.functional import huber_loss, smooth_l1_loss

from fnrl import DQN, FnrlError, ensemble, random, stack
from fnrl.core.tree import tree_map
from fnrl.optim.learner import Learner
from tests.algorithms.off_policy_support import (
    assert_same,
    constant,
    critic_target,
    first_state,
    rows,
    updated,
)


def with_values(algo, online, target):
    state = first_state(algo, Discrete(3))
    critic = Learner.of(constant(state.critic.params, *online))
    return state._replace(critic=critic, target=constant(state.target, *target))


def after(state, steps):
    return state._replace(experience=state.experience._replace(steps=torch.tensor(steps)))


@pytest.mark.parametrize(("double", "bootstrapped"), [(False, 5.5), (True, 2.8)])
def test_the_target_network_values_its_own_best_action_or_that_of_the_q_network(
    double, bootstrapped
):
    algo = DQN(hidden=(4,), gamma=0.9, double=double)
    state = with_values(algo, online=[0.0, 9.0, 1.0], target=[5.0, 2.0, -1.0])
    batch = rows(3, discrete=True)._replace(
        reward=torch.ones(3),
        terminated=torch.tensor([False, False, True]),
        truncated=torch.tensor([False, True, True]),
    )
    assert critic_target(algo, state, batch).tolist() == pytest.approx([bootstrapped] * 2 + [1])


def test_a_hard_target_is_copied_on_the_first_update_and_at_each_interval():
    algo = DQN(hidden=(4,), target_interval=3)
    states = [first_state(algo, Discrete(3))]
    for _ in range(4):
        states.append(updated(algo, states[-1], rows(8, discrete=True))[0])
    for update, copied_at in enumerate([1, 1, 1, 4], 1):
        assert_same(states[update].target, states[copied_at].critic.params)


def test_a_soft_target_moves_by_tau():
    algo = DQN(hidden=(4,), target_interval=1, tau=0.25, lr=0)
    state = with_values(algo, online=[4.0, 8.0, 0.0], target=[0.0, 4.0, 4.0])
    state, _ = updated(algo, state, rows(8, discrete=True))
    assert state.target(torch.zeros(3)).tolist() == [1, 5, 3]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
@pytest.mark.parametrize("loss", [smooth_l1_loss, huber_loss])
def test_the_losses_of_torch_work_as_they_are(loss, compile):
    algo = DQN(hidden=(4,), gamma=0, critic_loss=loss)
    state = with_values(algo, online=[3.0, 0.5, 0.0], target=[0.0] * 3)
    batch = rows(2)._replace(action=torch.tensor([0, 1]), reward=torch.zeros(2))
    _, metrics = ensemble(algo, compile=compile)(*stack([(state, batch, random.key(0))]))
    assert metrics["critic_loss"].item() == pytest.approx((2.5 + 0.125) / 2)
    assert metrics["critic_grad_norm"].item() == pytest.approx((0.5**2 + 0.25**2) ** 0.5)


@pytest.mark.parametrize(("steps", "epsilon"), [(99, 1), (100, 0.7), (200, 0.5), (900, 0.1)])
def test_actions_are_uniform_during_warm_up_and_then_follow_the_schedule(steps, epsilon):
    schedule = {"epsilon_start": 0.9, "epsilon_end": 0.1, "epsilon_fraction": 0.4}
    algo = DQN(hidden=(4,), num_envs=10_000, schedule_steps=1000, **schedule)
    state = after(with_values(algo, online=[0.0, 0.0, 1.0], target=[1.0, 0.0, 0.0]), steps)
    action, _, _ = algo.act(state, (), torch.zeros(10_000, 3), algo.act_noise(state, random.key(0)))
    shares = [epsilon / 3, epsilon / 3, 1 - 2 * epsilon / 3]
    assert (action.bincount() / 10_000).tolist() == pytest.approx(shares, abs=0.015)


def test_the_q_network_is_the_critic_network():
    state = first_state(DQN(critic_network=nn.Linear), Discrete(5))
    shapes = tree_map(lambda x: [*x.shape], state.critic.params.weights)
    assert shapes == {"module.weight": [5, 3], "module.bias": [5]}


def test_continuous_actions_are_refused():
    with pytest.raises(FnrlError, match="DQN needs Discrete actions"):
        first_state(DQN())
