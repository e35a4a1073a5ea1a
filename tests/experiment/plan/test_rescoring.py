"""A run's scores are all of one task, scored in one way."""

import math

import pytest
import torch

import fnrl
from tests.experiment.runs import PPO, train
from tests.fixtures.training_signals import Pays
from tests.flawed import FixedNoise


def paying(rewards):
    class Env(Pays):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, rewards[0], *rest

    return Env


def scores(run):
    return [member.score for member in run.members]


def test_an_accepted_edit_scores_every_member_in_the_edited_environment():
    train({"a": PPO, "b": PPO}, paying([1]), dir="run")
    train({"a": PPO}, paying([100]), seeds=[9], dir="whole")

    run = train({"a": PPO}, paying([100]), seeds=4, dir="run", accept_env_edits=True)

    assert scores(run) == [300] * 6
    assert set(run.episodes()["return"]) == {300}
    assert "Env was edited while this run trained" in run._repr_html_()
    assert {m.variant for m in fnrl.load(["run", "whole"]).members} == {"run/a", "whole/a", "b"}
    with pytest.raises(fnrl.FnrlError, match="edited while this member trained"):
        run.members[0].replay()


def test_a_variant_whose_networks_are_not_at_hand_has_no_score_until_a_call_names_it():
    def loss(ratio, advantage, *, beta=0.5):
        return -beta * (ratio * advantage).mean()

    own = {"own": PPO.replace(actor_network=torch.nn.Linear)}
    train(own | {"a": PPO}, paying([1]), dir="run")
    train({"swept": PPO.replace(policy_loss=loss)}, paying([1]), grid={"beta": [1, 2]}, dir="run")

    run = train({"a": PPO}, paying([100]), dir="run", accept_env_edits=True)

    assert run.scores()["variant"].tolist() == ["a"] * 2 + ["swept"] * 4
    assert "resume the run with their variants" in run._repr_html_()
    assert scores(train(own, paying([100]), dir="run")) == [300] * 8


def test_a_factory_with_another_configuration_does_not_get_the_stored_score():
    def factory(config):
        return lambda: Pays(**config)

    train(env=factory({"length": 2}), dir="run")

    with pytest.raises(fnrl.FnrlError, match="has been edited"):
        train(env=factory({"length": 200}), dir="run")


def test_another_cap_scores_the_members_again():
    options = {"env": Pays, "env_kwargs": {"length": 30}, "dir": "run"}
    assert all(map(math.isnan, scores(train(**options, eval_max_steps=20))))

    assert scores(train(**options, eval_max_steps=30)) == [150, 150]
    assert scores(train(**options)) == [150, 150]
    assert all(map(math.isnan, scores(train(**options, eval_max_steps=29))))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"eval_greedy": False}, "eval_greedy: True -> False"),
        ({"eval_env": None}, "Pays.eval_env: 'Env' -> None"),
        ({"eval_env": paying([3])}, r"Pays.eval_env.source: Env, or code .* has been edited"),
    ],
)
def test_another_way_of_scoring_is_another_experiment(change, shown):
    options = {"env": Pays, "eval_env": paying([2]), "steps": 8}
    train(**options, dir="run")
    train(**options | change, seeds=[9], dir="other")

    with pytest.raises(fnrl.FnrlError, match=shown):
        train(**options | change, dir="run")
    assert {m.variant for m in fnrl.load(["run", "other"]).members} == {"run/ppo", "other/ppo"}


def test_a_loaded_run_plays_in_its_eval_env_unless_it_is_given_another():
    train(env=Pays, env_kwargs={"length": 4}, eval_env=paying([2]), steps=8, dir="run")
    run = fnrl.load("run")

    with pytest.raises(fnrl.FnrlError, match="needs the environment Env"):
        run.evaluate(1)
    assert run.evaluate(1, env=paying([2])).tolist() == [[6], [6]]
    assert run.evaluate(1, env=Pays).tolist() == [[20], [20]]
    assert run.members[0].replay(env=Pays).steps == 8


def test_a_run_that_was_allowed_a_flawed_environment_stays_so():
    with pytest.raises(fnrl.FnrlError, match="allow_flawed_env"):
        train(env=FixedNoise, steps=8, dir="run")
    with pytest.warns(RuntimeWarning):
        train(env=FixedNoise, steps=8, dir="run", allow_flawed_env=True)

    with pytest.warns(RuntimeWarning):
        grown = train(env=FixedNoise, steps=8, seeds=3, dir="run")
        returns = fnrl.load("run").evaluate(1, env=FixedNoise)
        again = fnrl.load("run").members[0].replay(env=FixedNoise)

    assert (len(grown.members), returns.shape, again.steps) == (3, (3, 1), 8)
