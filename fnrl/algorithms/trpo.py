"""Trust region policy optimisation (Schulman et al. 2015)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.algorithms.common import action_masks, add_ons, encoders, optimizer_settings
from fnrl.algorithms.common.action_masks import MaskSettings
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.algorithms.common.policy_gradient import (
    PolicySettings,
    Rows,
    actor_and_critic,
    check_policy_settings,
    likeliest_action,
    rows_with_advantages,
    sampled_action,
)
from fnrl.core.call import Call
from fnrl.core.errors import FnrlError
from fnrl.core.flat import dot, ravel, unravel
from fnrl.core.losses import Metrics
from fnrl.core.settings import choice, count, flag, positive, swept, warn_unused
from fnrl.core.tree import select
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Policy, sampling_noise
from fnrl.kernels.losses import mse
from fnrl.kernels.trust_region import (
    ConjugateGradient,
    fisher_product,
    step_size,
    surrogate,
)
from fnrl.nets.module import learned_weights, moded_layer
from fnrl.nets.net import Net
from fnrl.optim.clipping import squared_norm
from fnrl.optim.lbfgs import LBFGSState, lbfgs_init, lbfgs_update
from fnrl.optim.learner import Learner, gradient


class TRPOState(NamedTuple):
    actor: Net
    critic: Any  # a `Learner` for Adam; a `Net` for L-BFGS, which starts afresh in each update
    settings: Settings
    experience: Experience


class Origin(NamedTuple):
    """The policy before its step, on the rollout's rows. `gradient` `[P]` is the surrogate's."""

    policy: Policy
    surrogate: Tensor
    gradient: Tensor


class Trial(NamedTuple):
    """A share of the full step, and what it gives."""

    step_fraction: Tensor
    surrogate_after: Tensor
    kl: Tensor


class Search(NamedTuple):
    """A line search: the share to try next, and the trial that it has accepted, at first none."""

    fraction: Tensor
    accepted: Trial


@dataclass(frozen=True, kw_only=True)
class TRPO(MaskSettings, EncoderSettings, PolicySettings):
    """One natural-gradient step a rollout, bounded by a KL divergence. For any actions.

    `lr`, `lr_schedule` and `max_grad_norm` belong to the critic's Adam. Each network has an
    `encoder` of its own, since the critic's steps would move a shared one beyond the trust region.
    """

    lr: float = swept(1e-2)
    rollout_steps: int = count(256, high=2**20)
    max_kl: float = positive(0.01)
    damping: float = swept(0.1)
    cg_iters: int = count(10, high=1000)
    cg_tol: float = swept(1e-10)  # of the squared residual
    max_backtracks: int = count(10, high=100)  # trials in a line search, the full step included
    backtrack_coef: float = swept(0.5, high=1.0)
    accept_ratio: float = swept(0.1, high=1.0)  # of the gain that the gradient predicts
    check_kl: bool = flag(True)  # a trial must also stay within `max_kl`
    critic_fit: str = choice("adam", "lbfgs")
    critic_iters: int = count(10, high=10_000)  # Adam steps or L-BFGS trials, on the whole rollout
    l2: float = swept(1e-3)  # on the critic's weights and biases

    def check_settings(self) -> None:
        check_policy_settings(self)
        if self.critic_fit == "lbfgs":
            own = "lr", "lr_schedule", "max_grad_norm", *optimizer_settings.NAMES
            warn_unused(self, "when critic_fit is 'lbfgs'", *own)

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> TRPOState:
        wrap, inputs = encoders.one_for_each(self, observation_space)
        mask = action_masks.span_of(self, observation_space, action_space)
        actor, critic = actor_and_critic(self, key, inputs, action_space, wrap, mask)
        if layer := moded_layer(actor if self.critic_fit == "adam" else (actor, critic)):
            raise FnrlError(
                f"{layer} would change the function that a line search tries, so TRPO takes it "
                "only in critic_network with critic_fit='adam'; use LayerNorm, or PPO"
            )
        state = TRPOState(
            actor=actor,
            critic=Learner.of(critic) if self.critic_fit == "adam" else critic,
            settings=self.setting_tensors(),
            experience=encoders.new_experience(self, observation_space, mask),
        )
        return add_ons.started(self, state, key)

    def act_noise(self, state: Any, key: Tensor) -> Tensor:
        return sampling_noise(key, self.num_envs, state.actor.architecture.actions)

    def act(
        self, state: TRPOState, carry: Any, obs: Tensor, noise: Tensor
    ) -> tuple[Any, Any, Metrics]:
        policy = state.actor(state.experience.normalize_obs(obs))
        action, extras = sampled_action(policy, noise, self.squash, state.actor)
        return action, carry, extras

    def greedy(self, state: TRPOState, obs: Tensor) -> Any:
        policy = state.actor(state.experience.normalize_obs(obs))
        return likeliest_action(policy, self.squash, state.actor)

    def run_update(
        self, call: Call, state: TRPOState, batch: Transition, noise: Any
    ) -> tuple[TRPOState, Metrics]:
        rows, origin, solver, metrics = call(self._prepare, state, batch)
        state, critic_metrics = self._fit_critic(call, state, rows)
        solver, _ = call.scan(self._cg_step, solver, self.cg_iters, state, rows.obs)
        full_step, search, going, step_metrics = call(self._propose, state, origin, solver)
        for _ in range(self.max_backtracks):
            search, going = call.step(
                self._backtrack, search, state, rows, origin, full_step, where=going
            )
        state, search_metrics = call.step(self._move_actor, state, full_step, search.accepted)
        return state, metrics | critic_metrics | step_metrics | search_metrics

    def _prepare(
        self, state: TRPOState, rollout: Transition
    ) -> tuple[Rows, Origin, ConjugateGradient, Metrics]:
        rollout = state.experience.normalize(rollout)
        rows, metrics = rows_with_advantages(
            state.critic, rollout, state.settings, self.normalize_advantage
        )
        grads, value, policy = gradient(lambda actor: _gain(actor, rows), state.actor)
        origin = Origin(policy, value, ravel(grads))
        metrics |= {
            "surrogate_before": value,
            "entropy": policy.entropy().mean(),
            "actor_grad_norm": squared_norm(origin.gradient).sqrt(),
        }
        return rows, origin, ConjugateGradient.start(origin.gradient), metrics

    def _fit_critic(self, call: Call, state: TRPOState, rows: Rows) -> tuple[TRPOState, Metrics]:
        if self.critic_fit == "adam":
            return call.scan(self._adam_step, state, self.critic_iters, rows)
        fit = call(_start_lbfgs, state.critic)
        fit, metrics = call.scan(self._lbfgs_step, fit, self.critic_iters + 1, state, rows)
        return call.step(_take_critic, state, fit.point)[0], metrics

    def _adam_step(self, state: TRPOState, rows: Rows) -> tuple[TRPOState, Metrics]:
        grads, loss, _ = gradient(
            lambda net: (_critic_loss(net, rows, state.settings["l2"]), ()),
            state.critic.params,
            state.critic.key,
        )
        max_norm = state.settings.get("max_grad_norm")
        critic, norm = state.critic.step(grads, self.rate(state), max_norm)
        return state._replace(critic=critic), {"value_loss": loss, "critic_grad_norm": norm}

    def _lbfgs_step(
        self, fit: LBFGSState, state: TRPOState, rows: Rows
    ) -> tuple[LBFGSState, Metrics]:
        fit = lbfgs_update(
            lambda point: _critic_loss(unravel(point, state.critic), rows, state.settings["l2"]),
            fit,
        )
        return fit, {"value_loss": fit.value, "critic_grad_norm": squared_norm(fit.gradient).sqrt()}

    def _fisher_product(self, state: TRPOState, obs: Tensor, vector: Tensor) -> Tensor:
        """The damped Hessian of the KL on normalised `obs` `[N, features]`, times `[P]`."""
        return fisher_product(
            lambda params: unravel(params, state.actor)(obs),
            ravel(state.actor),
            vector,
            state.settings["damping"],
        )

    def _cg_step(
        self, solver: ConjugateGradient, state: TRPOState, obs: Tensor
    ) -> tuple[ConjugateGradient, tuple[()]]:
        tolerance = state.settings["cg_tol"]
        return solver.step(lambda vector: self._fisher_product(state, obs, vector), tolerance), ()

    def _propose(
        self, state: TRPOState, origin: Origin, solver: ConjugateGradient
    ) -> tuple[Tensor, Search, Tensor, Metrics]:
        """The full step `[P]`, a search along it, and whether there is a step to search."""
        size = step_size(solver.curvature(origin.gradient), state.settings["max_kl"])
        zero = torch.zeros_like(size)
        search = Search(torch.ones_like(size), Trial(zero, origin.surrogate, zero))
        metrics = {"step_size": size, "cg_residual": squared_norm(solver.residual)}
        return size * solver.solution, search, size > 0, metrics

    def _backtrack(
        self, search: Search, state: TRPOState, rows: Rows, origin: Origin, full_step: Tensor
    ) -> tuple[Search, Tensor]:
        """One trial of the line search. The output says whether another is needed."""
        settings, step = state.settings, search.fraction * full_step
        value, policy = _gain(_moved(state.actor, step), rows)
        kl = origin.policy.kl(policy).mean()  # type: ignore[arg-type]
        ratio = (value - origin.surrogate) / dot(origin.gradient, step)
        good = (ratio > settings["accept_ratio"]) & ratio.isfinite()
        if self.check_kl:
            good = good & (kl <= settings["max_kl"])
        accepted = select(good, Trial(search.fraction, value, kl), search.accepted)
        return Search(search.fraction * settings["backtrack_coef"], accepted), ~good

    def _move_actor(
        self, state: TRPOState, full_step: Tensor, trial: Trial
    ) -> tuple[TRPOState, Metrics]:
        failed = trial.step_fraction == 0
        actor = select(failed, state.actor, _moved(state.actor, trial.step_fraction * full_step))
        metrics = trial._asdict() | {"search_failed": failed.to(full_step.dtype)}
        return state._replace(actor=actor), metrics


def _gain(actor: Net, rows: Rows) -> tuple[Tensor, Policy]:
    policy = actor(rows.obs)
    return surrogate(policy, rows.sample, rows.log_prob, rows.advantage), policy


def _moved(actor: Net, step: Tensor) -> Net:
    return unravel(ravel(actor) + step, actor)


def _critic_loss(critic: Net, rows: Rows, l2: Tensor) -> Tensor:
    return mse(critic(rows.obs), rows.returns) + l2 * squared_norm(learned_weights(critic))


def _start_lbfgs(critic: Net) -> LBFGSState:
    return lbfgs_init(ravel(critic))


def _take_critic(state: TRPOState, point: Tensor) -> tuple[TRPOState, tuple[()]]:
    return state._replace(critic=unravel(point, state.critic)), ()
