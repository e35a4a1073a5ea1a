from contextlib import closing

import pytest
import torch
from gymnasium import spaces

import fnrl
from fnrl.envs.driver import BLOCK, Driver
from fnrl.envs.source import resolve
from fnrl.envs.trial_policies import constant, no_step
from fnrl.training.untrained_policy import trial_policy_for
from tests.envs.toys import Counter
from tests.masked import Gates

MASKED = trial_policy_for([fnrl.PPO(action_mask=True)])


def actions(env, make_policy, steps, strays=False):
    """`[steps, members, ...]`, of three members that all have the same key."""
    source = resolve(env, None, no_step)
    policy = make_policy(source.observation_space, source.action_space)
    envs = source.masked(policy.mask).open(torch.zeros(3, dtype=torch.int64), 1)
    with closing(Driver(envs, policy)) as driver:
        driver.strays = strays
        return torch.stack([driver.action for _ in range(steps) if driver.step()])


@pytest.mark.parametrize(
    ("env", "make_policy"),
    [(lambda: Counter(action_space=spaces.Discrete(50)), constant), (Gates, MASKED)],
)
def test_members_act_alike_but_for_one_that_strays_after_the_first_step(env, make_policy):
    alike, strayed = (actions(env, make_policy, 8, strays) for strays in (False, True))

    assert len(alike) == 8 and len(alike.unique()) > 2
    assert (alike == alike[:, :1]).all()
    assert strayed[:, 1:].equal(alike[:, 1:]) and strayed[0].equal(alike[0])
    assert not strayed[:, 0].equal(alike[:, 0])


def test_random_actions_do_not_repeat_from_one_block_to_the_next():
    taken = actions(lambda: Counter(action_space=spaces.Box(-1, 1, (1,))), constant, 2 * BLOCK + 1)
    assert len(taken[1:, 0].unique()) == 2 * BLOCK
