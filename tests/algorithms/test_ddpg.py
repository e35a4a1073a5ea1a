"""DDPG, and what TD3 adds to it."""

import pytest
import torch
from gymnasium.spaces import Discrete
from hypothesis import given

import fnrl
from fnrl import DDPG, TD3, FnrlError, ensemble, random, stack
from fnrl.core.tree import take, tree_map
from fnrl.envs.source import resolve
from fnrl.testing.examples import example_inputs
from fnrl.testing.strategies import batches
from tests.algorithms.off_policy_support import (
    Still,
    assert_same,
    constant,
    critic_target,
    first_state,
    iterated,
    rows,
    stored,
    trainer_for,
    updated,
)

SMALL = {"hidden": (4,), "batch_size": 4}


@pytest.mark.parametrize("cls", [DDPG, TD3])
def test_truncation_bootstraps_and_termination_does_not(cls):
    algo = cls(**SMALL, gamma=0.9)
    state = first_state(algo)
    state = state._replace(targets=tuple(map(constant, state.targets, [5.0, 7.0])))
    batch = rows(4)._replace(
        reward=torch.ones(4),
        terminated=torch.tensor([False, False, True, True]),
        truncated=torch.tensor([False, True, False, True]),
    )
    target = critic_target(algo, state, batch)
    torch.testing.assert_close(target, torch.tensor([5.5, 5.5, 1.0, 1.0]))


@given(batches())
def test_the_twin_target_is_at_most_either_single_one(batch):
    algo = TD3(hidden=(4,), batch_size=len(batch.reward))
    state = tree_map(lambda x: x.double() if x.is_floating_point() else x, first_state(algo))

    def target(targets):
        return critic_target(algo, state._replace(targets=targets), batch)

    for single in state.targets:
        assert (target(state.targets) <= target((single, single))).all()


@pytest.mark.parametrize("cls", [DDPG, TD3, fnrl.SAC, fnrl.SACV])
def test_the_target_has_no_gradient_even_through_an_encoder(cls):
    def target_alone(q, target):
        return 0 * q.sum() + target.sum()

    algo = cls(**SMALL, critic_loss=target_alone, encoder=lambda space: torch.nn.Linear(3, 2))
    _, metrics = updated(algo, first_state(algo), rows(4))
    assert metrics["critic_grad_norm"].max() < 1e-12 and metrics["encoder_grad_norm"] < 1e-12


def test_the_delay_counts_across_rounds_of_one_update():
    algo = TD3(**SMALL, learning_starts=0, policy_delay=3, buffer_size=10)
    state = iterated(trainer_for(algo, Still()), 5).state
    assert (state.critics[0].adam.steps, state.actor.adam.steps) == (5, 2)


def test_each_member_delays_by_its_own_count():
    algo, batch = TD3(**SMALL), rows(4)
    fresh = first_state(algo)
    noise = algo.update_noise(fresh, random.key(0))
    ahead, _ = algo.update(fresh, batch, noise)
    state, metrics = ensemble(algo, compile=False)(
        *stack([(s, batch, noise) for s in (fresh, ahead)])
    )
    assert metrics["actor_loss"].isnan().tolist() == [False, True]
    assert state.actor.adam.steps.tolist() == [1, 1]
    for name in "actor", "actor_target", "targets":
        assert_same(getattr(take(state, 1), name), getattr(ahead, name))


def test_replay_is_normalised_with_the_statistics_of_the_update():
    algo, batch = DDPG(**SMALL, normalize_obs=True, normalize_reward=True), rows(4)
    rollout = rows(16, 1)
    state, _ = algo.observe(first_state(algo), rollout._replace(obs=5 * rollout.obs + 2))
    plain = DDPG(**SMALL)
    expected, _ = updated(plain, first_state(plain), state.experience.normalize(batch))
    moved, _ = updated(algo, state, batch)
    assert_same((moved.actor, moved.critics), (expected.actor, expected.critics))


@pytest.mark.parametrize(("steps", "expected"), [(9, [0.7, -1.0]), (10, [0.2, -0.4])])
def test_noise_is_added_to_uniform_actions_and_then_to_the_actor(steps, expected):
    algo = DDPG(**SMALL, learning_starts=10, exploration_noise=0.2)
    state = first_state(algo)
    state = state._replace(
        actor=state.actor._replace(params=constant(state.actor.params, 0.0, 0.0)),
        experience=state.experience._replace(steps=torch.tensor(steps)),
    )
    noise = torch.tensor([[1.0, -2.0]]), torch.tensor([[0.5, -0.9]])
    action, _, _ = algo.act(state, (), torch.ones(1, 3), noise)
    torch.testing.assert_close(action, torch.tensor([expected]))


def test_ornstein_uhlenbeck_noise_builds_up_within_an_episode_and_then_restarts():
    algo = DDPG(
        **SMALL,
        exploration="ou",
        exploration_noise=0.02,
        ou_theta=0,
        ou_dt=1,
        num_envs=500,
        train_freq=8,
        gradient_steps=0,
        learning_starts=0,
        buffer_size=4000,
    )
    action = stored(iterated(trainer_for(algo, Still(max_steps=4)), 1)).action
    variance = action.reshape(8, 500, 2).var(1).mean(1) / 0.02**2
    assert variance.tolist() == pytest.approx([1, 2, 3, 4, 1, 2, 3, 4], rel=0.15)


def test_discrete_actions_are_refused():
    with pytest.raises(FnrlError, match="TD3 needs continuous"):
        first_state(TD3(), Discrete(2))


@pytest.mark.parametrize("base", [fnrl.DDPG, fnrl.TD3])
def test_the_policy_delay_holds_with_a_critic_step_of_the_users(base):
    class Own(base):
        def critic_step(self, state, batch, noise):
            grads = tree_map(torch.ones_like, state.critics[0].params)
            first, _ = state.critics[0].step(grads, state.settings["lr"], None)
            return state._replace(critics=(first, *state.critics[1:])), {}

    algo = Own(hidden=(4,), batch_size=4, policy_delay=3)
    [(state, batch, noise)] = example_inputs(algo, resolve("Pendulum-v1"), 1)

    for _ in range(9):
        state, _ = algo.update(state, batch, noise)

    assert state.actor.adam.steps == 3
