"""The records in `run.json`."""

import json
import math
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation

import fnrl
from fnrl.experiment.store.descriptions import Describer
from fnrl.experiment.store.manifest import read_manifest
from fnrl.experiment.tools.tuning.journal import read_journal
from tests.experiment.runs import PPO, Point, train

ENV = ("environments", "Point", 0, 1)


def loss(ratio, advantage):
    return -(ratio * advantage).mean()


def make(**options):
    return Point()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """With code of the user's, an `eval_env`, parents, and data that has the keys of a record."""
    run = tmp_path_factory.mktemp("stored") / "run"
    kwargs = {"maze": {"algorithm": "dfs", "settings": {"size": 3}}, "code": "a", "digest": "b"}
    arguments = {"env": {"Point": make}, "env_kwargs": kwargs, "steps": 8, "dir": run}
    for seeds in (1, 2):
        parents = train(steps=8, seeds=2).members[:seeds]
        train(PPO.replace(policy_loss=loss), eval_env=Point, init=parents, seeds=seeds, **arguments)
    return run


def test_what_is_read_is_written_as_it_was(stored):
    read_manifest(stored).write(Path())

    assert Path("run.json").read_text() == (stored / "run.json").read_text()


@pytest.mark.parametrize(
    "path",
    [
        ("options", "dtype"),
        ("configurations", 0, "variant"),
        ("configurations", 0, "settings"),
        (*ENV, "action_space"),
        (*ENV, "eval_env", "source"),
        ("parents", 0, "row"),
    ],
)
def test_a_record_that_lacks_a_key_is_damage_even_with_no_checksum(stored, path):
    entries = json.loads((stored / "run.json").read_text())
    del entries["crc32"], reduce(getitem, path[:-1], entries)[path[-1]]
    Path("run.json").write_text(json.dumps(entries))

    with pytest.raises(fnrl.FnrlError, match=r"run\.json is damaged"):
        fnrl.load(".")


def showing(side):
    space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
    return lambda: TransformObservation(Point(), lambda _: space.low, space)


def test_an_environment_that_is_corrected_before_its_first_checkpoint_gets_its_new_frames():
    train(dir="run", steps=8)
    train(env={"seen": showing(40)}, dir="run", steps=8)
    shutil.rmtree("run/shards/0001")

    train(env={"seen": showing(44)}, dir="run", steps=8)

    (image,) = read_manifest(Path("run")).environments["seen"][None].images
    assert image.outer * image.frames * image.inner == 44 * 44 * 3


def test_a_setting_of_infinity_in_a_study_of_format_2_is_no_edit():
    stored = {"algo": {"max_grad_norm": {"code": "inf", "hash": ""}}, "rungs": [{"Point": 8}]}
    Path("study.json").write_text(
        json.dumps({"format": 2, "terms": stored, "command": None, "trials": []})
    )

    assert read_journal(Path()).terms["algo"] == Describer()({"max_grad_norm": math.inf})
