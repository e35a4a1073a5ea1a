from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies
from torch import distributions

import fnrl
from fnrl import FnrlError, parts, random
from fnrl.kernels.distributions import Joint
from fnrl.kernels.trust_region import fisher_product
from fnrl.testing import check_algorithm
from fnrl.testing.examples import NoiseEnv
from tests.masked import PARTS, Panel
from tests.support import tiny

train = partial(fnrl.train, steps=32, compile=False, progress=False)
COUNTS = strategies.lists(strategies.integers(1, 3), min_size=1, max_size=4).map(tuple)


def joint(flat, counts):
    return Joint.of(flat, counts, parts.Gaussian(flat[..., -4:-2], flat[..., -2:]))


def torchs(flat, counts):
    own = flat[..., : sum(counts)].split(counts, -1)
    normal = distributions.Normal(flat[..., -4:-2], flat[..., -2:].exp())
    return [
        *(distributions.Categorical(logits=x) for x in own),
        distributions.Independent(normal, 1),
    ]


def drawn(counts, seed):
    return random.normal(random.key(seed), (3, sum(counts) + 4)).double()


@given(COUNTS)
def test_a_joint_is_the_sum_of_its_parts(counts):
    ours, theirs = (
        [make(drawn(counts, seed), counts) for seed in (0, 1)] for make in (joint, torchs)
    )
    sample = ours[0].sample(drawn(counts, 2)[:, :-2])
    entries = *sample[:, :-2].long().unbind(1), sample[:, -2:]
    log_prob = sum(part.log_prob(x) for part, x in zip(theirs[0], entries, strict=True))
    torch.testing.assert_close(ours[0].log_prob(sample), log_prob)
    torch.testing.assert_close(ours[0].entropy(), sum(part.entropy() for part in theirs[0]))
    torch.testing.assert_close(ours[0].kl(ours[1]), sum(map(distributions.kl_divergence, *theirs)))


@given(COUNTS)
def test_its_fisher_product_is_the_hessian_of_its_kl(counts):
    point, vector = drawn(counts, 0).flatten(), drawn(counts, 1).flatten()

    def kl(flat):
        pair = (torchs(x.view(3, -1), counts) for x in (point, flat))
        return sum(map(distributions.kl_divergence, *pair)).mean()

    found = fisher_product(lambda x: joint(x.view(3, -1), counts), point, vector, torch.tensor(0.0))
    torch.testing.assert_close(found, torch.autograd.functional.hvp(kl, point, vector)[1])


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([3, 2], start=[-1, 4]),
        spaces.MultiBinary((2, 2)),
        spaces.Box(np.array([-2, 3]), np.array([0, 4]), dtype=np.int64),
        spaces.Tuple([spaces.Discrete(2, start=3), spaces.Box(0, 1, (1, 2))]),
        spaces.Dict(only=spaces.Box(0, 1, (2,))),
        PARTS,
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["ppo", "trpo"])
def test_every_action_is_in_its_space(name, space):
    train(tiny(name)[0], partial(Panel, space), dir="run")
    policy = fnrl.load("run").members[0].policy()
    assert space.contains(policy.act(np.zeros(2)))
    ours, theirs = policy(torch.zeros(3, 2)), policy.act(np.zeros((3, 2)))
    parts.tree_map(partial(np.testing.assert_allclose, atol=1e-6), ours, theirs)


@pytest.mark.parametrize("name", ["ppo", "trpo"])
def test_tensor_environments_take_them_too(name):
    check_algorithm(tiny(name)[0], NoiseEnv(PARTS), compile=False)


def test_each_part_learns_its_best_legal_value():
    algo = fnrl.PPO(action_mask=True, hidden=(), gamma=0, lr=0.05, epochs=1, rollout_steps=32)
    policy = train(algo, partial(Panel, masked=True), steps=2560).members[0].policy()
    obs, info = Panel(masked=True).reset(seed=0)
    action = policy.act(obs, mask=info["action_mask"])
    assert action["dials"].tolist() == [[0, 5]]
    assert [x.tolist() for x in action["rest"]] == [8, [1, 1], [1]]
    assert action["aim"].min() > 2


@pytest.mark.parametrize("name", ["dqn", "sac", "td3", "ddpg", "sacv", "mbpo", "tom", "sharedppo"])
def test_other_algorithms_name_one_that_works(name):
    env = partial(Panel, spaces.MultiDiscrete([2, 3]))
    with pytest.raises(FnrlError, match="use PPO or TRPO"):
        train(tiny(name)[0], fnrl.Tasks({"a": env}) if name == "sharedppo" else env)
