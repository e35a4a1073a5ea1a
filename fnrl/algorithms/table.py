"""Every built-in algorithm, by its name on the command line."""

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.ppo import PPO
from fnrl.algorithms.sac import SAC
from fnrl.core.errors import unknown

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "sac": SAC,
}


def algorithm_class(name: str) -> type[Algorithm]:
    if name.lower() not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name.lower()]
