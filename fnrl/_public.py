"""The names of `fnrl` itself. Each one is a promise."""

import fnrl.parts as parts
import fnrl.random as random
from fnrl.algorithms.ddpg import DDPG
from fnrl.algorithms.dqn import DQN
from fnrl.algorithms.flashsac import FlashSAC
from fnrl.algorithms.mbpo import MBPO
from fnrl.algorithms.multistage import MultiStage
from fnrl.algorithms.ppo import PPO
from fnrl.algorithms.presets import preset
from fnrl.algorithms.sac import SAC
from fnrl.algorithms.sacv import SACV
from fnrl.algorithms.shared_ppo import SharedPPO
from fnrl.algorithms.td3 import TD3
from fnrl.algorithms.tom import TOM
from fnrl.algorithms.trpo import TRPO
from fnrl.algorithms.xqc import XQC
from fnrl.core.errors import FnrlError
from fnrl.core.tree import stack
from fnrl.data.transition import Transition
from fnrl.envs.source import Tasks
from fnrl.envs.tensor.env import TensorEnv
from fnrl.envs.vector.batch import Batched
from fnrl.experiment.analysis.comparison import Comparison, compare_scores
from fnrl.experiment.analysis.curve_tables import Curves, load_curves
from fnrl.experiment.analysis.statistics import Estimate
from fnrl.experiment.member import Member
from fnrl.experiment.policy import Policy
from fnrl.experiment.run import Run, load
from fnrl.experiment.running.progress import Progress
from fnrl.experiment.tools.profiling.measure import profile
from fnrl.experiment.tools.profiling.saved import load_profile
from fnrl.experiment.tools.tuning.study import Study
from fnrl.experiment.tools.tuning.tune import tune
from fnrl.experiment.train import train
from fnrl.training.ensemble import ensemble
from fnrl.training.model_based.weighting import weigh_transitions

__all__ = [
    "DDPG",
    "DQN",
    "MBPO",
    "PPO",
    "SAC",
    "SACV",
    "TD3",
    "TOM",
    "TRPO",
    "XQC",
    "Batched",
    "Comparison",
    "Curves",
    "Estimate",
    "FlashSAC",
    "FnrlError",
    "Member",
    "MultiStage",
    "Policy",
    "Progress",
    "Run",
    "SharedPPO",
    "Study",
    "Tasks",
    "TensorEnv",
    "Transition",
    "compare_scores",
    "ensemble",
    "load",
    "load_curves",
    "load_profile",
    "parts",
    "preset",
    "profile",
    "random",
    "stack",
    "train",
    "tune",
    "weigh_transitions",
]
