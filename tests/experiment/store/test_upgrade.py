"""Runs of format 2 whose scores, secrets or code format 3 treats otherwise."""

import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import fnrl
from tests.experiment.runs import same_tensors
from tests.fixtures import other_meanings, other_scales, plain_tensors, subclasses, training_signals
from tests.fixtures.training_signals import (
    PPO,
    SECRET,
    Pays,
    normalized,
    scaled_together,
    train,
    tune,
)

pytestmark = pytest.mark.filterwarnings("ignore:this run began elsewhere")


@pytest.fixture(autouse=True)
def _unpacked():
    with zipfile.ZipFile(training_signals.ARCHIVE) as runs:
        runs.extractall()


def scores(run):
    return run.scores().groupby("variant")["score"].agg(list).to_dict()


def contents(directory):
    return {path.read_bytes() for path in Path(directory).rglob("*.safetensors")}


def test_an_old_run_opens_with_what_it_stored():
    run = fnrl.load("clipped")

    assert scores(run) == {"ppo": [3, 3], "own": [3, 3]}
    assert set(run.episodes()["return"]) == {3}


def test_members_that_were_scored_by_a_training_signal_are_scored_again_as_the_run_grows():
    before = contents("clipped")

    run = train("clipped", "clipped", seeds=3)

    assert scores(run) == {"ppo": [15] * 3, "own": [15] * 3}
    assert set(run.episodes()["return"]) == set(run.dataframe()["eval_return"].dropna()) == {15}
    assert before <= contents("clipped")


@pytest.mark.parametrize("name", ["clipped", "scaled", "lives"])
def test_an_extended_run_logs_only_the_tasks_returns(name):
    run = train(name, name, steps=40)

    assert set(run.scores()["score"]) == set(run.episodes()["return"]) == {15}
    assert run.episodes()["step"].min() > 16


def test_a_variant_that_the_call_leaves_out_is_scored_again_too():
    before = fnrl.load("clipped").members[2].params

    run = train("clipped", "clipped", {"new": PPO.replace(clip=0.1)})

    assert scores(run) == {"ppo": [15, 15], "own": [15, 15], "new": [15, 15]}
    assert same_tensors(run.members[2].params, before)
    with pytest.raises(fnrl.FnrlError, match="needs policy_loss=own_loss"):
        run.members[2].replay()


def test_a_score_from_an_episode_that_was_cut_is_taken_again(monkeypatch):
    monkeypatch.setattr("fnrl.training.evaluation.EVAL_MAX_STEPS", 10)  # to end soon
    assert fnrl.load("long").members[0].score == 5 * 20_000

    assert math.isnan(train("long", "long").members[0].score)


def test_old_and_new_directories_pool_only_scores_of_one_kind():
    train("clipped", "new", seeds=[2, 3])
    train("plain", "new-plain", seeds=[2, 3])

    assert scores(fnrl.load(["clipped", "new"])) == {
        **{"clipped/ppo": [3, 3], "clipped/own": [3, 3]},
        **{"new/ppo": [15, 15], "new/own": [15, 15]},
    }
    assert [m.variant for m in fnrl.load(["plain", "new-plain"]).members] == ["ppo"] * 4
    train("clipped", "clipped")
    assert scores(fnrl.load(["clipped", "new"])) == {"ppo": [15] * 4, "own": [15] * 4}


def test_a_run_that_lost_its_observations_statistics_is_refused():
    before = Path("normalized/run.json").read_text()

    with pytest.raises(fnrl.FnrlError, match="NormalizeObservation, and kept none of that"):
        train("normalized", "normalized", seeds=3)
    with pytest.raises(fnrl.FnrlError, match="NormalizeObservation, and kept none of that"):
        fnrl.load("normalized").evaluate(env=normalized)

    assert Path("normalized/run.json").read_text() == before


def test_a_run_that_lost_its_rewards_statistics_can_only_be_evaluated():
    with pytest.raises(fnrl.FnrlError, match="NormalizeReward, and kept none of that"):
        train("scaled together", "scaled together")

    assert fnrl.load("scaled together").evaluate(1, env=scaled_together).tolist() == [[15], [15]]


def test_an_old_study_of_a_training_signal_searches_no_further():
    with pytest.raises(fnrl.FnrlError, match=r"ranked the trials in .*study by the rewards"):
        tune("study", trials=6)


def test_an_old_run_is_checked_by_its_hashes_and_then_keeps_evidence():
    def own_loss(ratio, advantage):
        return -(ratio * advantage).sum()

    with pytest.raises(fnrl.FnrlError, match="own_loss, or code that it uses, has been edited"):
        train("clipped", "clipped", {"own": PPO.replace(policy_loss=own_loss)})

    train("clipped", "clipped")

    assert '"hash"' not in (text := Path("clipped/run.json").read_text())
    assert json.loads(text)["format"] == 3


def test_an_old_run_stops_holding_its_secret():
    assert SECRET in Path("secret/run.json").read_text()

    run = train("secret", "secret", env_kwargs={"api_key": "another"})

    assert SECRET not in Path("secret/run.json").read_text()
    assert run.evaluate(1, env=lambda: Pays(api_key=SECRET)).tolist() == [[15], [15]]


def with_other_scales():
    with zipfile.ZipFile(other_scales.ARCHIVE) as runs:
        runs.extractall()
    return json.loads(other_scales.EXPECTED.read_text())


@pytest.mark.parametrize("name", ["ppo", "td3"])
def test_a_policy_that_took_floats_unscaled_still_does_and_so_does_its_child(name):
    expected, [old] = with_other_scales()["read"][name], fnrl.load(name).members
    algo, env = other_scales.RUNS[name]
    child = fnrl.train(algo.replace(lr=0), env, steps=4, init=old, compile=False, progress=False)

    for member in (old, child.members[0]):
        assert other_scales.actions(member) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["ppo", "td3", "model"])
def test_old_and_new_members_of_an_old_run_keep_its_scales(name):
    expected = with_other_scales()["grown"][name]

    run = other_scales.train(name, name, other_scales.RESUMED_STEPS, seeds=2)

    for member, actions in zip(run.members, expected, strict=True):
        assert other_scales.actions(member) == pytest.approx(actions, abs=2e-4)


def test_an_old_run_with_hindsight_resumes():
    with_other_scales()
    [member] = other_scales.train("goals", "goals", other_scales.RESUMED_STEPS).members
    assert (member.status, member.steps) == ("finished", other_scales.RESUMED_STEPS)


@pytest.mark.parametrize("name", plain_tensors.RUNS)
def test_members_that_shared_their_modules_draws_still_do(name):
    with zipfile.ZipFile(plain_tensors.ARCHIVE) as runs:
        runs.extractall()
    expected = {
        k: np.array(x[name]) for k, x in json.loads(plain_tensors.EXPECTED.read_text()).items()
    }
    old = fnrl.load(name)
    assert plain_tensors.actions(old, name) == pytest.approx(expected["read"], abs=1e-6)

    if name == "td3":
        child = plain_tensors.train(name, "child", 4, init=old)  # it ends before it learns
        assert plain_tensors.actions(child, name) == pytest.approx(expected["read"], abs=1e-6)
    grown = plain_tensors.train(name, name, plain_tensors.RESUMED_STEPS, seeds=3)
    assert plain_tensors.actions(grown, name) == pytest.approx(expected["grown"], abs=2e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Flag", "kept Flag in training mode"),
        ("Freezing", "never called the train or eval of Freezing"),
        ("Shifted", "did not store 'shift'"),
    ],
)
def test_a_run_does_not_go_on_with_modules_that_now_mean_something_else(name, cause):
    with zipfile.ZipFile(other_meanings.ARCHIVE) as runs:
        runs.extractall()
    [member], algo = (old := fnrl.load(name)).members, other_meanings.RUNS[name]

    with pytest.raises(fnrl.FnrlError, match=f"{cause}.* init="):
        other_meanings.train(name, name, 16)
    with pytest.raises(fnrl.FnrlError, match=cause):
        member.replay(algo=algo)
    with pytest.warns(RuntimeWarning, match=f"{cause}.* may act otherwise"):
        member.policy(algo=algo)
    assert other_meanings.train(name, "child", 8, init=old).members[0].status == "finished"


def test_an_old_run_with_dropout_goes_on():
    with zipfile.ZipFile(other_meanings.ARCHIVE) as runs:
        runs.extractall()
    assert other_meanings.train("dropping", "dropping", 16).members[0].steps == 16


def with_subclasses():
    with zipfile.ZipFile(subclasses.ARCHIVE) as runs:
        runs.extractall()
    return json.loads(subclasses.EXPECTED.read_text())


@pytest.mark.parametrize("name", ["undecorated", "grandchild", "betas"])
def test_users_classes_and_optimisers_resume_as_they_did_and_join_a_new_run(name):
    expected, algo = with_subclasses()[name], subclasses.RUNS[name]
    kept = fnrl.load(name).members[0].at(8).policy(algo=algo)

    [member] = subclasses.train(algo, name).members
    new = subclasses.train(algo, "new", seeds=[1])

    assert subclasses.digests(member) == pytest.approx(expected, abs=1e-4)
    assert same_tensors(kept.state_dict(), member.at(8).policy().state_dict())
    assert list(fnrl.load([name, new.dir]).scores()["variant"].value_counts()) == [2]


def test_an_edited_subclass_does_not_resume_an_old_run():
    with_subclasses()

    @dataclass(frozen=True, kw_only=True)
    class Grandchild(subclasses.Named):
        depth: int = 1 + 1

    with pytest.raises(fnrl.FnrlError, match="Grandchild, or code that it uses, has been edited"):
        subclasses.train(Grandchild(**subclasses.OFF, optimizer="rmsprop"), "grandchild")


def test_a_field_that_hid_a_setting_does_not_become_it_in_the_middle_of_a_run():
    with_subclasses()
    with pytest.raises(fnrl.FnrlError, match=r"Captured.n_step was hidden .* init="):
        subclasses.train(subclasses.RUNS["captured"], "captured")


def test_a_loss_keyword_with_a_settings_name_is_not_read_as_that_setting():
    with_subclasses()
    [old] = fnrl.load("keyword").members

    [child] = subclasses.train(fnrl.SAC(**subclasses.OFF, lr=0), None, 4, init=old).members

    assert (old.settings["critics"], old.settings["critics_"]) == (2, 0.5)
    assert same_tensors(old.policy().state_dict(), child.policy().state_dict())
