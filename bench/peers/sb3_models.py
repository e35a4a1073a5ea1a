"""Builds Stable-Baselines3 and sb3-contrib agents from settings under fnrl's names.

With a list as `net_arch`, SB3 gives the actor and each critic a separate network of those sizes.
Its `train_freq` counts vector steps, as fnrl's does, and its DQN is neither double nor duelling.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from bench.peers import pixels
from bench.speed.workloads import ATARI, NO_VELOCITY

ALGORITHMS = {"ppo": PPO, "trpo": TRPO, "sac": SAC, "td3": TD3, "dqn": DQN}
ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}
SB3_NAMES = {
    "lr": "learning_rate",
    "rollout_steps": "n_steps",
    "epochs": "n_epochs",
    "lam": "gae_lambda",
    "max_kl": "target_kl",
    "damping": "cg_damping",
    "cg_iters": "cg_max_steps",
    "max_backtracks": "line_search_max_iter",
    "backtrack_coef": "line_search_shrinking_factor",
    "critic_iters": "n_critic_updates",
    "entropy_coef": "ent_coef",
    "epsilon_end": "exploration_final_eps",
    "epsilon_fraction": "exploration_fraction",
}


def vector_env(env_id: str, num_envs: int) -> VecEnv:
    """`num_envs` copies of a Gymnasium environment, stepped in this process."""
    if env_id == ATARI:
        return FromGymnasium(pixels.atari(list(range(num_envs)), AutoresetMode.SAME_STEP))
    if env_id == NO_VELOCITY:
        return DummyVecEnv([without_velocities] * num_envs)
    return DummyVecEnv([lambda: gymnasium.make(pixels.registered(env_id))] * num_envs)


def without_velocities() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


class FromGymnasium(DummyVecEnv):
    """A Gymnasium vector with same-step autoreset, so that SB3 steps the same fast emulator."""

    def __init__(self, env: gymnasium.vector.VectorEnv) -> None:
        self.env, self.envs = env, [env]
        VecEnv.__init__(self, env.num_envs, env.single_observation_space, env.single_action_space)

    def get_attr(self, name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env, name)] * self.num_envs

    def reset(self) -> np.ndarray:
        return self.env.reset(seed=0)[0]

    def step_wait(self) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self.env.step(self.actions)
        done, infos = terminated | truncated, [{} for _ in obs]
        for i in np.flatnonzero(done):
            cut = {"TimeLimit.truncated": not terminated[i]}
            infos[i] = cut | {"terminal_observation": info["final_obs"][i]}
        return obs, reward.astype(np.float32), done, infos


class Encoder(BaseFeaturesExtractor):
    """The layers of fnrl's `encoder="cnn"`."""

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        layers = pixels.Encoder(space)
        super().__init__(space, layers.outputs)
        self.layers = layers.to(memory_format=torch.contiguous_format)  # for `orthogonal_`

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


def build(algorithm: str, env: VecEnv, settings: Mapping[str, Any], seed: int) -> BaseAlgorithm:
    """An untrained agent on the CPU. A setting that SB3 does not know raises a `TypeError`."""
    torch.distributions.Distribution.set_default_validate_args(False)  # faster, same results
    rest = dict(settings)
    del rest["num_envs"]
    policy = {
        "net_arch": list(rest.pop("hidden")),
        "activation_fn": ACTIVATIONS[rest.pop("activation")],
    }
    if rest.pop("encoder", None):
        policy |= {"features_extractor_class": Encoder, "normalize_images": False}
    if rest.pop("lr_schedule", None) == "linear":
        rest["lr"] = lambda remaining, first=rest["lr"]: first * remaining
    if "log_std_init" in rest:
        policy["log_std_init"] = rest.pop("log_std_init")
    if "exploration_noise" in rest:
        ones = np.ones(env.action_space.shape)
        rest["action_noise"] = NormalActionNoise(0 * ones, rest.pop("exploration_noise") * ones)
    norm_obs, norm_reward = rest.pop("normalize_obs", False), rest.pop("normalize_reward", False)
    if norm_obs or norm_reward:
        env = VecNormalize(env, norm_obs=norm_obs, norm_reward=norm_reward, gamma=rest["gamma"])
    if algorithm == "trpo":
        # `n_critic_updates` counts epochs, so one minibatch makes it count full-batch steps.
        rest["batch_size"] = env.num_envs * rest["rollout_steps"]
    if algorithm == "dqn":
        # fnrl counts updates between target copies, and SB3 counts environment steps.
        steps_per_update = env.num_envs * rest["train_freq"] // rest["gradient_steps"]
        rest["target_update_interval"] = rest.pop("target_interval") * steps_per_update
    kind, form = ALGORITHMS[algorithm], "MlpPolicy"
    if rest.pop("memory", None):  # an LSTM each; a sequence ends with its episode or rollout
        del rest["sequence_length"]
        policy["lstm_hidden_size"] = rest.pop("memory_size")
        kind, form = RecurrentPPO, "MlpLstmPolicy"
    arguments = {SB3_NAMES.get(name, name): value for name, value in rest.items()}
    model = kind(form, env, policy_kwargs=policy, seed=seed, device="cpu", **arguments)
    model.policy.to(memory_format=torch.channels_last)  # the faster layout for convolutions
    return model
