from pathlib import Path

import pytest

import fnrl
from fnrl.cli.main import main
from fnrl.cli.values import parse_assignments, parse_keywords, parse_seeds
from fnrl.core.errors import FnrlError


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("3e-4,1e-3", [3e-4, 1e-3]),
        ("1_000", [1000]),
        ("[64,64]", [[64, 64]]),
        ("(64, 64,)", [[64, 64]]),
        ("[64,64],[32],[]", [[64, 64], [32], []]),
        ("True,FALSE,None", [True, False, None]),
        ("relu, tanh", ["relu", "tanh"]),
        ("my.py:loss", ["my.py:loss"]),
    ],
)
def test_commas_outside_brackets_make_a_grid_axis(text, values):
    assert parse_assignments([f"key={text}"]) == {"key": values}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lr"], "expected KEY=VALUE"),
        (["lr="], "expected KEY=VALUE"),
        (["hidden=[64,"], "lacks a closing"),
        (["lr=1", "lr=2"], "given twice"),
        (["g=1,2"], "takes one value"),
    ],
)
def test_what_cannot_be_read_is_named(words, message):
    with pytest.raises(FnrlError, match=message):
        parse_keywords(words)


def test_seeds_are_a_count_or_a_list():
    assert list(map(parse_seeds, ["8", "3,5", "3,", "[3]", "[3,5]"])) == [
        8,
        [3, 5],
        [3],
        [3],
        [3, 5],
    ]


@pytest.mark.parametrize(
    ("text", "seeds"),
    [("3-5", [3, 4, 5]), ("3-3", [3]), ("0-2,7", [0, 1, 2, 7]), ("[9,1-2]", [9, 1, 2])],
)
def test_a_range_of_seeds_has_both_its_ends(text, seeds):
    assert parse_seeds(text) == seeds


@pytest.mark.parametrize(
    ("text", "message"), [("5-3", "run backwards; write 3-5"), ("0-99999999999", "more than")]
)
def test_a_bad_range_of_seeds_is_explained(text, message, capsys):
    assert main(["train", "ppo", "CartPole-v1", "--seeds", text]) == 2
    assert message in capsys.readouterr().err


def test_a_secret_stays_the_text_that_was_typed():
    words = ["api_key=007", "password=a,b(", "key_reward=007"]
    assert parse_keywords(words) == {"api_key": "007", "password": "a,b(", "key_reward": 7}


def test_the_tasks_of_an_array_train_the_parts_of_one_run():
    Path("a.toml").write_text('seeds = "1-2"')
    words = ["train", "ppo", "CartPole-v1", "hidden=[4]", "num_envs=2", "rollout_steps=8"]
    words += ["batch_size=16", "--steps", "32", "--no-compile", "--workers", "1", "--quiet"]
    parts = {"a": ["--seeds", "0-0"], "b": ["--config", "a.toml"], "whole": ["--seeds", "3"]}

    assert [main([*words, *how, "--dir", name]) for name, how in parts.items()] == [0, 0, 0]

    joined, whole = fnrl.load(["a", "b"]), fnrl.load("whole")
    assert [member.seed for member in joined.members] == [0, 1, 2]
    assert joined.scores().equals(whole.scores())
