import json

import numpy as np
import pytest
from gymnasium import spaces

from fnrl.core.errors import FnrlError
from fnrl.envs.space_json import space_from_json, space_to_json
from tests.envs.test_codecs import NESTED, OBSERVATION_SPACES


def through_json(space):
    text = json.dumps(space_to_json(space), allow_nan=False, sort_keys=True)
    return space_from_json(json.loads(text))


@pytest.mark.parametrize("space", [*OBSERVATION_SPACES, spaces.MultiBinary(3)], ids=str)
def test_a_space_survives_strict_json(space):
    assert through_json(space) == space


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bounds_keep_every_bit_and_may_be_infinite(dtype):
    low, high = np.array([[-np.inf], [0.1]], dtype), np.full((2, 1), np.inf, dtype)
    space = through_json(spaces.Box(low, high, dtype=dtype))
    np.testing.assert_array_equal(space.low, low, strict=True)
    np.testing.assert_array_equal(space.high, high, strict=True)


def test_dict_keys_keep_their_order():
    assert list(through_json(NESTED).keys()) == ["pos", "inner"]


def test_an_image_space_is_stored_in_a_few_bytes():
    assert len(json.dumps(space_to_json(spaces.Box(0, 255, (84, 84, 3), np.uint8)))) < 100


def test_a_damaged_space_is_refused():
    with pytest.raises(FnrlError, match="damaged"):
        space_from_json({"type": "Box", "shape": [2]})
