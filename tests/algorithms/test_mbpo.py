import pytest
import torch
from gymnasium.spaces import Box, Discrete

from fnrl import MBPO, FnrlError, random
from fnrl.algorithms.mbpo import mixed_batch, rollout_length_at
from fnrl.data.replay import Ring

SPACE = Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("first", "last", "lengths"),
    [(1, 15, [1, 1, 8, 14, 15, 15]), (5, 1, [5, 5, 3, 1, 1, 1]), (3, None, [3] * 6)],
)
def test_rollout_length_ramps_and_then_holds(first, last, lengths):
    algo = MBPO(rollout_length=first, final_rollout_length=last)
    steps = [0, 20_000, 60_000, 99_999, 100_000, 10**7]
    assert [rollout_length_at(algo, step) for step in steps] == lengths


@pytest.mark.parametrize(("share", "real_rows"), [(0, 0), (0.05, 13), (1, 256)])
def test_a_batch_has_its_share_of_real_rows(share, real_rows):
    real, imagined = (Ring(torch.full((5,), value), torch.tensor(4)) for value in (1, 0))
    batch = mixed_batch(MBPO(real_share=share), real, imagined, random.key(0))
    assert (len(batch), batch.sum()) == (256, real_rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_nets": 3}, "at most as many elites"),
        ({"rollout_ramp_end": 100}, "must be above rollout_ramp_start"),
        ({"learning_starts": 5}, "learning_starts must be a whole number from 20"),
        ({"real_share": 1.5}, "real_share must be"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(FnrlError, match=message):
        MBPO(**settings)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda obs, action, next_obs: next_obs[:, :1] > 0, r"gave torch.bool \[3, 1\]"),
        (lambda obs, action, next_obs: next_obs[:, 0], "gave torch.float32"),
        (lambda obs, action, next_obs: bool(next_obs[0, 0] > 0), "it raised"),
        (lambda next_obs: next_obs[:, 0] > 0, "it raised"),
    ],
)
def test_a_wrong_termination_rule_is_refused_at_the_start(rule, message):
    algo = MBPO(termination=rule, hidden=(), model_hidden=())
    with pytest.raises(FnrlError, match=message):
        algo.init(random.key(0), SPACE, SPACE)


def test_discrete_actions_are_refused():
    with pytest.raises(FnrlError, match="MBPO needs continuous"):
        MBPO().init(random.key(0), SPACE, Discrete(2))
