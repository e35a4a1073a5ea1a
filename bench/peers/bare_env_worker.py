"""Times the workload's Gymnasium environments with no agent: a ceiling for any learner."""

import gymnasium
import numpy as np

from bench.peers.protocol import Meter

STEPS_PER_CHUNK = 250


def untrained_actions(space: gymnasium.Space, count: int, seed: int) -> np.ndarray:
    """Contacts set the cost of a step, so these are an untrained policy's, drawn in advance."""
    random = np.random.default_rng(seed)
    if isinstance(space, gymnasium.spaces.Discrete):
        return random.integers(space.n, size=(STEPS_PER_CHUNK, count))
    noise = random.normal(size=(STEPS_PER_CHUNK, count, *space.shape))
    return noise.clip(space.low, space.high).astype(space.dtype)


def main() -> None:
    meter = Meter()
    count = meter.members * meter.workload.settings["num_envs"]
    envs = [gymnasium.make(meter.workload.env) for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = untrained_actions(envs[0].action_space, count, meter.index)

    def chunk() -> int:
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        return STEPS_PER_CHUNK * count

    while meter.record(chunk()):
        pass


if __name__ == "__main__":
    main()
