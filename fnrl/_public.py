"""The names of `fnrl` itself. Each one is a promise."""

from fnrl.algorithms.mbpo import MBPO
from fnrl.algorithms.ppo import PPO
from fnrl.algorithms.presets import preset
from fnrl.algorithms.sac import SAC
from fnrl.algorithms.shared_ppo import SharedPPO
from fnrl.algorithms.tom import TOM
from fnrl.algorithms.trpo import TRPO
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.tree import stack
from fnrl.data.transition import Transition
from fnrl.envs.source import Tasks
from fnrl.envs.tensor import TensorEnv
from fnrl.training.ensemble import ensemble
from fnrl.training.weighting import weigh_transitions

__all__ = [
    "MBPO",
    "PPO",
    "SAC",
    "TOM",
    "TRPO",
    "FnrlError",
    "SharedPPO",
    "Tasks",
    "TensorEnv",
    "Transition",
    "ensemble",
    "preset",
    "random",
    "stack",
    "weigh_transitions",
]
