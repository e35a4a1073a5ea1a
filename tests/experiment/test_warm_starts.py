import json
import re
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import fnrl
from fnrl.core.tree import named_leaves
from fnrl.experiment.store.checkpoints import Saver
from fnrl.training.trainer import Trainer
from tests.experiment.runs import PPO, SAC, Point, assert_same_run, same_tensors, stop_at, train
from tests.fixtures import every_algorithm

pytestmark = pytest.mark.filterwarnings("error:init")
NORMALISED = {"normalize_obs": True, "normalize_reward": True}
FRESH = (".adam.", "settings.", "updates", ".steps", ".discounted")


class Begun(Exception):
    pass


@pytest.fixture
def first_states(monkeypatch):
    """Gives each member's state as it is when the first iteration is about to run."""

    def advance(self, *_):
        raise Begun(named_leaves({"state": self.state}))

    def begin(*args, **options):
        with monkeypatch.context() as patch, pytest.raises(Begun) as caught:
            patch.setattr(Trainer, "advance", advance)
            train(*args, **options)
        [state] = caught.value.args
        return [{n: x[i] for n, x in state.items()} for i in range(len(state["state.settings.lr"]))]

    return begin


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return train(seeds=[1, 0, 2], dir=tmp_path_factory.mktemp("parent"))


@pytest.fixture(scope="module")
def soft_parent():
    return train(SAC.replace(**NORMALISED))


def assert_inherited(state, member, cold):
    """What was learned is the parent's, and the rest is as in the `cold` start."""
    old = member._tensors()
    fresh = {name for name in state if any(word in name for word in FRESH)}
    # A model of an earlier format did not standardise its targets.
    fresh |= {name for name in state.keys() - old.keys() if re.search(r"model\.\w*targets", name)}
    expected = {name: (cold if name in fresh else old)[name] for name in state}
    assert same_tensors(state, {name: x.to(state[name].dtype) for name, x in expected.items()})
    assert not same_tensors(state, cold)


def still(init, algo=PPO, **options):
    """The members of a run whose weights never move."""
    return train(algo.replace(lr=0), init=init, steps=8, **options).members


def test_all_that_was_learned_goes_into_new_settings_and_another_environment(
    soft_parent, first_states
):
    algo = SAC.replace(**NORMALISED, num_envs=3, gamma=0.5)
    options = {"seeds": [1, 0], "env_kwargs": {"centre": 2.0}}

    states, cold = (first_states(algo, init=init, **options) for init in (soft_parent, None))

    assert states[0]["state.temperature.params"] != cold[0]["state.temperature.params"]
    assert states[0]["state.experience.moments.obs.rows"] == 16
    for state, member, own in zip(states, soft_parent.members[::-1], cold, strict=True):
        assert_inherited(state, member, own)


@pytest.mark.slow
@pytest.mark.parametrize("name", every_algorithm.ALGORITHMS)
def test_every_algorithm_starts_from_a_parent_of_format_1(name, first_states):
    with zipfile.ZipFile(every_algorithm.files(format=1)[0]) as runs:
        runs.extractall(members=[path for path in runs.namelist() if path.startswith(name + ".")])
    member, (algo, env) = fnrl.load(f"{name}.tensor").members[-1], every_algorithm.ALGORITHMS[name]
    algo = algo.replace(lr_schedule="constant") if name == "trpo-lbfgs" else algo  # it has no lr

    [state], [cold] = (first_states(algo, env, init=init, seeds=[9]) for init in (member, None))

    assert_inherited(state, member, cold)


def test_a_float32_parent_starts_a_float64_run(parent, float64):
    [child] = still(parent, seeds=1)

    expected = {name: x.double() for name, x in parent.members[1].params.items()}
    assert same_tensors(child.params, expected)


def test_one_member_starts_every_seed_and_is_recorded(parent):
    still(parent.members[2], dir="run", seeds=[5, 6])

    record = {"variant": "ppo", "env": "Point", "point": {}, "seed": 2, "steps": 16}
    for child in fnrl.load("run").members:
        assert same_tensors(child.params, parent.members[2].params)
        assert child.parent == record | {"dir": str(parent.dir)}
    assert parent.members[0].parent is None


def test_a_sweep_is_matched_where_its_members_differ_or_refused():
    grid = {"clip": [0.1, 0.2]}
    old = train({"a": PPO, "b": PPO.replace(lr=0.1)}, grid=grid, steps=8)
    frozen = PPO.replace(lr=0)

    run = train({"b": frozen}, grid={"clip": [0.2, 0.1], "gamma": [0.5]}, init=old, steps=8)

    for child, index in zip(run.members, [6, 7, 4, 5], strict=True):
        assert same_tensors(child.params, old.members[index].params)
    assert run.members[0].parent["dir"] is None
    with pytest.raises(fnrl.FnrlError, match=r"none has the same variant.*members\[0:2\]"):
        train(frozen, grid=grid, init=old)
    with pytest.raises(fnrl.FnrlError, match="none has the same grid value of clip"):
        train({"a": frozen}, init=old)
    with pytest.raises(fnrl.FnrlError, match="more than one fits"):
        train(init=old.members[:2] * 2)
    assert same_tensors(still(old.members[2:4])[1].params, old.members[3].params)


def two_layers(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 3), nn.Tanh(), nn.Linear(3, outputs))


class Shifted(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("steps", torch.randn(outputs))
        self.adam = nn.Linear(outputs, outputs)

    def forward(self, x):
        return self.adam(super().forward(x)) + self.steps


def test_a_users_network_keeps_its_weights_and_buffers_whatever_their_names():
    algo = PPO.replace(actor_network=Shifted)
    train(algo, dir="old", seeds=1, steps=8)

    [child] = still("old:0", algo, seeds=[7])

    assert "actor.module.steps" in child.params
    assert same_tensors(child.params, fnrl.load("old").members[0].params)


def with_batch_norm(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 3), nn.BatchNorm1d(3), nn.Linear(3, outputs))


def small_prediction(nets, batch, key):
    return nets.extra(batch.obs).square().mean()


def test_parts_come_and_go_with_a_warning_and_the_optimiser_may_change(first_states):
    plain = SAC.replace(critic_network=with_batch_norm)
    full = plain.replace(extra_loss=small_prediction, extra_network=two_layers, critics=3)
    [old] = train(full, seeds=1, steps=8).members
    other = full.replace(optimizer="rmsprop")

    [state], [cold] = (first_states(other, init=init, seeds=[4]) for init in (old, None))
    with pytest.warns(RuntimeWarning, match="parent's critics.2, extra, targets.2 is left behind"):
        [smaller] = train(plain, init=old, seeds=1, steps=4).members
    with pytest.warns(RuntimeWarning, match="parent has no critics.2, extra, targets.2, so"):
        first_states(full, init=smaller)

    assert old.params["critics.0.module.1.running_mean"].any()
    assert_inherited(state, old, cold)


class Wider(Point):
    action_space = gym.spaces.Box(np.float32([0, -3]), np.float32([20, -1]))


@pytest.mark.parametrize(
    ("algo", "env", "message"),
    [
        (
            PPO.replace(hidden=(5,)),
            Point,
            r"actor.0.bias has the shape \[4\] in the parent and \[5\]",
        ),
        (PPO.replace(hidden=(4, 2)), Point, "actor.2.bias is not in the parent; use the parent's"),
        (PPO.replace(critic_network=two_layers), Point, "critic.0.bias is in the parent but not"),
        (PPO.replace(normalize_obs=True), Point, "moments.obs.mean is not in.*normalize_obs=False"),
        (PPO, "Pendulum-v1", r"actor.0.weight has the shape.*since the observation_space is Box"),
        (PPO, Wider, r"the action_space is Box.*10\..* in the parent and Box.*20\."),
        (SAC, Point, "actor.log_std is in the parent but not here"),
    ],
)
def test_a_mismatch_is_named_before_anything_is_stored(parent, algo, env, message):
    with pytest.raises(fnrl.FnrlError, match=f"cannot start from ppo on Point, seed .*{message}"):
        train(algo, env, init=parent, dir="run", compile=True)

    assert not list(Path("run").glob("*.*"))


def test_a_normaliser_or_a_temperature_that_would_be_misread_is_refused(soft_parent):
    with pytest.raises(fnrl.FnrlError, match=r"in the parent but not here.*normalize_obs=True"):
        train(SAC, init=soft_parent)
    with pytest.raises(fnrl.FnrlError, match="temperature has the log form in the parent"):
        train(SAC.replace(**NORMALISED, alpha_form="raw"), init=soft_parent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"philosophers": 2}, "the parent has no philosophers.queue, so that starts afresh"),
        ({"normalize_reward": True}, "the parent has no experience.moments.return.mean, "),
        ({"activation": "relu"}, r"compute something else \(activation: 'tanh' -> 'relu'\)"),
        ({"log_std_init": -1}, "log_std_init has no effect, since actor.log_std starts from"),
    ],
)
def test_what_is_not_inherited_gets_a_warning(parent, first_states, settings, message):
    with pytest.warns(RuntimeWarning, match=message):
        [state] = first_states(PPO.replace(**settings), init=parent, seeds=[1])

    name = "state.actor.params.weights.log_std"
    assert torch.equal(state[name], parent.members[0]._tensors()[name])


def test_a_fixed_temperature_is_the_new_one(soft_parent, first_states):
    algo = SAC.replace(**NORMALISED, alpha=0.25)

    with pytest.warns(RuntimeWarning) as caught:
        states = first_states(algo, init=soft_parent, seeds=1, grid={"alpha_lr": [0, 0.1]})

    learned = soft_parent.members[0]._tensors()["state.temperature.params"]
    assert [s["state.temperature.params"] for s in states] == [torch.tensor(0.25).log(), learned]
    assert "the parent's temperature is left behind" in str(caught[0].message)


def test_a_parent_that_is_missing_diverged_or_untrained_is_refused(parent):
    with pytest.warns(RuntimeWarning, match="diverged"):
        diverged = train(PPO.replace(lr=1e30), seeds=1)
    shutil.copytree(parent.dir, "untrained", ignore=shutil.ignore_patterns("shards"))

    for init, seeds, message in [
        (parent, 4, r"no member with seed 3; choose seeds among its own, \[0, 1, 2\]"),
        (diverged, 1, "seed 0 diverged"),
        ("untrained", 1, "has not trained yet"),
        ("nowhere:best", 1, "no such directory"),
        (f"{parent.dir}:3", 1, "a number from 0 to 2"),
        (parent.members[0].params, 1, "init must be a Member"),
        ([], 1, "init must be a Member"),
    ]:
        with pytest.raises(fnrl.FnrlError, match=message):
            train(init=init, seeds=seeds)


def test_a_child_resumes_grows_and_replays_without_its_parent():
    old = train(SAC, dir="old", steps=8)
    train(SAC, init=old, dir="unbroken", steps=24)
    train(SAC, init=old, dir="run", callback=stop_at(4))
    shutil.rmtree("old")

    train(SAC, init=old, dir="run")
    member = train(SAC, dir="run", steps=24).members[1]

    assert_same_run("run", "unbroken")
    assert same_tensors(member.replay().params, member.params)
    assert same_tensors(member.replay(compile=False).params, member.params)


@pytest.mark.slow
def test_only_the_same_parent_continues_a_run(parent):
    shutil.copytree(parent.dir, "old")
    train(init="old", dir="run", steps=8)
    before = Path("run/run.json").read_text()

    for init in (parent.members[1], train(PPO.replace(lr=0.1), steps=8)):
        with pytest.raises(fnrl.FnrlError, match=r"began from another init.*leave out init"):
            train(init=init, dir="run")
    with pytest.raises(fnrl.FnrlError, match="began without init"):
        train(init=parent, dir="old", seeds=3)
    with pytest.raises(fnrl.FnrlError, match="itself; choose another dir"):
        train(init="run", dir="run")
    assert Path("run/run.json").read_text() == before

    train(init=parent, dir="run", steps=8)  # the same weights, elsewhere
    further = train(dir="old", seeds=3, steps=24)
    with pytest.warns(RuntimeWarning, match="has trained further"):
        run = train(init=further, dir="run", seeds=3, steps=8)
    assert [member.parent["steps"] for member in run.members] == [16, 16, 24]


@pytest.mark.slow
def test_new_seeds_need_a_run_again_but_not_a_member(parent):
    still(parent, dir="by seed")
    still(parent.members[0], dir="one")

    with pytest.raises(fnrl.FnrlError, match="seed 2 is new; pass that run again"):
        still(None, dir="by seed", seeds=3)
    by_seed, one = still(parent, dir="by seed", seeds=3), still(None, dir="one", seeds=3)

    assert same_tensors(by_seed[2].params, parent.members[2].params)
    assert same_tensors(one[2].params, parent.members[0].params)


def test_a_run_that_ended_before_its_first_checkpoint_keeps_its_parents(parent, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", lambda *_: 1 / 0)
        for init in (parent.members[2], parent):  # the second replaces the first
            with pytest.raises(ZeroDivisionError):
                still(init, dir="run")
    [copy] = Path("run").glob("parents-*")
    copy.rename("away")
    with pytest.raises(fnrl.FnrlError, match="is missing, and members start from it"):
        still(None, dir="run")
    Path("away").rename(copy)

    assert same_tensors(still(None, dir="run")[0].params, parent.members[1].params)


def test_a_copy_without_its_manifest_does_not_block_the_directory(parent):
    Path("run").mkdir()
    Path("run/parents-0123.safetensors.partial").touch()

    still(parent, dir="run")

    [entry, _] = json.loads(Path("run/run.json").read_text())["parents"]
    assert [path.name for path in Path("run").glob("parents-*")] == [entry["file"]]


def test_a_shard_that_is_split_keeps_each_members_parent(parent, monkeypatch):
    advance = Trainer.advance

    def narrow(self, *limits):
        if len(self.diverged_at) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        advance(self, *limits)

    monkeypatch.setattr(Trainer, "advance", narrow)

    with pytest.warns(RuntimeWarning, match="ran out of memory"):
        children = still(parent, seeds=[1, 0, 2])

    for child, member in zip(children, parent.members, strict=True):
        assert same_tensors(child.params, member.params)


@pytest.mark.slow
def test_workers_start_from_the_parents(parent):
    for child, member in zip(still(parent, seeds=[1, 0], workers=2), parent.members, strict=False):
        assert same_tensors(child.params, member.params)


@pytest.mark.compiled
def test_a_compiled_warm_start_agrees_with_an_eager_one_and_replays(parent):
    compiled, eager = (train(init=parent, compile=mode).members[1] for mode in (True, False))

    torch.testing.assert_close(compiled.params, eager.params)
    assert same_tensors(compiled.replay().params, compiled.params)
