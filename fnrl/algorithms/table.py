"""Every built-in algorithm, by its name on the command line."""

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.mbpo import MBPO
from fnrl.algorithms.ppo import PPO
from fnrl.algorithms.sac import SAC
from fnrl.algorithms.shared_ppo import SharedPPO
from fnrl.algorithms.tom import TOM
from fnrl.algorithms.trpo import TRPO
from fnrl.core.errors import unknown

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "sharedppo": SharedPPO,
    "trpo": TRPO,
    "sac": SAC,
    "mbpo": MBPO,
    "tom": TOM,
}


def algorithm_class(name: str) -> type[Algorithm]:
    if name.lower() not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name.lower()]
