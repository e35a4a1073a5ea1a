from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import fnrl
from fnrl import FnrlError, MultiStage, Transition, random
from fnrl.algorithms.presets import find_preset
from fnrl.core.tree import Static, take
from fnrl.envs.source import resolve
from fnrl.envs.tensor.env import TensorBatch
from fnrl.optim.learner import Learner
from tests.algorithms.off_policy_support import (
    constant,
    critic_target,
    iterated,
    stored,
    trainer_for,
)

BOX, CHOICE = Box(-1, 1, (1,)), Discrete(2)
BOTH = Dict(push=BOX, pick=CHOICE)
STAGE_LAST = Dict(position=BOX, stage=Discrete(3))


def observed(*stages):
    return torch.cat([torch.zeros(len(stages), 1), torch.eye(3)[list(stages)]], -1)


def with_values(algo, *values):
    """A DQN state whose Q networks and targets give `values[k]` in stage k."""
    state = algo.init(random.key(0), STAGE_LAST, CHOICE)
    units = (
        unit._replace(
            critic=Learner.of(constant(unit.target, *q)), target=constant(unit.target, *q)
        )
        for unit, q in zip(state.units, values, strict=True)
    )
    return state._replace(units=tuple(units))


@pytest.mark.parametrize(
    ("stage", "next_stage", "flag", "target"),
    [
        (0, 0, None, 1 + 0.5 * 10),
        (0, 1, None, 1 + 0.5 * 20),
        (0, 1, "truncated", 1 + 0.5 * 20),
        (0, 2, None, 1 + 0.5 * 40),
        (0, 0, "terminated", 1),
        (0, 1, "terminated", 1),
        (2, 0, None, 1),
    ],
)
def test_a_step_bootstraps_from_the_stage_that_it_reaches(stage, next_stage, flag, target):
    algo = MultiStage(hidden=(4,), gamma=0.5)
    state = with_values(algo, [10.0, 0.0], [0.0, 20.0], [40.0, 0.0])
    flags = (torch.tensor([flag == name]) for name in ("terminated", "truncated"))
    rows = Transition(
        observed(stage), torch.tensor([0]), torch.ones(1), observed(next_stage), *flags, {}
    )
    unit_algo, unit = algo._units(state)[stage]
    rows = algo._hand_over(state, Static(stage), rows, algo.update_noise(state, random.key(0)))
    assert critic_target(unit_algo, unit, rows) == target


def test_the_unit_of_the_current_stage_acts_and_greedy_never_explores():
    algo = MultiStage(hidden=(4,), num_envs=30, epsilon_start=0, learning_starts=0)
    state, obs = with_values(algo, [1.0, 0.0], [0.0, 1.0], [1.0, 0.0]), observed(*[0, 1, 2] * 10)
    action, _, _ = algo.act(state, algo.new_carry(state), obs, algo.act_noise(state, random.key(0)))
    assert action.tolist() == [0, 1, 0] * 10
    exploring = algo.replace(epsilon_start=1, learning_starts=100)
    state = with_values(exploring, [1.0, 0.0], [0.0, 1.0], [1.0, 0.0])
    assert exploring.greedy(state, obs).tolist() == [0, 1, 0] * 10


def test_units_start_apart_and_take_their_own_tau():
    algo = MultiStage(kinds=["DDPG", "dqn", "ddpg"], tau=0.25, dqn_tau=0.5)
    units = [unit for _, unit in algo._units(algo.init(random.key(0), STAGE_LAST, BOTH))]
    assert [unit.settings["tau"] for unit in units] == [0.25, 0.5, 0.25]
    assert units[0].actor(torch.ones(1)) != units[2].actor(torch.ones(1))


class PushThenPick(gym.Env):
    """Two steps of stage 0, which takes the Box, then one of stage 1, which takes the Discrete."""

    observation_space, action_space = Dict(position=BOX, stage=Discrete(2)), BOTH

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = action["pick"] if self.steps == 2 else action["push"][0]
        self.steps += 1
        return self.observation(), float(reward), self.steps == 3, False, {}

    def observation(self):
        return {"position": np.float32([self.steps / 4]), "stage": int(self.steps >= 2)}


def test_rows_go_to_the_stage_they_began_in_and_a_unit_waits_for_one_batch():
    algo = MultiStage(
        kinds=("ddpg", "dqn"),
        hidden=(4,),
        batch_size=3,
        buffer_size=9,
        train_freq=3,
        learning_starts=0,
    )
    trainer = iterated(trainer_for(algo, PushThenPick), 3)
    pushes, picks = stored(trainer, buffer="stage0"), stored(trainer, buffer="stage1")
    assert pushes.obs[:, 0].tolist() == [0, 0.25] * 3
    assert picks.obs[:, 0].tolist() == [0.5] * 3
    torch.testing.assert_close(pushes.reward, pushes.action["push"][:, 0])
    assert picks.reward.tolist() == picks.action["pick"].tolist()
    ddpg, dqn = trainer.state.units
    assert (ddpg.critics[0].adam.steps, dqn.critic.adam.steps) == (2, 1)


def test_a_sweep_of_a_keyword_of_the_critics_loss_reaches_every_unit():
    def scaled(q, target, *, weight=1.0):
        plain = (q - target).square().mean()
        return weight * plain, {"plain": plain}

    small = {"hidden": (4,), "batch_size": 2, "buffer_size": 9, "learning_starts": 0}
    algo = MultiStage(kinds=("ddpg", "dqn"), critic_loss=scaled, train_freq=3, **small)
    how = {"steps": 9, "compile": False, "progress": False}
    run = fnrl.train(algo, PushThenPick, grid={"weight": [0.5, 3.0]}, **how)
    last = run.dataframe().groupby("member").last()
    for stage in ("stage0", "stage1"):
        factors = last[f"{stage}_critic_loss"] / last[f"{stage}_plain"]
        assert factors.tolist() == pytest.approx([0.5, 3.0])


@pytest.mark.parametrize(
    ("settings", "observations", "actions", "message"),
    [
        ({}, BOX, BOX, r"needs an observation space Dict\(stage"),
        ({}, Dict(stage=Discrete(2)), BOX, "only the stage"),
        ({}, Dict(stage=Discrete(33), state=BOX), BOX, "up to 32 stages"),
        ({}, STAGE_LAST, BOTH, "giving kinds 3 entries"),
        ({}, STAGE_LAST, Dict(a=BOX, b=BOX), "one Box and one Discrete"),
        ({"kinds": "dqn"}, STAGE_LAST, CHOICE, "kinds must be a list"),
        ({"kinds": ["dqn"]}, STAGE_LAST, CHOICE, "1 entries but the environment has 3"),
        ({"kinds": ["dqn", "ddpg", "dqn"]}, STAGE_LAST, CHOICE, "do not suit the actions"),
        ({"buffer_size": 100}, STAGE_LAST, BOX, "raise buffer_size"),
    ],
)
def test_refusals(settings, observations, actions, message):
    with pytest.raises(FnrlError, match=message):
        MultiStage(**settings).init(random.key(0), observations, actions)


@dataclass(frozen=True, kw_only=True)
class WithoutHandOver(MultiStage):
    def _hand_over(self, state, stage, rows, noise):
        return super()._hand_over(state, stage, rows, noise)._replace(reward=rows.reward)


def discounted_return(algo, state, env):
    """The greedy policy's mean return, from starts that cover the task's evenly."""
    envs = TensorBatch(env, 100)
    now = envs.start(random.key(0))
    if isinstance(env.action_space, Box):
        start = now.state | {"state": torch.linspace(-0.99, 0.99, 100)[:, None]}
        now = now._replace(state=start, obs=torch.cat([now.obs[:, :-1], start["state"]], -1))
    total, weight = torch.zeros(100), torch.ones(100)
    for _ in range(8):
        now, outcome = envs.step(now, algo.greedy(state, now.obs))
        total += weight * outcome.reward
        weight *= 0.9 * ~outcome.terminated
    return total.mean().item()


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("cls", [MultiStage, WithoutHandOver])
@pytest.mark.parametrize(
    ("task", "optimum", "selfish"),
    [("fnrl/StagedCorridor-v0", 0.729, 0.5593), ("fnrl/StagedPoint-v0", -0.072776, -0.135)],
)
def test_the_optimum_is_reached_only_with_the_hand_over(task, optimum, selfish, cls):
    tuned, steps = find_preset("multistage", task)
    algo = cls(**tuned.settings() | {"schedule_steps": steps})
    trainer = trainer_for(algo, task, seeds=range(3), compile=True)
    while trainer.steps < steps:
        trainer.advance()
    for member in range(3):
        score = discounted_return(algo, take(trainer.state, member), resolve(task).tensor)
        assert (score == pytest.approx(optimum, rel=0.05)) == (cls is MultiStage)
        assert cls is MultiStage or score == pytest.approx(selfish, rel=0.1)
