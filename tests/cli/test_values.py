import pytest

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
