from types import SimpleNamespace

import numpy as np
import pytest

from fnrl import SAC, TOM, FnrlError, weigh_transitions
from tests.support import tiny


def go_right(obs):
    return np.ones((len(obs), 1))


def example(rows=40):
    """Random moves on a line. They are reversed left of 0, where the policy never goes."""
    generator = np.random.default_rng(0)
    obs, action = generator.uniform(-1, 1, (2, rows, 1))
    own = rows // 5
    obs[-own:], action[-own:] = np.abs(obs[-own:]), 1
    return {
        "obs": obs,
        "action": action,
        "reward": obs[:, 0],
        "next_obs": obs + 0.05 * action * np.sign(obs),
        "terminated": obs[:, 0] > 0.9,
        "starts": [[0.1]],
        "policy": go_right,
        "algo": tiny("tom")[0],
        "compile": False,
    }


def test_the_result_depends_on_the_seed_and_has_the_shapes_of_the_data():
    data = example() | {"policy": SimpleNamespace(act=go_right)}
    first, again, other = (weigh_transitions(**data, seed=seed) for seed in (0, 0, 1))
    reward, next_obs = first.model.predict(data["obs"][::-1], data["action"])
    assert (first.weights.shape, reward.shape, next_obs.shape) == ((40,), (40,), (40, 1))
    assert np.array_equal(first.weights, again.weights)
    assert not np.array_equal(first.weights, other.weights)
    with pytest.raises(FnrlError, match=r"obs must have the shape \[N, 1\]"):
        first.model.predict(np.zeros((3, 2)), np.zeros((3, 1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros(40)}, r"obs must have the shape \[N, features\]; got \[40\]"),
        ({"obs": np.zeros((5, 1))}, "give from 20 to"),
        ({"reward": np.zeros((40, 1))}, r"reward must have the shape \[40\]"),
        ({"action": np.zeros((39, 1))}, r"action must have the shape \[40, size\]"),
        ({"action": [["left"]] * 40}, "action must be an array of numbers"),
        ({"next_obs": np.full((40, 1), 1e300)}, "next_obs is not finite in row 0"),
        ({"terminated": np.full(40, 0.5)}, "only True and False"),
        ({"starts": np.zeros((0, 1))}, r"starts must have the shape \[K, 1\]"),
        ({"policy": None}, "policy must be a function"),
        ({"policy": lambda obs: obs[:, 0]}, "the policy's result must have the shape"),
        ({"algo": SAC()}, "algo must be a fnrl.TOM"),
        ({"seed": -1}, "seed must be"),
        ({"reward": np.tile([3e38, -3e38], 20)}, "the fit diverged"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(FnrlError, match=message):
        weigh_transitions(**example() | change)


@pytest.mark.compiled
@pytest.mark.parametrize(
    "variant", [{}, {"divergence": "kl"}, {"occupancy_reward": "recent"}], ids=str
)
def test_weights_and_a_linear_model_follow_the_policy(variant):
    algo = TOM(
        gamma=0.9,
        recent_rows=200,
        discriminator_hidden=(16,),
        discriminator_lr=3e-3,
        dual_hidden=(32,),
        dual_lr=3e-3,
        model_hidden=(),
        model_lr=3e-3,
        **variant,
    )
    data = example(1000) | {"compile": True, "terminated": np.zeros(1000, bool)}
    weights, model = weigh_transitions(**data | {"algo": algo})
    assert weights[data["obs"][:, 0] > 0].sum() > 0.85 * weights.sum()
    reward, next_obs = model.predict([[0.5]], [[1.0]])
    assert (reward.item(), next_obs.item()) == pytest.approx((0.5, 0.55), abs=0.02)
