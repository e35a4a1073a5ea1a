import pytest

import fnrl
from fnrl.algorithms.mbpo import rollout_count, rollout_length_at
from fnrl.algorithms.presets import _tables


@pytest.mark.parametrize(("name", "exploration"), [("td3", "ou"), ("TD3-gSDE", "gsde")])
def test_a_suffix_names_another_form_of_an_algorithm(name, exploration):
    algo = fnrl.preset(name, "MountainCarContinuous-v0")
    assert (type(algo), algo.exploration) == (fnrl.TD3, exploration)


def test_an_unknown_suffix_is_refused():
    with pytest.raises(fnrl.FnrlError, match="unknown algorithm 'td3-sde'"):
        fnrl.preset("td3-sde", "MountainCarContinuous-v0")


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg", "xqc", "flashsac", "flashsac-half", "mbpo"])
def test_both_versions_of_each_mujoco_task_have_one_preset(name):
    for task in "Ant", "HalfCheetah", "Hopper", "Humanoid", "Walker2d":
        assert fnrl.preset(name, f"{task}-v4") == fnrl.preset(name, f"{task}-v5")


def test_sac_has_a_preset_wherever_xqc_has():
    assert _tables("sac").keys() >= _tables("xqc").keys()


def test_tom_and_mbpo_differ_only_in_their_weights_on_hopper():
    mbpo, tom = (fnrl.preset(name, "Hopper-v5").settings() for name in ("mbpo", "tom"))
    assert mbpo == {name: tom[name] for name in mbpo}


def test_mbpos_rollouts_on_hopper_follow_the_published_schedule():
    algo = fnrl.preset("mbpo", "Hopper-v5")
    lengths = [rollout_length_at(algo, steps) for steps in (20_000, 75_000, 150_000)]
    assert lengths == [1, 6, 15]
    assert [rollout_count(algo, length) for length in lengths] == [100_000, 16_666, 6_666]
