import tomllib
from pathlib import Path

import pytest

import fnrl
from fnrl.algorithms.presets import find_preset

PEER_SETTINGS = Path(__file__).parents[2] / "bench" / "peers" / "learning_settings.toml"


@pytest.mark.parametrize(("name", "exploration"), [("td3", "ou"), ("TD3-gSDE", "gsde")])
def test_a_suffix_names_another_form_of_an_algorithm(name, exploration):
    algo = fnrl.preset(name, "MountainCarContinuous-v0")
    assert (type(algo), algo.exploration) == (fnrl.TD3, exploration)


def test_an_unknown_suffix_is_refused():
    with pytest.raises(fnrl.FnrlError, match="unknown algorithm 'td3-sde'"):
        fnrl.preset("td3-sde", "MountainCarContinuous-v0")


@pytest.mark.parametrize("cls", [fnrl.SAC, fnrl.TD3])
def test_the_halfcheetah_presets_are_the_settings_of_the_peer(cls):
    row = tomllib.loads(PEER_SETTINGS.read_text())[f"{cls.__name__.lower()}-halfcheetah"]
    assert find_preset(row["algorithm"], row["env"]) == (cls(**row["settings"]), row["steps"])
