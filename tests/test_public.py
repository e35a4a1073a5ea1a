"""Every name here is a promise. Add to these lists with care, and never take from them."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import fnrl

PUBLIC = {
    "fnrl": """
        DDPG DQN MBPO MultiStage PPO SAC SACV SharedPPO TD3 TOM TRPO preset
        train load Run Member Policy Progress Comparison Estimate FnrlError
        Tasks TensorEnv Transition ensemble stack parts random profile weigh_transitions
    """,
    "fnrl.random": "key fold_in bits uniform normal gumbel randint permutations",
    "fnrl.testing": "check_algorithm batches trajectories parameter_trees tensors",
    "fnrl.parts": """
        Algorithm OnPolicy OffPolicy Call Experience StageBatch
        swept count flag choice loss call_loss describe_actions observation_size
        Net MLP Scalar Stochastic Learner gradient polyak
        gae lambda_returns standardize td_target twin_value mse clipped_surrogate
        Categorical Gaussian sampling_noise tree_map leaves take select Static
    """,
}
ARGUMENTS = {
    "train": """algo env steps seeds grid points dir env_kwargs device compile workers executor
        eval_every callback progress tensorboard""",
    "load": "dir",
    "preset": "name env_id",
    "ensemble": "target compile donate",
    "profile": "algo env members seconds device env_kwargs trace",
    "weigh_transitions": "obs action reward next_obs terminated starts policy algo seed compile",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_public_arguments(name):
    assert list(inspect.signature(getattr(fnrl, name)).parameters) == ARGUMENTS[name].split()


def test_the_manual_and_the_notebooks_import_only_public_modules():
    root = Path(__file__).parents[1]
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("notebooks/*.ipynb")]
    text = "\n".join(page.read_text() for page in pages)
    assert set(re.findall(r"(?:from|import) (fnrl[\w.]*)", text)) <= set(PUBLIC)
