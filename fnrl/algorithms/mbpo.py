"""Model-based policy optimisation (Janner et al. 2019): SAC on short rollouts of a model."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms import sac
from fnrl.algorithms.base import Settings, continuous_actions
from fnrl.algorithms.common import soft_actor
from fnrl.algorithms.common.critics import Critics
from fnrl.algorithms.common.dynamics import Dynamics
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.settings import count, function, number, swept, warn_unused, widths
from fnrl.core.spaces import observation_size, one_line
from fnrl.core.tree import Static, tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.replay import Ring
from fnrl.data.transition import Termination, Transition
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner

FEWEST_ROWS = 20  # enough for the holdout to have one


@dataclass(frozen=True, kw_only=True)
class MBPOSettings(sac.SACSettings):
    loop: ClassVar[str] = "model_based"

    lr: float = swept(3e-4)
    hidden: tuple[int, ...] = widths((256, 256))
    buffer_size: int = count(1_000_000, low=FEWEST_ROWS)
    learning_starts: int = count(5_000, low=FEWEST_ROWS)
    train_freq: int = count(4, high=2**20)
    gradient_steps: int = count(20, low=-1)
    real_share: float = number(0.05, 0.0, 1.0)  # of each SAC batch; the rest is model data

    model_interval: int = count(250)  # environment steps between fits
    model_lr: float = swept(1e-3)
    model_beta: float = swept(0.0, high=1.0)  # scales each output's loss by its variance^beta
    model_hidden: tuple[int, ...] = widths((200, 200, 200, 200))
    model_nets: int = count(7, high=256)
    model_elites: int = count(5, high=256)
    model_batch_size: int = count(256, high=2**16)  # rows for each net
    model_batches: int = count(100, high=10_000)  # in an epoch
    model_epochs: int = count(30, high=100_000)  # in a fit, at most
    model_patience: int = count(6)  # epochs in a row with under 1% of progress that end a fit

    model_rollouts: int = count(100_000)  # started after each fit
    model_buffer_size: int = count(400_000)
    rollout_length: int = count(1, high=1_000)
    final_rollout_length: int | None = count(None, high=1_000)  # None: the length stays
    rollout_ramp_start: int = count(20_000, low=0)  # the steps between which the length changes
    rollout_ramp_end: int = count(100_000)
    # Of (obs, action, next_obs). None: the task's known rule, or else a learned one.
    termination: Termination | None = function()


class ModelBasedState(NamedTuple):
    """SAC's state, a dynamics model, and for TOM the dual Q network."""

    actor: Learner
    critics: Critics
    targets: tuple[Net, ...]
    temperature: Learner
    settings: Settings
    experience: Experience
    updates: Tensor
    model: Dynamics
    dual: Learner | tuple[()]


def check_settings(algo: MBPOSettings) -> None:
    sac.check_settings(algo)
    if algo.model_elites > algo.model_nets:
        raise FnrlError(
            f"model_elites is {algo.model_elites}, but model_nets is {algo.model_nets}; "
            "choose at most as many elites as nets"
        )
    if algo.final_rollout_length is None:
        warn_unused(algo, "without final_rollout_length", "rollout_ramp_start", "rollout_ramp_end")
    if algo.rollout_ramp_end <= algo.rollout_ramp_start:
        raise FnrlError(
            f"rollout_ramp_end ({algo.rollout_ramp_end:,}) must be above "
            f"rollout_ramp_start ({algo.rollout_ramp_start:,})"
        )


def init(
    algo: MBPOSettings, key: Tensor, observation_space: Space, action_space: Space
) -> ModelBasedState:
    agent = sac.init(algo, key, observation_space, action_space)
    sizes = observation_size(observation_space), continuous_actions(algo, action_space).size
    if algo.termination is not None:
        _check_termination(algo.termination, *sizes)
    return ModelBasedState(*agent, new_model(algo, key, *sizes), dual=())


@dataclass(frozen=True, kw_only=True)
class MBPO(MBPOSettings):
    """SAC that learns mostly from one-step or short rollouts of a learned dynamics model.

    `update` is SAC's own. The loop refits the model and refills its buffer between updates.
    """

    check_settings = check_settings
    init = init
    act_noise = soft_actor.act_noise
    act = soft_actor.act
    greedy = soft_actor.greedy
    update_noise = sac.update_noise
    run_update = sac.run_update
    _gradient_step = sac.gradient_step


def new_model(algo: MBPOSettings, key: Tensor, features: int, actions: int) -> Dynamics:
    shape = algo.model_hidden, algo.model_nets, algo.model_elites
    return Dynamics.init(random.fold_in(key, "model"), features, actions, *shape)


def rollout_length_at(algo: MBPOSettings, steps: int) -> int:
    """The length of the model's rollouts after `steps` environment steps, rounded down."""
    ramp = algo.rollout_ramp_end - algo.rollout_ramp_start
    done = min(max(steps - algo.rollout_ramp_start, 0), ramp)
    change = (algo.final_rollout_length or algo.rollout_length) - algo.rollout_length
    return algo.rollout_length + change * done // ramp


def sample_action(state: ModelBasedState, obs: Tensor, key: Tensor) -> Tensor:
    """One draw from the policy for each row of `obs` `[B, features]`."""
    return soft_actor.squashed_sample(state, obs, soft_actor.policy_noise(state, key, len(obs)))


def imagine(
    state: ModelBasedState, obs: Tensor, key: Tensor, rule: Static[Termination | None]
) -> tuple[Transition, Tensor]:
    """One step of the policy in the model from `obs` `[B, features]`, and which are finite."""
    action = sample_action(state, obs, random.fold_in(key, "action"))
    reward, next_obs, ended = state.model.sample(obs, action, key)
    if rule.value is not None:
        ended = rule.value(obs, action, next_obs)
    rows = Transition(obs, action, reward, next_obs, ended, torch.zeros_like(ended), {})
    return rows, reward.isfinite() & next_obs.isfinite().all(-1)


def mixed_batch(algo: MBPOSettings, real: Ring, imagined: Ring, key: Tensor) -> Transition:
    """`batch_size` rows: `real_share` of them from replay, then the model's."""
    real_rows = round(algo.real_share * algo.batch_size)
    sources = (real, real_rows), (imagined, algo.batch_size - real_rows)
    parts = [
        ring.sample(random.fold_in(key, i), rows) for i, (ring, rows) in enumerate(sources) if rows
    ]
    return tree_map(lambda *columns: torch.cat(columns), *parts)


def _check_termination(rule: Termination, features: int, actions: int) -> None:
    """Try the user's rule on a few rows, so that a mistake shows before any compilation."""
    members, rows = 2, features + 1
    obs, action = torch.zeros(members, rows, features), torch.zeros(members, rows, actions)
    needs = (
        f"termination must map tensors (obs [B, {features}], action [B, {actions}], next_obs) "
        "to a bool tensor [B], with no Python branch on their values"
    )
    try:
        ended = torch.func.vmap(rule)(obs, action, obs)
    except Exception as error:
        raise FnrlError(f"{needs}; it raised {one_line(error):.200}") from error
    if not isinstance(ended, Tensor):
        raise FnrlError(f"{needs}; it gave a {type(ended).__name__}")
    if ended.dtype != torch.bool or ended.shape != (members, rows):
        raise FnrlError(f"{needs}; for B = {rows} it gave {ended.dtype} {list(ended.shape[1:])}")
