"""Checks fnrl's scores under the usual wrapper stacks against playing the saved policy by hand.

    python -m bench.reliability.task_scores [ROW ...]

Each row trains two members briefly, loads them, and plays the ten episodes of each final evaluation
with no code of fnrl's but the policy and the seeds. It exits with 1 if any score differs.
"""

import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import ale_py
import envpool
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium import wrappers
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.monitor import Monitor

import fnrl
from fnrl.core import random
from fnrl.envs.batch import episode_seed

gym.register_envs(ale_py)
GAMES = {"Pong": "pong", "SpaceInvaders": "space_invaders"}
ATARI = fnrl.PPO(encoder="cnn", hidden=(), num_envs=2, rollout_steps=128, batch_size=128, epochs=1)
MUJOCO = fnrl.PPO(num_envs=1, rollout_steps=2048, batch_size=64, epochs=10)


def ale(game: str, seeds: list[int], **options: Any) -> Any:
    return AtariVectorEnv(GAMES[game], len(seeds), num_threads=1, **options)


def pool(game: str, seeds: list[int]) -> Any:
    shaped = {"episodic_life": True, "reward_clip": True, "num_threads": 1}
    return envpool.make_gymnasium(f"{game}-v5", num_envs=len(seeds), seed=seeds, **shaped)


def cleanrl_atari(game: str) -> gym.Env:
    env: Any = wrappers.RecordEpisodeStatistics(gym.make(f"{game}NoFrameskip-v4"))
    for wrap in (sb3.NoopResetEnv, sb3.MaxAndSkipEnv, sb3.EpisodicLifeEnv, sb3.FireResetEnv):
        env = wrap(env)
    env = wrappers.ResizeObservation(sb3.ClipRewardEnv(env), (84, 84))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)


def sb3_atari(game: str) -> gym.Env:
    return sb3.AtariWrapper(Monitor(gym.make(f"{game}NoFrameskip-v4")))


def cleanrl_mujoco() -> gym.Env:
    env: Any = wrappers.FlattenObservation(gym.make("HalfCheetah-v5"))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(env)))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda x: np.clip(x, -10, 10))


def by_statistics(make: Callable[[], gym.Env], policy: Any, seeds: list[int]) -> list[float]:
    """What the stack's own episode statistics report at the end of each game."""
    returns = []
    for seed in seeds:
        with closing(make()) as env:
            obs, info = env.reset(seed=seed)
            while "episode" not in info:
                obs, _, terminated, _, info = env.step(policy.act(obs))
                obs = env.reset()[0] if terminated and "episode" not in info else obs
            returns.append(info["episode"]["r"])
    return returns


def by_ale(game: str, policy: Any, seeds: list[int]) -> np.ndarray:
    with closing(ale(game, seeds, reward_clipping=False)) as envs:
        obs = envs.reset(seed=np.array(seeds))[0]
        return _totals(envs, obs, policy, lambda reward, terminated, _: (reward, terminated))


def by_pool(game: str, policy: Any, seeds: list[int]) -> np.ndarray:
    with closing(pool(game, seeds)) as envs:
        return _totals(
            envs, envs.reset()[0], policy, lambda *s: (s[2]["reward"], s[2]["terminated"])
        )


def _totals(envs: Any, obs: Any, policy: Any, read: Callable[..., Any]) -> np.ndarray:
    totals, playing = np.zeros(len(obs)), np.ones(len(obs), bool)
    while playing.any():
        obs, reward, terminated, truncated, info = envs.step(policy.act(obs))
        reward, is_over = read(reward, terminated, info)
        totals, playing = totals + reward * playing, playing & (is_over == 0) & ~truncated
    return totals


def bare_cheetah() -> gym.Env:
    return wrappers.RecordEpisodeStatistics(gym.make("HalfCheetah-v5"))


# The algorithm, the environment, the steps, and how a policy is played by hand.
ROWS: dict[str, tuple[Any, Any, int, Callable[..., Any]]] = {
    "HalfCheetah-cleanrl": (MUJOCO, cleanrl_mujoco, 102_400, partial(by_statistics, bare_cheetah))
}
for game in GAMES:
    lives = fnrl.Batched(partial(ale, game, episodic_life=True))
    ROWS[f"{game}-ale"] = ATARI, lives, 4096, partial(by_ale, game)
    ROWS[f"{game}-envpool"] = ATARI, fnrl.Batched(partial(pool, game)), 4096, partial(by_pool, game)
    for name, stack in (("cleanrl", cleanrl_atari), ("sb3", sb3_atari)):
        make = partial(stack, game)
        ROWS[f"{game}-{name}"] = ATARI, make, 4096, partial(by_statistics, make)


def final_seeds(seed: int) -> list[int]:
    key = random.fold_in(random.fold_in(random.key(seed), "evaluation"), "final")
    return [episode_seed(int(random.fold_in(key, 0)), index, 0) for index in range(10)]


def main() -> int:
    print(
        "| Row | fnrl's score | By hand | Standard error | Logged returns |\n" + "| --- " * 5 + "|"
    )
    agree = True
    for name in sys.argv[1:] or ROWS:
        algo, env, steps, play = ROWS[name]
        with tempfile.TemporaryDirectory() as directory:
            fnrl.train(algo, env, steps=steps, seeds=2, dir=directory, workers=1, progress=False)
            run = fnrl.load(directory)
            for member, (_, logged) in zip(
                run.members, run.episodes().groupby("member"), strict=True
            ):
                returns = np.array(play(member.policy(), final_seeds(member.seed)))
                error = returns.std(ddof=1) / len(returns) ** 0.5
                # Compiled and eager actions differ in their last bits, and a cheetah is chaotic.
                agree &= abs(member.score - returns.mean()) <= (3 * error if algo is MUJOCO else 0)
                cells = f"{member.score:.1f} | {returns.mean():.1f} | {error:.1f}"
                mean = f"{len(logged)}, mean {logged['return'].mean():.1f}"
                print(f"| {name}, seed {member.seed} | {cells} | {mean} |", flush=True)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
