"""One changed byte in a stored run."""

import json
import re
import shutil
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fnrl
from fnrl.experiment.store.files import read_tensors, write_tensors
from tests.experiment.runs import SAC, assert_same_run, train
from tests.fixtures import make_format_1


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A run with checkpoints at steps 16 and 24, and an unbroken one of 32 steps."""
    home = tmp_path_factory.mktemp("stored")
    for steps in (16, 24):
        train(SAC, steps=steps, dir=home / "run", keep_every=8)
    train(SAC, steps=32, dir=home / "unbroken")
    return home


def change_byte(path, place, by=1):
    data = bytearray(path.read_bytes())
    data[place] ^= by
    path.write_bytes(data)


def place_of(path, tensor):
    """Of the tensor's first byte."""
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + length])
    name = next(name for name in header if re.search(tensor, name))
    return 8 + length + header[name]["data_offsets"][0]


def damaged(source, pattern, place):
    shutil.copytree(source, "run")
    path = max(Path("run").glob(f"shards/0000/{pattern}"))
    change_byte(path, place_of(path, place) if isinstance(place, str) else place)
    return path


@pytest.mark.parametrize(
    ("pattern", "place"),
    [
        ("checkpoint-24.*", "actor.*weight"),
        ("checkpoint-24.*", 3),
        ("checkpoint-24.*", 200),
        ("rows0-16-24*", "reward"),
        ("rows0-16-24*", "first"),
        ("log-16-24.*", "total"),
    ],
)
def test_the_file_is_named_and_the_checkpoint_before_it_is_used(stored, pattern, place):
    path = damaged(stored / "run", pattern, place)

    with pytest.warns(UserWarning, match=f"{path.name} .*damaged.* checkpoint at step 16"):
        train(SAC, steps=32, dir="run")

    assert_same_run("run", stored / "unbroken")


def test_a_damaged_score_is_never_shown_and_is_played_again(stored):
    path = damaged(stored / "run", "result-24.*", "scores.final")

    with pytest.warns(UserWarning, match=f"{path.name} .*score it again"):
        assert fnrl.load("run").scores()["score"].isna().all()
    with pytest.warns(UserWarning, match=path.name):
        run = train(SAC, steps=24, dir="run")

    assert run.scores().equals(fnrl.load(stored / "run").scores())


def test_a_damaged_kept_policy_is_named(stored):
    path = damaged(stored / "run", "policy-*-8.*", "actor.*weight")
    with pytest.raises(fnrl.FnrlError, match=path.name):
        fnrl.load("run").members[0].at(8).policy()


def test_a_changed_setting_in_run_json_is_named_but_other_line_ends_are_no_damage(stored):
    shutil.copytree(stored / "run", "run")
    path = Path("run/run.json")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(fnrl.load("run").members) == 2

    path.write_bytes(path.read_bytes().replace(b'"gamma": 0.99', b'"gamma": 0.98'))
    with pytest.raises(fnrl.FnrlError, match=r"run\.json is damaged"):
        fnrl.load("run")


@settings(max_examples=200)
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_no_changed_byte_changes_what_is_read(tmp_path_factory, share, by):
    path, tensors = tmp_path_factory.mktemp("one") / "a.safetensors", {"x": torch.arange(4.0)}
    write_tensors(path, tensors)
    change_byte(path, int(share * path.stat().st_size), by)
    try:
        read = {name: x.tolist() for name, x in read_tensors(path).items()}
    except fnrl.FnrlError as error:
        read = str(error)
    assert read == {"x": [0, 1, 2, 3]} or f"{path} is" in read


@pytest.mark.filterwarnings("ignore:this run began elsewhere")
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("0000/log-0-404", b"episodes.0.total", b"episodes.0.totam"),
        ("0000/result-404", b"scores.final", b"scores.fimal"),
        ("0001/checkpoint-404", b'"diverged_at"', b'"diverged_au"'),
        ("0001/checkpoint-404", b'"sampling"', b'"samplinh"'),
        ("0001/rows0-0-404-0", b'"first"', b'"firss"'),
    ],
)
def test_damage_that_is_noticed_in_format_1_is_named_too(file, old, new):
    shutil.copytree(make_format_1.RUN, "run")
    path = Path(f"run/shards/{file}.safetensors")
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))

    def use():
        fnrl.load("run").episodes()
        make_format_1.train("run", steps=405)

    with pytest.raises(fnrl.FnrlError, match=f"{path.name} is damaged"):
        use()
