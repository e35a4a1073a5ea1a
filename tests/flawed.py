"""Environments with the flaws that real ones have."""

import itertools
import queue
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
        self.draws, self.numbers = queue.SimpleQueue(), itertools.count()
        for prize in np.random.default_rng(5).uniform(0, 10, 1000):
            self.draws.put(prize)

    def draw(self):
        self.number = next(self.numbers)
        return self.draws.get_nowait()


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


class Levels(Lottery):
    """A curriculum that is held in an iterator."""

    def __init__(self, levels):
        self.plan = SimpleNamespace(levels=levels())

    def draw(self):
        return next(self.plan.levels)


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


class Long(Lottery):
    """Sound: it pays only on the last of its steps."""

    length = 100

    def step(self, action):
        self.time += 1
        is_over = self.time == self.length
        return self.observe(), self.pay() if is_over else 0.0, is_over, False, {}

    def draw(self):
        return 0.0

    def pay(self):
        return self.np_random.uniform(0, 10)


class LongWalk(Long):
    """Sound, and no suspect: each leaves one common start, and has a space with a generator."""

    def __init__(self):
        self.action_space = spaces.Discrete(2)
        self.action_space.seed()

    def draw(self):
        self.place = (0, 0)
        return 0.0

    def step(self, action):
        self.place = (self.time, 1)
        return super().step(action)


class LateFixed(Long):
    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def pay(self):
        return self.generator.uniform(0, 10)


class LateCounted(Long):
    """Sound: its instances share a counter, which changes no result."""

    steps = 0

    def step(self, action):
        LateCounted.steps += 1
        return super().step(action)


class LatePot(LateCounted):
    def draw(self):
        LateCounted.steps = 0
        return 0.0

    def pay(self):
        return LateCounted.steps


class Seeds42(Lottery):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42)


class LateSeeds42(Seeds42, Long):
    pass


class RemakesGenerator(Lottery):
    def draw(self):
        self.generator = np.random.default_rng(42)
        return self.generator.uniform(0, 10)


class SeedsGlobal(Lottery):
    def __init__(self, seed_with=np.random.seed, uniform=np.random.random):
        self.seed_with, self.uniform = seed_with, uniform

    def draw(self):
        self.seed_with(42)
        return 10 * float(self.uniform())


class FixedMap(Lottery):
    """Sound: its map has a fixed seed, and its start follows the given one."""

    def draw(self):
        self.world = SimpleNamespace(maps=np.random.default_rng(42), winds=self.np_random)
        return self.world.maps.uniform(0, 5) + self.np_random.integers(2)

    def step(self, action):
        self.prize += self.world.winds.random()
        return super().step(action)


class FixedMapAndNoise(FixedMap):
    def step(self, action):
        self.prize += self.world.maps.random()
        return super().step(action)


class FixedMapRareSlip(SeedsGlobal):
    """Sound: what follows its seed is too rare to show in a trial."""

    def step(self, action):
        self.prize *= self.np_random.random() > 1e-6
        return super().step(action)


class FixedMapSeededStart(SeedsGlobal):
    """Sound: a generator that it does not keep tosses a coin, from the given seed."""

    def reset(self, *, seed=None, options=None):
        self.coin = random.Random(seed).randrange(2)
        return super().reset(seed=seed)

    def draw(self):
        return super().draw() * self.coin


class FixedColours(Seeds42):
    """Sound: what it draws from its fixed seeds changes no result."""

    def draw(self):
        np.random.seed(42)
        self.colour = self.np_random.random(), np.random.random()
        return 1.0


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
