"""Environments with the flaws that real ones have."""

import random
import time
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

WIND, DICE, PLAYED = [0.0], np.random.default_rng(0), [0]


class Lottery(gym.Env):
    """Sound: three steps, whose rewards add up to a uniform draw from [0, 10]."""

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.prize = 0, self.draw()
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.prize / 3, False, self.time == 3, {}

    def observe(self):
        return np.float32([self.prize])

    def draw(self):
        return self.np_random.uniform(0, 10)


class OwnGenerator(Lottery):
    def __init__(self, seed=5):
        self.generator = np.random.default_rng(seed)

    def draw(self):
        return self.generator.uniform(0, 10)


class Entropic(OwnGenerator):
    def __init__(self):
        super().__init__(None)


class Global(Lottery):
    """Sound here: it seeds a global generator in `reset`, and draws from it in `step`."""

    seed_with, uniform = staticmethod(np.random.seed), staticmethod(np.random.random)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seed_with(seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.prize = 10 * float(self.uniform())
        return super().step(action)


class PythonGlobal(Global):
    seed_with, uniform = staticmethod(random.seed), staticmethod(random.random)


class TorchGlobal(Global):
    seed_with, uniform = staticmethod(torch.manual_seed), staticmethod(lambda: torch.rand(()))


class MadeFromGlobal(Lottery):
    def __init__(self):
        self.share = np.random.random()

    def draw(self):
        return self.share * super().draw()


class ClassAttribute(Lottery):
    board: ClassVar = [0.0]

    def draw(self):
        self.board[0] = super().draw()
        return self.board[0]

    def observe(self):
        return np.float32(self.board)


class ModuleGlobal(Lottery):
    def draw(self):
        WIND[0] = super().draw()
        return WIND[0]

    def observe(self):
        return np.float32(WIND)


class FixedNoise(Lottery):
    """Its first state follows the seed, but the noise comes from a helper's own generator."""

    def __init__(self):
        self.weather = SimpleNamespace(gust=random.Random(3).random)

    def step(self, action):
        self.prize = 10 * self.weather.gust()
        return super().step(action)


class FixedInTorch(Lottery):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def draw(self):
        return 10 * torch.rand((), generator=self.generator).item()


class HiddenGenerator(Lottery):
    """As with a simulator in C++, whose generator Python cannot see."""

    def __init__(self):
        self.draws = iter(np.random.default_rng(5).uniform(0, 10, 10_000))

    def draw(self):
        return next(self.draws)


class CountsItsSeeds(Lottery):
    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        return super().reset(seed=self.episode)


class Counted(Lottery):
    """Sound: its instances share a counter and a cache, which change no result."""

    resets, roots = 0, {}

    def draw(self):
        Counted.resets += 1
        PLAYED[0] += 1
        prize = self.np_random.uniform(0, 10)
        return self.roots.setdefault(prize, prize**0.5)


class ForgetsSuper(Counted):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class NewGenerator(Counted):
    def draw(self):
        return super().draw() + np.random.default_rng().random()


class SamplesItsSpace(Lottery):
    def __init__(self):
        self.observation_space = spaces.Box(0, 10, (1,))

    def draw(self):
        return self.observation_space.sample()[0]


class MadeByChance(Lottery):
    def __init__(self):
        self.share = np.random.default_rng().random()

    def draw(self):
        return self.share * super().draw()


class ModuleGenerator(Counted):
    def draw(self):
        return super().draw() + DICE.random()


class SharedClock(Counted):
    """Ten steps that pay 1, on a clock that all instances share."""

    clock = 0

    def reset(self, *, seed=None, options=None):
        SharedClock.clock = 0
        return super().reset(seed=seed)

    def step(self, action):
        SharedClock.clock += 1
        return self.observe(), 1.0, SharedClock.clock >= 10, False, {}


class SharedCurriculum(Counted):
    level = 0

    def draw(self):
        SharedCurriculum.level += 1
        return super().draw() + 1 / SharedCurriculum.level**0.1


class MutableDefault(Lottery):
    def __init__(self, board=[0.0]):  # noqa: B006
        self.board = board

    def draw(self):
        self.board[0] = super().draw()
        return self.board[0]

    def observe(self):
        return np.float32(self.board)


class SharedFile(Lottery):
    def draw(self):
        Path("prize").write_text(repr(super().draw()))
        return 1.0

    def observe(self):
        return np.float32([float(Path("prize").read_text())])


class Fixed(Lottery):
    """Sound: it is deterministic, though it has a generator."""

    def __init__(self):
        self.colours = np.random.default_rng(0)

    def draw(self):
        self.colour = self.colours.random()
        return np.random.default_rng(1).uniform(0, 10)


class Curriculum(Fixed):
    """It draws nothing that matters, and gets harder with each episode."""

    def __init__(self):
        super().__init__()
        self.progress = SimpleNamespace(level=0)

    def draw(self):
        self.progress.level += 1
        return super().draw() / self.progress.level


class SeededOnce(Lottery):
    generator = None

    def reset(self, *, seed=None, options=None):
        self.generator = self.generator or random.Random(seed)
        return super().reset(seed=seed)

    def draw(self):
        return self.generator.uniform(0, 10)


class Rounds(Lottery):
    """As with a sum that threads take in any order."""

    def draw(self):
        return super().draw() * (1 + np.random.default_rng().uniform(0, 3e-7))


class WearsOut(Lottery):
    """Changes after the check's first two plays, just as a second instance comes."""

    steps = 0

    def step(self, action):
        self.steps += 1
        self.prize *= self.steps <= 60
        return super().step(action)


class PastTheEnd(Lottery):
    """Observes 3 in a `Discrete(3)`, once it has been reset `after` times."""

    observation_space = spaces.Discrete(3)

    def __init__(self, after=0):
        self.resets = -after

    def observe(self):
        self.resets += self.time == 0
        return 3 if self.resets > 0 and self.time == 1 else 0


class OutOfBounds(Lottery):
    observation_space = spaces.Box(0, 0.01, (1,))


class Endless(Lottery):
    def step(self, action):
        return self.observe(), 0.0, False, False, {}


class Licensed(Lottery):
    """Only `limit` may be open at once."""

    live = peak = made = 0

    def __init__(self, limit=1, seconds=0.0):
        if Licensed.live >= limit:
            raise ConnectionError("no licence is free")
        time.sleep(seconds)
        self.is_open = True
        Licensed.live, Licensed.made = Licensed.live + 1, Licensed.made + 1
        Licensed.peak = max(Licensed.peak, Licensed.live)

    def close(self):
        Licensed.live, self.is_open = Licensed.live - self.is_open, False
