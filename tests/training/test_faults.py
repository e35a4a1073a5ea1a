"""A failed check stops a run, unless its member has diverged."""

import math
import re

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import fnrl
from fnrl.core.call import Masked
from fnrl.core.errors import FnrlError
from fnrl.engine.calls import make_call
from fnrl.engine.cuda import graphs
from fnrl.engine.faults import Fault, Ledger
from fnrl.envs.source import resolve
from fnrl.training.loop_state import NEVER
from fnrl.training.trainer import Trainer
from tests.engine.stand_in import Graph, graphed_call
from tests.experiment.runs import PPO, Point, same_tensors, train

WAYS = [
    pytest.param(False, id="eager"),
    pytest.param(True, id="kernel", marks=pytest.mark.compiled),
    pytest.param("inductor", marks=[pytest.mark.compiled, pytest.mark.inductor]),
]


class Countdown(fnrl.TensorEnv):
    """It divides by the steps that are left before `end`. The state is those, and a level."""

    observation_space = gym.spaces.Box(-math.inf, math.inf, (2,))
    action_space = gym.spaces.Discrete(2)
    max_steps = 50

    def __init__(self, end=1000):
        self.end = end

    def reset(self, key):
        return torch.full_like(key, self.end), fnrl.random.uniform(key, ())

    def observe(self, state):
        return torch.stack([state[0] / self.end, state[1]])

    def step(self, state, action, key):
        reward = 6 // state[0]
        return (state[0] - 1, state[1]), reward + action, False


DIVIDES = f"test_faults.py:{Countdown.step.__code__.co_firstlineno + 1}: an integer is divided by"


@pytest.fixture(
    params=[*WAYS, "graphed", pytest.param("cuda", marks=[pytest.mark.compiled, pytest.mark.gpu])]
)
def trainer(request, monkeypatch):
    way, device = request.param, "cuda" if request.param == "cuda" else "cpu"
    if way == "graphed":
        monkeypatch.setattr(graphs, "capture", Graph)
    call = graphed_call() if way == "graphed" else make_call(way == "cuda" or way, device)
    return Trainer([PPO] * 4, range(4), resolve(Countdown()), call, device)


def test_a_recorded_iteration_tells_an_error_from_divergence(trainer):
    trainer.advance(32)
    trainer.stop([0])
    trainer.advance(56)
    left = trainer.current.collectors[0].env.state[0]
    left[0], left[1, 0], left[2, 1] = 0, 2, 9
    trainer.state.critic.params.weights["0.weight"][1] = torch.nan

    with pytest.raises(Fault, match=f"{DIVIDES} zero. This was member 2, between steps 72 and 80"):
        trainer.advance(120)

    assert trainer.diverged_at.tolist() == [32, 64, 80, NEVER]
    if getattr(trainer.call, "recorder", None):
        assert all(work.repeated._recording for work in trainer._stages.values())


def by_itself(count):
    return count // count


@pytest.mark.parametrize("compile", WAYS[:2])
def test_a_phase_that_runs_for_a_masked_member_too_raises_nothing_for_it(compile):
    call, counts = make_call(compile), torch.tensor([0, 0, 0, 2])
    within = Masked(Masked(call, torch.tensor([0, 1, 1, 1]) > 0), torch.tensor([1, 0, 1, 1]) > 0)
    with pytest.raises(Fault, match="member 2"):
        within(by_itself, counts)
    with (ledger := Ledger(call)).open():
        within(by_itself, counts)
    assert (ledger.codes != 0).tolist() == [False, False, True, False]


def test_diverging_later_is_no_excuse():
    def spoil(state, key):
        return fnrl.tree_map(lambda x: x * torch.nan if x.is_floating_point() else x, state)

    algo = PPO.replace(intervention=spoil, intervene_every=96)
    trainer = Trainer([algo], [0], resolve(Countdown(40)), make_call(False))
    with pytest.raises(Fault, match="between steps 80 and 88"):
        trainer.advance(200)


def test_a_run_names_the_member_and_saves_nothing_from_after_the_error(monkeypatch):
    monkeypatch.setattr("fnrl.experiment.running.runner.CHECKPOINT_SECONDS", 0)
    with pytest.raises(FnrlError, match=f"{DIVIDES} zero. .*seed 3.*between steps 80 and 88"):
        train(PPO, Countdown(40), seeds=[3], steps=160, dir="run")
    (member,) = fnrl.load("run").members
    assert (member.steps, member.status) == (80, "stopped")


def test_an_error_in_an_evaluation_leaves_the_training_but_no_score():
    with pytest.raises(FnrlError, match=f"{DIVIDES} zero. .*seed 0.*in an evaluation at step 16"):
        train(PPO, Countdown(40), seeds=1, dir="run")
    (member,) = fnrl.load("run").members
    assert member.steps == 16 and member.status != "finished"


def test_a_later_evaluation_names_the_member_by_its_place_in_the_run():
    run = train({"a": PPO, "b": PPO.replace(hidden=(3,))}, Countdown(), seeds=1)
    object.__setattr__(run.members[0], "status", "diverged")  # so that only the second plays
    with pytest.raises(FnrlError, match=f"{DIVIDES} zero. This was member 1$"):
        run.evaluate(1, env=Countdown(40))


class Rounded(nn.Module):
    def forward(self, x):
        return x[:, 0].long()


def looked_up(inputs, outputs):
    """The call of the embedding has no line of the user's."""
    return nn.Sequential(Rounded(), nn.Embedding(5, outputs))


@pytest.mark.parametrize("compile", WAYS)
def test_an_embedding_does_not_train_on_another_row(compile):
    line = Rounded.forward.__code__.co_firstlineno + 1
    problem = f"test_faults.py:{line}: an index is out of range in embedding, which takes 0 to 4"
    with pytest.raises(FnrlError, match=re.escape(problem) + ".*between steps 0 and 8"):
        train(PPO.replace(critic_network=looked_up), lambda: Point(centre=9.0), compile=compile)


class Binned(nn.Module):
    """Its index is in range for as long as its values are finite."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = nn.Linear(inputs, 4), nn.Linear(4, outputs)
        self.table = nn.Embedding(3, outputs)

    def forward(self, x):
        y = self.second(self.first(x))
        return y + self.table((y[:, 0].sin() + 1).long())


@pytest.mark.parametrize("compile", WAYS)
def test_a_member_whose_index_comes_of_an_overflow_diverges_alone(compile):
    algo = PPO.replace(critic_network=Binned)
    options = {"seeds": 1, "steps": 48, "compile": compile}
    (alone,) = train(algo, grid={"lr": [1e-3]}, **options).members
    with pytest.warns(RuntimeWarning, match="1 of 2 members diverged"):
        calm, wild = train(algo, grid={"lr": [1e-3, 1e30]}, **options).members
    assert (calm.status, wild.status) == ("finished", "diverged")
    assert same_tensors(calm.params, alone.params) if compile is True else calm.score < 0


def likelihood(nets, batch, key):
    scale = nets.critic(batch.obs).exp()
    return -Normal(nets.critic(batch.obs), scale).log_prob(batch.reward).mean()


def rectified(nets, batch, key):
    scale = (nets.critic(batch.obs) - 100).relu()
    return -Normal(0.0, scale).log_prob(batch.reward).mean()


def test_a_distribution_stops_the_run_for_a_bad_scale_but_not_for_an_overflow():
    line = rectified.__code__.co_firstlineno + 2
    with pytest.raises(FnrlError, match=f"test_faults.py:{line}: Normal needs its scale"):
        train(PPO.replace(extra_loss=rectified))
    with pytest.warns(RuntimeWarning, match="3 of 6 members diverged"):
        train(PPO.replace(extra_loss=likelihood), grid={"lr": [1e-3, 1e30]}, seeds=3, steps=48)


def test_logits_with_a_mask_are_no_excuse():
    def loss(nets, batch, key):
        Categorical(logits=torch.stack([batch.reward, batch.reward - math.inf], -1))
        return rectified(nets, batch, key)

    with pytest.raises(FnrlError, match="Normal needs its scale"):
        train(PPO.replace(extra_loss=loss))


def test_built_in_phases_make_no_checks():
    trainer = Trainer([PPO], [0], resolve("CartPole-v1"), call := graphed_call())
    trainer.advance()
    assert not [record.name for record in call.compilations if "checks" in record.name]
