"""Whether a Gymnasium environment can be stepped by `mujoco.batch`, with the same numbers."""

from importlib.util import find_spec
from typing import Any, get_type_hints

import gymnasium as gym
import numpy as np

from fnrl.core.spaces import one_line
from fnrl.envs.gymnasium.wrappers import layers_of
from fnrl.envs.mujoco.tasks import TASKS
from fnrl.envs.task.single import TrainedTask

PACKAGE = "gymnasium.envs.mujoco."
# Gymnasium applies these as it builds the model and resets it.
APPLIED_BY_GYMNASIUM = {"xml_file", "frame_skip", "reset_noise_scale", "default_camera_config"}
PLAIN_WRAPPERS = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker
TRIAL_STEPS, TOLERANCE = 10, 1e-9


def is_mujoco(env: Any) -> bool:
    return any(cls.__module__.startswith(PACKAGE) for cls in type(env.unwrapped).__mro__)


def obstacle(env: Any, by_id: bool) -> str | None:
    """Why a MuJoCo environment needs the bridge, if it does."""
    cls = type(env.unwrapped)
    if not by_id:
        return "it comes from a factory, which may change each copy"
    if not (cls.__module__.startswith(PACKAGE) and cls.__module__.endswith("_v5")):
        return "it is not one of Gymnasium's v5 tasks"
    for wrapper in reversed(layers_of(env)[1:]):
        if type(wrapper) not in PLAIN_WRAPPERS and not isinstance(wrapper, TrainedTask):
            return f"it is wrapped in {type(wrapper).__name__}"
    if cls.__name__ not in TASKS:
        return f"fnrl has no batched form of {cls.__name__}"
    known = APPLIED_BY_GYMNASIUM | get_type_hints(TASKS[cls.__name__]).keys()
    if others := sorted(env.spec.kwargs.keys() - known):
        return f"the batched form does not take {others[0]}"
    if not find_spec("mujoco.batch"):
        return "this MuJoCo has no mujoco.batch, so upgrade it"
    try:
        return None if _agrees(env) else "a trial of the batched form gave other numbers"
    except Exception as error:  # such as a model that a batch cannot share among simulations
        return f"a trial of the batched form failed ({one_line(error):.200})"


def _agrees(env: Any) -> bool:
    """Guards against a Gymnasium whose tasks have changed."""
    from fnrl.envs.mujoco.simulations import Simulations

    batch, space = Simulations(env, 1), env.action_space
    batch.reset(0, seed=0)  # which leaves `env` at the same start
    actions = np.random.default_rng(0).uniform(space.low, space.high, (TRIAL_STEPS, *space.shape))
    for action in actions.astype(space.dtype):
        obs, reward, terminated, _, info = env.unwrapped.step(action)
        judged = batch.step(action[None])
        ours = batch.info() | {"reward": judged.reward, "terminated": judged.terminated}
        theirs = info | {"reward": reward, "terminated": terminated}
        if not np.array_equal(batch.obs[0], obs) or ours.keys() != theirs.keys():
            return False
        if not all(np.allclose(ours[key], theirs[key], 0, TOLERANCE) for key in theirs):
            return False
    return True
