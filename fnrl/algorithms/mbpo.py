"""Model-based policy optimisation (Janner et al. 2019): SAC on short rollouts of a model."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import continuous_actions
from fnrl.algorithms.common.dynamics import Dynamics, Ensemble
from fnrl.algorithms.common.soft_actor import policy_at, policy_noise
from fnrl.algorithms.sac import SAC
from fnrl.algorithms.state import Absent, Settings
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.settings import count, flag, function, number, refuse_unsupported, swept, widths
from fnrl.core.spaces import observation_size, one_line
from fnrl.core.tree import Static, tree_map
from fnrl.data.normalizers import Experience, Moments
from fnrl.data.replay import Ring
from fnrl.data.transition import Termination, Transition
from fnrl.nets.mlp import MLP
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner

FEWEST_ROWS = 20  # enough for the holdout to have one


class ModelBasedState(NamedTuple):
    """SAC's state, a dynamics model, and for TOM the dual Q network."""

    actor: Learner
    critics: tuple[Learner, ...]
    targets: tuple[Net, ...]
    temperature: Learner
    settings: Settings
    experience: Experience
    updates: Tensor
    model: Dynamics
    dual: Learner | Absent = ()
    encoder: Learner | Absent = ()
    extra: Learner | Absent = ()


@dataclass(frozen=True, kw_only=True)
class MBPO(SAC):
    """SAC that learns mostly from one-step or short rollouts of a learned dynamics model.

    `update` is SAC's own. The loop refits the model and refills its buffer between updates.
    """

    loop: ClassVar[str] = "model_based"

    lr: float = swept(3e-4)
    """The learning rate of every network that has no rate of its own."""
    hidden: tuple[int, ...] = widths((256, 256))
    """The widths of the hidden layers, in each network that is not your own."""
    buffer_size: int = count(1_000_000, low=FEWEST_ROWS)
    """The rows that replay keeps for each member."""
    learning_starts: int = count(5_000, low=FEWEST_ROWS)
    """The steps of uniform actions before the first update."""
    train_freq: int = count(4, high=2**20)
    """The steps of each environment between rounds of updates."""
    gradient_steps: int = count(20, low=-1)
    """The updates in a round. -1 is one for each step collected."""
    real_share: float = number(0.05, 0.0, 1.0)
    """The share of each batch that comes from replay. The rest comes from the model."""

    model_interval: int = count(250)
    """The environment steps between fits of the model."""
    model_lr: float = swept(1e-3)
    """The model's learning rate, with plain Adam. 0 leaves it untrained."""
    model_beta: float = swept(0.0, high=1.0)
    """From 0 to 1: each output's loss in the model is scaled by its variance to this power."""
    model_weight_decay: float | None = swept(None)
    """The L2 penalty on the model's last matrix. It falls to a quarter of this at the first."""
    model_hidden: tuple[int, ...] = widths((200, 200, 200, 200))
    """The hidden layers of each of the model's nets."""
    model_nets: int = count(7, high=256)
    """The nets in the model's ensemble."""
    model_elites: int = count(5, high=256)
    """How many of the model's nets predict: those that did best on the held-out rows."""
    model_batch_size: int = count(256, high=2**16)
    """The rows for each net in one step of a fit."""
    model_batches: int = count(100, high=10_000)
    """The steps in an epoch of a fit."""
    model_epochs: int = count(30, high=100_000)
    """The most epochs in a fit."""
    model_patience: int = count(6)
    """A fit ends after this many epochs in a row with under 1% of progress."""
    model_keep_best: bool = flag(False)
    """Judge progress by each net's held-out squared error, and end a fit with its best weights."""

    model_rollouts: int = count(100_000)
    """The rollouts that start in the model after each fit."""
    model_buffer_size: int = count(400_000)
    """The rows of the model's rollouts that are kept for each member."""
    model_buffer_fits: int | None = count(None, high=10_000)
    """If set, fewer rollouts start when they are long, so that the buffer holds this many fits."""
    rollout_length: int = count(1, high=1_000)
    """The steps of a rollout in the model."""
    final_rollout_length: int | None = count(None, high=1_000)
    """If set, the rollouts' length moves to this in a straight line."""
    rollout_ramp_start: int = count(20_000, low=0)
    """The step at which the length starts to move to `final_rollout_length`."""
    rollout_ramp_end: int = count(100_000)
    """The step at which the length reaches `final_rollout_length`."""
    termination: Termination | None = function()
    """f(obs, action, next_obs) ends a rollout. None is the task's known rule, or a learned one."""

    def check_settings(self) -> None:
        super().check_settings()
        samplers = "n_step", "prioritized", "hindsight", "sampler"
        refuse_unsupported(self, "since most of its rows come from a model", *samplers)
        refuse_unsupported(self, "since its model predicts no info", "info_keys")
        if self.model_elites > self.model_nets:
            raise FnrlError(
                f"model_elites is {self.model_elites}, but model_nets is {self.model_nets}; "
                "choose at most as many elites as nets"
            )
        if self.rollout_ramp_end <= self.rollout_ramp_start:
            raise FnrlError(
                f"rollout_ramp_end ({self.rollout_ramp_end:,}) must be above "
                f"rollout_ramp_start ({self.rollout_ramp_start:,})"
            )

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> ModelBasedState:
        agent = super().init(key, observation_space, action_space)
        sizes = observation_size(observation_space), continuous_actions(self, action_space).size
        if self.termination is not None:
            _check_termination(self.termination, *sizes)
        return ModelBasedState(**agent._asdict(), model=new_model(self, key, *sizes))


def new_model(algo: MBPO, key: Tensor, features: int, actions: int) -> Dynamics:
    body = MLP((features + actions, *algo.model_hidden, 2 * (1 + features) + 1), "silu")
    nets = Net.init(Ensemble(body, algo.model_nets), random.fold_in(key, "model"))
    moments = Moments.start(features + actions), Moments.start(1 + features)
    elites = torch.arange(algo.model_elites)
    return Dynamics(Learner.of(nets, "adam"), *moments, torch.tensor(True), elites)


def rollout_length_at(algo: MBPO, steps: int) -> int:
    """The length of the model's rollouts after `steps` environment steps, rounded down."""
    if algo.final_rollout_length is None:
        return algo.rollout_length
    ramp = algo.rollout_ramp_end - algo.rollout_ramp_start
    done = min(max(steps - algo.rollout_ramp_start, 0), ramp)
    change = algo.final_rollout_length - algo.rollout_length
    return algo.rollout_length + change * done // ramp


def rollout_count(algo: MBPO, length: int) -> int:
    """How many rollouts of `length` steps follow a fit."""
    if algo.model_buffer_fits is None:
        return algo.model_rollouts
    room = algo.model_buffer_size // (algo.model_buffer_fits * length)
    return min(algo.model_rollouts, max(room, 1))


def sample_action(state: ModelBasedState, obs: Tensor, key: Tensor) -> Tensor:
    """One draw from the policy for each row of `obs` `[B, features]`."""
    return policy_at(state, obs).sample(policy_noise(state.actor, key, len(obs))).tanh()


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


def mixed_batch(algo: MBPO, real: Ring, imagined: Ring, key: Tensor) -> Transition:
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
