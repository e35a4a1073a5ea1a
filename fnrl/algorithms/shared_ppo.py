"""PPO on several tasks at once, with a block of layers shared by each pair of tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms import ppo
from fnrl.algorithms.base import Settings
from fnrl.algorithms.common import add_ons
from fnrl.algorithms.common.policy_gradient import (
    Rows,
    actor_and_critic,
    likeliest_action,
    rows_with_advantages,
    sampled_action,
)
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.errors import FnrlError, unknown
from fnrl.core.losses import Metrics
from fnrl.core.settings import MAX_WIDTH, added_value, choice, count, swept, widths
from fnrl.core.spaces import describe_actions, observation_size
from fnrl.core.tree import take
from fnrl.data.normalizers import Experience
from fnrl.kernels.distributions import Categorical, Gaussian, sampling_noise
from fnrl.nets.mlp import ACTIVATIONS
from fnrl.nets.shared import Block, Parts, apply_parts, init_parts
from fnrl.optim.clipping import clip_by_norm
from fnrl.optim.learner import Learner, gradient

MAX_TASKS = 32  # the blocks, and so the graph, grow with the square of this
RATES = {"first": "lr_first", "shared": "lr_shared", "private": "lr_rest", "top": "lr_rest"}

Learners = dict[str, Learner]  # one for each entry of `Parts`


class Experiences(NamedTuple):
    """Each task has its own normalisers. All take the same number of steps."""

    tasks: dict[str, Experience]

    @property
    def steps(self) -> Tensor:
        return self.tasks[min(self.tasks)].steps


class SharedPPOState(NamedTuple):
    actor: Learners
    critic: Learners
    settings: Settings
    experience: Experiences


@dataclass(frozen=True, kw_only=True)
class SharedPPO(ppo.PPOSettings):
    """Each step minimises the sum of the tasks' PPO losses. Their spaces may differ.

    Spaces, rollouts and noise are dicts by task. `for_task(name)` acts in one of them.
    """

    multi_task: ClassVar[bool] = True

    activation: str = choice("elu", *ACTIVATIONS)
    first_width: int = count(64, high=MAX_WIDTH)  # of each task's own first layer
    heads: int = count(2, high=256)  # parallel MLPs in a block
    head_widths: tuple[int, ...] = widths((32, 16))  # the layers of one of those
    hidden: tuple[int, ...] = widths((64,))  # between the blocks and each task's output
    lr_first: float | None = swept(None)
    lr_shared: float | None = swept(None)
    lr_rest: float | None = swept(None)

    def check_settings(self) -> None:
        ppo.check_ppo_settings(self)
        for name in ("actor_network", "critic_network"):
            if getattr(self, name) is not None:
                raise FnrlError(
                    f"SharedPPO builds its own networks, so it takes no {name}; "
                    "size them with first_width, heads, head_widths and hidden"
                )
        if not self.head_widths:
            raise FnrlError("head_widths is empty; give it at least one layer, such as [32, 16]")

    def init(self, key: Tensor, observation_space: Any, action_space: Any) -> SharedPPOState:
        tasks = _task_names(observation_space, action_space)
        features = {task: observation_size(observation_space[task]) for task in tasks}
        block = Block((self.first_width, *self.head_widths), self.activation, self.heads)
        actors, critics = {}, {}
        for task in tasks:
            describe_actions(action_space[task])  # refuses structured ones
            task_key = random.fold_in(random.fold_in(key, "top"), task)
            actors[task], critics[task] = actor_and_critic(
                self, task_key, len(tasks) * block.outputs, action_space[task]
            )
        state = SharedPPOState(
            actor=_learners(init_parts(random.fold_in(key, "actor"), features, block, actors)),
            critic=_learners(init_parts(random.fold_in(key, "critic"), features, block, critics)),
            settings=self.setting_tensors(),
            experience=Experiences({task: self.new_experience(n) for task, n in features.items()}),
        )
        return add_ons.started(self, state, key)

    def for_task(self, task: str | None) -> "SharedPPO":
        settings = {
            entry.name: (added_value if "added" in entry.metadata else getattr)(self, entry.name)
            for entry in fields(SharedPPO)
        }
        return SharedPPO(**settings) if task is None else _InTask(**settings, task=task)

    def _acting_task(self, state: SharedPPOState) -> str:
        """The task that `act` and `greedy` are for. It goes without saying if there is only one."""
        first, *others = sorted(state.experience.tasks)
        if others:
            raise FnrlError(f"SharedPPO acts in one task at a time; call for_task({first!r}) first")
        return first

    def act_noise(self, state: SharedPPOState, key: Tensor) -> Tensor:
        top = state.actor["top"].params[self._acting_task(state)]
        return sampling_noise(key, self.num_envs, top.architecture.actions)

    def act(
        self, state: SharedPPOState, carry: Any, obs: Tensor, noise: Tensor
    ) -> tuple[Tensor, Any, Metrics]:
        action, extras = sampled_action(self._policy(state, obs), noise, self.squash)
        return action, carry, extras

    def greedy(self, state: SharedPPOState, obs: Tensor) -> Tensor:
        return likeliest_action(self._policy(state, obs), self.squash)

    def _policy(self, state: SharedPPOState, obs: Tensor) -> Categorical | Gaussian:
        task = self._acting_task(state)
        obs = state.experience.tasks[task].normalize_obs(obs)
        return apply_parts(_parts(state.actor), task, obs)

    def observe(self, state: SharedPPOState, rollout: Any) -> tuple[SharedPPOState, Metrics]:
        tasks = {
            task: experience.including(rollout[task], state.settings["gamma"])
            for task, experience in state.experience.tasks.items()
        }
        return state._replace(experience=Experiences(tasks)), {}

    def update_noise(self, state: SharedPPOState, key: Tensor) -> dict[str, Tensor]:
        return {
            task: ppo.minibatches(self, random.fold_in(key, task))
            for task in state.experience.tasks
        }

    def run_update(
        self, call: Call, state: SharedPPOState, batch: Any, noise: Any
    ) -> tuple[SharedPPOState, Metrics]:
        rows, going, rollout_metrics = call(self._prepare, state, batch)
        (state, _), metrics = call.scan(self._minibatch_step, (state, going), noise, rows)
        return state, rollout_metrics | metrics

    def _prepare(
        self, state: SharedPPOState, rollout: Any
    ) -> tuple[dict[str, Rows], Tensor, Metrics]:
        """Each task's rows to learn from, and the flag that `target_kl` clears."""
        rows, metrics = {}, {}
        for task, experience in state.experience.tasks.items():
            critic = partial(apply_parts, _parts(state.critic), task)
            rows[task], metrics[task] = rows_with_advantages(
                critic,
                experience.normalize(rollout[task]),
                state.settings,
                self.normalize_advantage,
            )
        return rows, torch.ones_like(state.settings["lr"], dtype=torch.bool), _labelled(metrics)

    def _minibatch_step(
        self, carry: tuple[SharedPPOState, Tensor], index: dict[str, Tensor], rows: dict[str, Rows]
    ) -> tuple[tuple[SharedPPOState, Tensor], Metrics]:
        state, going = carry

        def summed(nets: tuple[Parts, Parts]) -> tuple[Tensor, dict[str, Metrics]]:
            losses, by_task = [], {}
            for task in sorted(rows):
                batch = take(rows[task], index[task])
                policy, value = (apply_parts(parts, task, batch.obs) for parts in nets)
                loss, by_task[task] = ppo.objective(self, policy, value, batch, state.settings)
                losses.append(loss)
            return torch.stack(losses).sum(), by_task

        grads, total, by_task = gradient(summed, (_parts(state.actor), _parts(state.critic)))
        largest_kl = torch.stack([own["approx_kl"] for own in by_task.values()]).amax()
        metrics = _labelled(by_task) | {"loss": total, "approx_kl": largest_kl}
        actor, metrics["actor_grad_norm"] = self._step(state, state.actor, grads[0])
        critic, metrics["critic_grad_norm"] = self._step(state, state.critic, grads[1])
        moved = state._replace(actor=actor, critic=critic)
        return ppo.within_target_kl(state, moved, going, metrics)

    def _step(
        self, state: SharedPPOState, learners: Learners, grads: Parts
    ) -> tuple[Learners, Tensor]:
        """Clip all the parts' gradients as one, and then move each part at its own rate."""
        grads, norm = clip_by_norm(grads, state.settings.get("max_grad_norm"))
        moved = {
            part: learner.step(grads[part], self.rate(state, RATES[part]))[0]
            for part, learner in learners.items()
        }
        return moved, norm


@dataclass(frozen=True, kw_only=True)
class _InTask(SharedPPO):
    task: str

    def _acting_task(self, state: SharedPPOState) -> str:
        if self.task not in state.experience.tasks:
            raise unknown("task", self.task, state.experience.tasks)
        return self.task


def _task_names(observation_space: Any, action_space: Any) -> list[str]:
    by_task = isinstance(observation_space, Mapping) and isinstance(action_space, Mapping)
    if not by_task or set(observation_space) != set(action_space):
        raise FnrlError("SharedPPO takes two dicts of spaces, with the same task names as keys")
    if not 1 <= len(action_space) <= MAX_TASKS:
        raise FnrlError(f"SharedPPO takes 1 to {MAX_TASKS} tasks; got {len(action_space)}")
    return sorted(action_space)


def _learners(parts: Parts) -> Learners:
    return {part: Learner.of(nets) for part, nets in parts.items()}


def _parts(learners: Learners) -> Parts:
    return {part: learner.params for part, learner in learners.items()}


def _labelled(by_task: dict[str, Metrics]) -> Metrics:
    return {f"{task}/{name}": x for task, own in by_task.items() for name, x in own.items()}
