"""The pixel tasks, and the layers of `encoder="cnn"` for them as an ordinary module."""

import gymnasium
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import nn


def registered(env_id: str) -> str:
    """The id, once MinAtar has registered it if it is theirs."""
    if env_id.startswith("MinAtar/") and env_id not in gymnasium.registry:
        from minatar.gym import register_envs

        register_envs()
    return env_id


def atari(seeds: list[int], mode: AutoresetMode = AutoresetMode.NEXT_STEP) -> VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", len(seeds), num_threads=1, autoreset_mode=mode)


class Encoder(nn.Module):
    """With the channels last in memory, which is torch's faster layout on a CPU."""

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        super().__init__()
        self.is_atari = space.shape[1] == 84
        if self.is_atari:
            convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
        else:
            convolutions = (nn.Conv2d(space.shape[2], 16, 3),)
        entries, self.outputs = (3136, 512) if self.is_atari else (1024, 128)
        self.convolutions = nn.ModuleList(convolutions).to(memory_format=torch.channels_last)
        self.dense = nn.Linear(entries, self.outputs)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        if self.is_atari:
            x = obs.contiguous(memory_format=torch.channels_last) / 255
        else:
            x = obs.float().permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            x = convolution(x).relu_()
        return self.dense(x.flatten(1)).relu_()
