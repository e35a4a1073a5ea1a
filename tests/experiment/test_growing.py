"""A run gains variants, points and environments; and several runs read as one."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fnrl
from fnrl.cli.main import main
from tests.experiment.runs import PPO, ROOT, SAC, Point, same_tensors, train

LOOSE = PPO.replace(clip=0.4)
ENVS = {"near": Point, "far": partial(Point, 5.0)}


def files(directory):
    return {path: path.read_bytes() for path in Path(directory).glob("shards/*/*.safetensors")}


def by_identity(run):
    return {(m.variant, m.env, str(m.point), m.seed): m for m in run.members}


def assert_same_members(run, other):
    ours, theirs = by_identity(run), by_identity(other)
    assert ours.keys() == theirs.keys()
    for key, member in ours.items():
        assert same_tensors(member.params, theirs[key].params), key
        assert (member.score, member.status) == (theirs[key].score, theirs[key].status)


@pytest.mark.compiled
def test_a_grown_run_has_the_members_of_one_from_scratch_and_its_old_files():
    how = {"compile": True, "env": {"pole": "CartPole-v1"}}
    train({"a": PPO}, grid={"lr": [1e-3]}, dir="run", **how)
    before = files("run")
    how |= {"grid": {"lr": [1e-3, 1e-2]}, "env": how["env"] | {"again": "CartPole-v1"}}
    grown = train({"a": PPO, "b": LOOSE}, dir="run", **how)
    assert before.items() <= files("run").items()
    scratch = train({"a": PPO, "b": LOOSE}, **how)
    assert list(by_identity(grown)) == list(by_identity(scratch))
    assert_same_members(grown, scratch)


def own_loss(ratio, advantage):
    return -(ratio * advantage).mean()


def test_naming_fewer_leaves_the_rest_and_needs_none_of_their_code():
    train({"own": PPO.replace(policy_loss=own_loss)}, dir="run")
    before = files("run")
    run = train({"new": PPO}, dir="run", seeds=3)
    assert [m.variant for m in run.members] == ["own"] * 2 + ["new"] * 3
    assert before.items() <= files("run").items()


@pytest.mark.parametrize("algo", [PPO, SAC])
def test_one_variant_of_a_shared_shard_goes_on_alone_and_the_other_can_follow(algo):
    both = {"a": algo, "b": algo.replace(lr=0.01)}
    first = train(both, dir="run")
    kept, episodes = first.members[2].params, first.episodes().query("member >= 2")
    run = train({"a": algo}, dir="run", steps=32)
    assert [(m.steps, m.status) for m in run.members] == [(32, "finished")] * 2 + [
        (16, "finished")
    ] * 2
    assert same_tensors(run.members[2].params, kept)
    assert run.episodes().query("member >= 2").values.tolist() == episodes.values.tolist()
    with pytest.warns(UserWarning, match="Too few seeds"):
        assert run.compare("a", "b").obstacle.startswith("steps differ")
    whole, caught_up = train(both, steps=32), train(both, dir="run", steps=32)
    assert_same_members(caught_up, whole)
    assert caught_up.episodes().equals(whole.episodes())


def test_a_name_cannot_take_another_meaning():
    train({"a": PPO}, dir="run")
    with pytest.raises(fnrl.FnrlError, match=r"a.clip: 0.2 -> 0.4.*a new name"):
        train({"a": LOOSE}, dir="run")


def test_steps_may_differ_by_environment():
    run = train(env=ENVS, steps={"near": 8, "far": 24}, seeds=1)
    assert [(m.env, m.steps) for m in run.members] == [("near", 8), ("far", 24)]
    with pytest.raises(fnrl.FnrlError, match="no entry for the environment 'far'"):
        train(env=ENVS, steps={"near": 8})


def test_a_format_1_run_gains_a_variant():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    old, before = fnrl.load("run"), files("run")
    env = old.members[0].env
    run = train(
        {"new": PPO if env == "CartPole-v1" else SAC},
        env,
        dir="run",
        eval_every=old._shards[0][0].manifest.options.eval_every,
        compile=old._shards[0][0].manifest.options.compile,
    )
    assert before.items() <= files("run").items()
    assert [m.score for m in run.members[:-2]] == [m.score for m in old.members]
    assert [m.status for m in run.members[-2:]] == ["finished"] * 2


def test_directories_read_as_one_and_say_what_differs():
    a, b = train({"a": PPO}, ENVS, dir="a"), train({"b": LOOSE}, {"near": Point}, steps=24, dir="b")
    both = fnrl.load(["a", "b"])
    assert "steps differ (on near, 16 for a; 24 for b)" in both._repr_html_()
    assert "Environments differ: far lacks b." in both._repr_html_()
    assert [m.score for m in both.members] == [m.score for m in a.members + b.members]
    assert both.episodes()["member"].nunique() == 6
    np.testing.assert_array_equal(both.evaluate(2, env=ENVS)[4:], b.evaluate(2))


def test_equal_variants_pool_their_seeds_and_unequal_ones_stay_apart():
    train({"x": PPO}, dir="a")
    train({"x": PPO}, seeds=[1, 2], dir="b")
    train({"x": LOOSE}, dir="c")
    pooled, apart = fnrl.load(["a", "b"]), fnrl.load(["a", "c"])
    assert [m.seed for m in pooled.members] == [0, 1, 2] and "count once" in pooled._repr_html_()
    assert [m.variant for m in apart.members] == ["a/x", "a/x", "c/x", "c/x"]
    assert "x.clip: 0.2 -&gt; 0.4" in apart._repr_html_()


@pytest.mark.slow
def test_the_command_line_grows_resumes_and_reports(capsys):
    small = "hidden=[4] rollout_steps=4 batch_size=4 epochs=1 --no-preset --no-compile --quiet"
    first = f"train ppo CartPole-v1 schedule_steps=99 {small} --steps 16 --dir a"
    assert main(first.split()) == 0
    assert (
        main(
            first.replace("v1", "v1,Pendulum-v1")
            .replace("16", "CartPole-v1=16,Pendulum-v1=32")
            .split()
        )
        == 0
    )
    train({"own": PPO.replace(policy_loss=own_loss)}, "CartPole-v1", dir="a", seeds=1)
    train({"plain": PPO}, "CartPole-v1", dir="a", seeds=1)
    assert main(["resume", "a", "--seeds", "2", "--quiet"]) == 0
    assert "own is left as it is" in capsys.readouterr().err
    found = [(m.variant, m.steps) for m in fnrl.load("a").members]
    assert found == [("ppo", 16)] * 2 + [("ppo", 32)] * 2 + [("own", 16)] + [("plain", 16)] * 2
    train({"far": PPO}, "CartPole-v1", dir="b")
    assert main(["report", "a", "b"]) == 0
    assert "far" in Path("a/joint-report/summary.csv").read_text()
