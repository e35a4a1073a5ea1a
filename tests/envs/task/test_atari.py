"""Real Atari games report their own score, through each library that shapes them."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import fnrl
from fnrl.envs.source import resolve
from tests.envs.task.shaped import final_seeds
from tests.experiment.runs import train

ale_py = pytest.importorskip("ale_py")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*precision lowered")]
SMALL = {"img_height": 12, "img_width": 12, "num_threads": 1}
QBERT_DOWN, QBERT_SCORE = 3, 150  # six cubes over four lives, for one who only jumps down


def ale(seeds, game="qbert", **options):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, len(seeds), **SMALL | options)


def pool(seeds, game="Qbert-v5", **options):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium(game, num_envs=len(seeds), seed=seeds, **SMALL | options)


def bare(game="Qbert"):
    gym.register_envs(ale_py)
    return gym.make(f"{game}NoFrameskip-v4")


def sb3(monitor=False, game="Qbert"):
    theirs = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    from stable_baselines3.common.monitor import Monitor

    return theirs.AtariWrapper(Monitor(bare(game)) if monitor else bare(game), screen_size=12)


def preprocessed():
    pytest.importorskip("cv2")
    env = gym.wrappers.AtariPreprocessing(bare(), screen_size=12, terminal_on_life_loss=True)
    return gym.wrappers.ClipReward(env, -1, 1)


SHAPED = {
    "ale": fnrl.Batched(partial(ale, episodic_life=True)),
    "ale's same step": fnrl.Batched(
        partial(ale, life_loss_info=True, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
    "ale on the bridge": partial(ale, [0], episodic_life=True, autoreset_mode="SameStep"),
    "envpool": fnrl.Batched(partial(pool, episodic_life=True, reward_clip=True)),
    "sb3": sb3,
    "sb3 with its monitor": partial(sb3, monitor=True),
    "gymnasium": preprocessed,
}


def jumping_down(source, ends):
    """The rewards until that many episodes have ended, and what the last step logged."""
    rewards = []
    with closing(source.open(torch.arange(1), 1)) as envs:
        while ends:
            outcome = envs.step(torch.tensor([[QBERT_DOWN]]), None)
            rewards.append(outcome.reward.item())
            ends -= bool(outcome.terminated | outcome.truncated)
        return rewards, envs.logged()[0, 0].tolist()


@pytest.mark.parametrize("name", SHAPED)
def test_training_gets_clipped_lives_and_the_score_is_of_the_whole_game(name):
    source = resolve(SHAPED[name])
    scored, _ = jumping_down(source.scored(), ends=1)
    trained, logged = jumping_down(source, ends=4)

    assert sum(scored) == QBERT_SCORE
    assert sum(trained) == QBERT_SCORE / 25
    assert logged == [QBERT_SCORE, len(trained)]


def test_ales_defaults_score_as_the_saved_policy_plays_the_unclipped_game():
    invaders = partial(ale, game="space_invaders", max_num_frames_per_episode=800)
    train(env=fnrl.Batched(invaders), seeds=1, dir="run")
    member = fnrl.load("run").members[0]
    policy, seeds = member.policy(), final_seeds(member)

    with closing(invaders(seeds, reward_clipping=False)) as envs:
        obs, totals, playing = envs.reset(seed=np.array(seeds))[0], np.zeros(10), np.ones(10, bool)
        while playing.any():
            obs, reward, terminated, truncated, _ = envs.step(policy.act(obs))
            totals, playing = totals + reward * playing, playing & ~(terminated | truncated)
    assert member.score == totals.mean() > 10
