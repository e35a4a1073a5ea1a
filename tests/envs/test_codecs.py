import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import check_spaces, observation_size
from fnrl.core.tree import tree_map
from fnrl.envs.codecs import action_decoder, observation_encoder

NESTED = spaces.Dict(
    pos=spaces.Box(-9, 9, (2,)),
    inner=spaces.Tuple([spaces.Discrete(3), spaces.Dict(v=spaces.Box(-9, 9, (1,)))]),
)
OBSERVATION_SPACES = [
    NESTED,
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Discrete(3, start=5),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [3, 0]]),
    spaces.MultiBinary([2, 3]),
]


def encode(space, obs):
    return observation_encoder(space)(obs)


def decode_as_given(space, action):
    return action_decoder(space)(action)


def decode_through_torch(space, action):
    return decode_as_given(space, torch.as_tensor(action)).numpy()


either_decoder = pytest.mark.parametrize("decode", [decode_as_given, decode_through_torch])


@pytest.mark.parametrize("space", OBSERVATION_SPACES, ids=str)
def test_encoding_equals_gymnasiums_flatten_alone_and_in_batches(space):
    space.seed(0)
    samples = [space.sample() for _ in range(4)]
    expected = np.stack([spaces.flatten(space, sample) for sample in samples]).astype(np.float32)
    batch = concatenate(space, samples, create_empty_array(space, 4))
    square = tree_map(lambda x: torch.tensor(x).unflatten(0, (2, 2)), batch)

    assert expected.shape == (4, observation_size(space))
    np.testing.assert_array_equal(encode(space, samples[0]), expected[0], strict=True)
    np.testing.assert_array_equal(encode(space, batch), expected, strict=True)
    encoded = encode(space, square).numpy()
    np.testing.assert_array_equal(encoded, expected.reshape(2, 2, -1), strict=True)


def test_the_order_of_features_comes_from_the_space():
    obs = {"inner": (1, {"v": [7.0]}), "pos": [2.0, 3.0]}
    assert encode(NESTED, obs).tolist() == [2, 3, 0, 1, 0, 7]


def test_discrete_spaces_may_start_anywhere():
    assert encode(spaces.Discrete(3, start=5), 7).tolist() == [0, 0, 1]
    assert decode_as_given(spaces.Discrete(3, start=-1), np.arange(3)).tolist() == [-1, 0, 1]
    assert decode_as_given(spaces.Discrete(3, start=-1), torch.arange(3)).tolist() == [-1, 0, 1]


def test_one_discrete_action_can_index_a_dict_as_toy_text_environments_do():
    assert {2: "right"}[decode_as_given(spaces.Discrete(4), np.array(2))] == "right"


def test_an_observation_of_the_wrong_shape_is_refused_with_its_path():
    with pytest.raises(FnrlError, match=r"observation\['pos'\] has shape \(3,\)"):
        encode(NESTED, {"inner": (1, {"v": [7.0]}), "pos": [1, 2, 3]})


@either_decoder
def test_lopsided_bounds(decode):
    space = spaces.Box(np.float32([0, -3]), np.float32([10, -1]))
    action = np.float32([[-1, -1], [0, 0], [1, 1], [4, -4]])
    assert decode(space, action).tolist() == [[0, -3], [5, -2], [10, -1], [10, -3]]


@either_decoder
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_actions_take_the_shape_of_the_space(decode, shape):
    size = int(np.prod(shape))
    action = np.arange(size, dtype=np.float32) / 8
    raw = decode(spaces.Box(-2, 2, shape), action)
    np.testing.assert_array_equal(raw, np.reshape(2 * action, shape), strict=True)


@either_decoder
@settings(deadline=None, derandomize=True, max_examples=40)
@given(
    low=st.sampled_from([-0.1, 0.1]) | st.floats(-1e3, 1e3),
    width=st.just(0.2) | st.floats(0, 1e3),
    action=st.sampled_from([-1.0, 1.0]) | st.floats(-5, 5),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_every_action_is_in_the_space(decode, low, width, action, dtype):
    space = spaces.Box(
        np.array([low, -0.1], dtype), np.array([low + width, 0.1], dtype), dtype=dtype
    )
    raw = decode(space, np.float32([action, action]))
    assert raw.dtype == dtype
    assert space.contains(raw)


def test_a_dict_of_actions_is_decoded_part_by_part():
    space = spaces.Dict(pick=spaces.Discrete(2, start=3), move=spaces.Box(0, 4, (1,)))
    raw = decode_as_given(space, {"move": torch.tensor([[0.5]]), "pick": torch.tensor([1])})
    assert tree_map(torch.Tensor.tolist, raw) == {"pick": [4], "move": [[3.0]]}


FLOAT32_MAX = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(-np.inf, np.inf, (2,)), "unbounded"),
        (spaces.Box(np.arange(50, dtype=np.float32), np.inf), "unbounded"),
        (spaces.Box(-FLOAT32_MAX, FLOAT32_MAX, (2,)), "unbounded"),
        (spaces.Dict(move=spaces.Box(0, np.inf, (1,))), "unbounded"),
        (spaces.Box(0, 10**6, (2,), np.int64), "values in all"),
        (spaces.Text(2), "not supported"),
        (spaces.Dict(), "not supported"),
    ],
)
def test_unusable_action_spaces_are_refused_in_one_line(space, message):
    with pytest.raises(FnrlError, match=message) as caught:
        check_spaces(NESTED, space)
    assert "\n" not in str(caught.value)


def test_an_unsupported_leaf_is_refused_with_its_path():
    space = spaces.Dict(inner=spaces.Tuple([spaces.Discrete(2), spaces.Text(5)]))
    with pytest.raises(FnrlError, match=r"observation\['inner'\]\[1\] is a Text space"):
        check_spaces(space, spaces.Discrete(2))
