"""Deep Q-learning (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import OffPolicy, Settings
from fnrl.algorithms.common import action_masks, add_ons, encoders, extra_loss
from fnrl.algorithms.common.action_masks import MaskSettings
from fnrl.algorithms.common.add_ons import AddOnSettings
from fnrl.algorithms.common.critics import Regression, bootstrapped, fit_critic
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.algorithms.common.extra_loss import ExtraLossSettings
from fnrl.algorithms.common.sampled_rows import ReplaySettings, check_replay_settings
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Loss, Metrics
from fnrl.core.settings import added_value, count, flag, loss, positive, refuse_unused, swept
from fnrl.core.spaces import describe_actions, observation_size, one_line
from fnrl.core.tree import Static, tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import pick
from fnrl.kernels.exploration import epsilon_greedy, legal_choice, linear_epsilon
from fnrl.kernels.losses import mse
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner
from fnrl.optim.polyak import periodic, polyak


class DQNState(NamedTuple):
    critic: Learner  # gives a value for each action
    target: Net
    choices: Static[int]
    settings: Settings
    experience: Experience
    updates: Tensor


@dataclass(frozen=True, kw_only=True)
class DQN(
    MaskSettings, EncoderSettings, ExtraLossSettings, ReplaySettings, AddOnSettings, OffPolicy
):
    """Q-learning from replay with a target network, for discrete actions."""

    batch_size: int = count(64, high=2**20)
    tau: float = swept(1.0, high=1.0)  # 1 copies the Q network into its target
    target_interval: int = count(250)  # updates between moves of the target
    double: bool = flag(False)  # the Q network picks the action that the target values
    epsilon_start: float = swept(1.0, high=1.0)
    epsilon_end: float = swept(0.05, high=1.0)
    epsilon_fraction: float = positive(0.1)  # the share of `schedule_steps` between the two
    critic_loss: Loss = loss(mse)  # of (q, target)

    def check_settings(self) -> None:
        refuse_unused(self, "in DQN, whose Q network is critic_network", "actor_network")
        add_ons.check_settings(self, "critic_network")
        check_replay_settings(self)

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> DQNState:
        actions = describe_actions(action_space)
        if not actions.discrete:
            raise FnrlError(
                f"DQN needs Discrete actions, but the environment has {one_line(action_space)}; "
                "use SAC, TD3 or PPO"
            )
        wrap, inputs = encoders.one_for_each(self, observation_space)
        mask = action_masks.span_of(self, observation_space, action_space)
        body = action_masks.legal(wrap(self.body(self.critic_network, inputs, actions.size)), mask)
        critic = Net.init(body, random.fold_in(key, "critic"))
        width = observation_size(observation_space) + action_masks.added_size(mask)
        if mask and critic(torch.ones(1, width)).shape[-1] != actions.size:
            raise FnrlError(
                f"action_mask=True needs a Q network with one output for each action, which "
                f"{type(self).__name__} lacks; read the mask from an entry of the observation"
            )
        state = DQNState(
            critic=Learner.of(critic),
            target=tree_map(torch.clone, critic),
            choices=Static(actions.size),
            settings=self.setting_tensors(),
            experience=encoders.new_experience(self, observation_space, mask),
            updates=torch.tensor(0),
        )
        inner_mask = action_masks.after_encoder(mask, added_value(self, "encoder"), inputs)
        features = inputs + action_masks.added_size(inner_mask)
        state = extra_loss.with_network(self, state, key, features, actions.size)
        return add_ons.started(self, state, key)

    def act_noise(self, state: DQNState, key: Tensor) -> tuple[Tensor, Tensor]:
        """`[E]` each: a random action, and the uniform draw that decides whether to take it."""
        other = random.randint(key, (self.num_envs,), state.choices.value)
        return other, random.uniform(random.fold_in(key, "explore"), (self.num_envs,))

    def act(
        self, state: DQNState, carry: Any, obs: Tensor, noise: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Any, Metrics]:
        (other, uniform), epsilon = noise, self._epsilon(state)
        if self._may_rule_out:
            values = state.critic(state.experience.normalize_obs(obs))
            if values.shape == (*other.shape, state.choices.value):  # a subclass may have others
                # Where it is below epsilon, the draw is again uniform.
                other = legal_choice(other, values != -torch.inf, uniform / epsilon)
        return epsilon_greedy(self.greedy(state, obs), other, uniform, epsilon), carry, {}

    @property
    def _may_rule_out(self) -> bool:
        """Whether the Q network may give an illegal action the value `-inf`."""
        return bool(added_value(self, "action_mask") or self.critic_network)

    def greedy(self, state: DQNState, obs: Tensor) -> Tensor:
        return state.critic(state.experience.normalize_obs(obs)).argmax(-1)

    def _epsilon(self, state: DQNState) -> Tensor:
        """The chance of a uniform action."""
        settings = state.settings
        progress = (1 - self.remaining(state)) / settings["epsilon_fraction"]
        scheduled = linear_epsilon(settings["epsilon_start"], settings["epsilon_end"], progress)
        return torch.where(self.warming_up(state), 1.0, scheduled)

    def run_update(
        self, call: Call, state: DQNState, batch: Transition, noise: Any
    ) -> tuple[DQNState, Metrics]:
        state, extra_metrics = extra_loss.before_update(self, call, state, batch)
        state, metrics = call.step(self._gradient_step, state, batch)
        return state, extra_metrics | metrics

    _extra_step = extra_loss.extra_step

    def _gradient_step(self, state: DQNState, batch: Transition) -> tuple[DQNState, Metrics]:
        """Step the Q network, then move its target if that is due."""
        batch, settings = state.experience.normalize(batch), state.settings
        tau = periodic(settings["tau"], state.updates, self.target_interval)
        critic, metrics = fit_critic(
            state.critic,
            lambda q: pick(q(batch.obs), batch.action),
            Regression.of(self, state, batch, self._critic_target(state, batch), rate="lr"),
        )
        target = polyak(state.target, critic.params, tau)
        state = state._replace(critic=critic, target=target, updates=state.updates + 1)
        return state, metrics | {"epsilon": self._epsilon(state)}

    def _critic_target(self, state: DQNState, batch: Transition) -> Tensor:
        """`[B]`: what the Q network learns for a normalised batch."""
        next_value = self._target_value(state, batch.next_obs)
        return bootstrapped(self, state, batch, next_value)

    def _target_value(self, state: DQNState, obs: Tensor) -> Tensor:
        """`[B]`: the target network's value of the best action, for normalised observations."""
        values = state.target(obs)
        best = pick(values, state.critic(obs).argmax(-1)) if self.double else values.amax(-1)
        # An episode's last observation may allow no action.
        return torch.where(best == -torch.inf, 0.0, best) if self._may_rule_out else best
