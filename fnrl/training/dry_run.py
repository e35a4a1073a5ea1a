"""Finds the settings that an algorithm uses, by training one member for a moment on made-up steps.

A static setting is used if the code reads it. A swept one is used if its tensor reaches the state.
"""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm, OffPolicy
from fnrl.algorithms.mbpo import FEWEST_ROWS
from fnrl.core import random
from fnrl.core.losses import settings_taken
from fnrl.core.reachable import Reachable, leaving_no_mark
from fnrl.core.tree import leaves, named_leaves, take, tree_map
from fnrl.core.user_code import users_fields
from fnrl.data.samplers.base import DISCOUNT, WEIGHT
from fnrl.engine.reproducible import reproducible
from fnrl.envs.decisions import Decision
from fnrl.envs.generators import generators_kept
from fnrl.envs.source import EnvSource
from fnrl.envs.tensor.env import EnvState
from fnrl.nets.module import learned_weights
from fnrl.nets.net import nets_in
from fnrl.optim.learner import Learner, named_learners
from fnrl.optim.optimizers import DEFAULT
from fnrl.training.choosers import Greedy
from fnrl.training.donation import rehearsal_for, stale_use
from fnrl.training.extra_reach import ExtraReach
from fnrl.training.influence import Influence, Rehearsal
from fnrl.training.interventions import intervened, next_intervention
from fnrl.training.loop_state import LoopState
from fnrl.training.reads import EVERY, watching
from fnrl.training.sources import Sources, seen_by
from fnrl.training.trainer import Trainer

# The most of each that a cheap dry run takes.
SMALL = {"num_envs": 4, "rollout_steps": 16, "batch_size": 16, "train_freq": 8, "gradient_steps": 1}
SMALL |= {"buffer_size": 64, "model_buffer_size": 64, "model_rollouts": 4, "model_epochs": 1}
SMALL |= {"rollout_length": 1, "dual_steps": 1, "max_backtracks": 2, "sequence_length": 4}

# Some settings only put something in the state or in a batch, which must then be used.
NETWORKS = {"encoder": "encoder", "memory": "memory", "extra_network": "extra"}
NORMALIZERS = {"normalize_obs": "moments.obs", "normalize_reward": "moments.return"}
SAMPLED = {
    f"extras.{DISCOUNT}": ("n_step", "bootstrap with parts.discount"),
    f"extras.{WEIGHT}": ("prioritized", "weigh each row's loss by parts.row_weights"),
}
FOR_UPDATES = {"extra_loss", "critic_head"}  # `init` only makes room for them
OPTIMIZER_SETTINGS = ("weight_decay", "adam_eps", "adam_beta1", "adam_beta2")
_DATA, _PLAIN_ADAM = "the environment's data", "the defaults of Adam"


class Usage(NamedTuple):
    """What a dry run has shown.

    Attributes:
        used: the settings that shape training.
        reported: the swept ones that reach at least a metric.
        from_self: the swept ones that are read from the algorithm itself, after `init`.
        remedies: for some that are not used, what an update would have to do.
        stale_use: the refusal of an update that uses a carry after a step has overwritten it.
        may_vary: whether the user's code has changed Python state, or could have.
    """

    used: set[str]
    reported: set[str]
    from_self: set[str]
    remedies: dict[str, str]
    stale_use: str | None
    may_vary: bool


def capped(algo: Algorithm, limits: dict[str, int]) -> Algorithm:
    sizes = {name: x for name, x in algo.settings().items() if type(x) is int and name in limits}
    return algo.replace(**{name: min(size, limits[name]) for name, size in sizes.items()})


@contextmanager
def made_up(algo: Algorithm, env: Sources) -> Iterator[tuple[Algorithm, Sources]]:
    """Forms of both for training that neither makes nor steps `env`, and leaves no mark."""
    algo = capped(algo, {"hindsight": 0})  # it would make the environment
    blank = tree_map(lambda source: _Blank.like(seen_by(algo, source)), env)
    with (
        reproducible(str(torch.get_default_dtype()).removeprefix("torch.")),
        generators_kept(),
        warnings.catch_warnings(action="ignore"),
        leaving_no_mark(algo),
    ):
        yield algo, blank


def dry_run(algo: Algorithm, env: Sources) -> Usage:
    with (
        made_up(algo, env) as (algo, blank),
        Influence(NORMALIZERS | {_PLAIN_ADAM: "settings"}) as influence,
        watching(algo, influence, reach := ExtraReach()) as read,
    ):
        algo.__post_init__()  # a user's may work something out from a setting
        call = rehearsal_for(algo)(influence, SAMPLED)
        with closing(Trainer([algo], [0], blank, call)) as trainer:
            at_first = read - FOR_UPDATES
            read.clear()
            _label(trainer.current, influence)
            reachable = Reachable((algo, trainer.state))
            state, log = rehearse(trainer, call)
            may_vary = reachable.may_vary()
            influence.note(intervened(algo, state, random.key(0)), ())
    remedies, used = _remedies(algo, state, influence), at_first | read | influence.decisive
    if missed := sorted({path.partition(".")[0] for path in reach.needs - reach.stepped}):
        remedies["extra_loss"] = f"add self.extra_term to the objective of {' and '.join(missed)}"
    used |= {*algo.settings()} if EVERY in used else set()
    if callable(intervention := algo.settings().get("intervention")):  # it may branch on values
        used |= settings_taken(intervention, 2)
    # Code that uses the tensor may well ask the algorithm whether the setting is None.
    optional = {name for name, rule in algo._rules().items() if rule.optional}
    from_self = (read & algo.swept_settings().keys()) - (optional & influence.decisive)
    stale = stale_use(influence, (state, log))
    return Usage(used - remedies.keys(), influence.reported, from_self, remedies, stale, may_vary)


def _label(loop: LoopState, influence: Influence) -> None:
    influence.label([collecting.env.obs for collecting in loop.collectors], _DATA)
    for path, leaf in named_leaves(loop.state).items():
        influence.label(leaf, *(name for name, home in NORMALIZERS.items() if home in path))
    for leaf in leaves([learner.adam.settings for learner in _unchosen(loop.state)]):
        if not influence.labels_of(leaf):
            influence.label(leaf, _PLAIN_ADAM)


def rehearse(trainer: Trainer, call: Rehearsal) -> tuple[Any, Any]:
    """The first iteration that learns, and greedy acting. Gives the state and the log."""
    algo, loop, influence = trainer.algo, trainer.current, call.influence
    length, stage_at = trainer.loop.iteration_steps, trainer.loop.stage
    steps = algo.learning_starts // length * length if isinstance(algo, OffPolicy) else 0
    for _ in range(FEWEST_ROWS // length if algo.loop == "model_based" else 0):
        loop, _ = trainer.iteration(stage_at(0).learn, call, loop)
    loop, log = trainer.iteration(stage_at(steps).learn, call, loop)
    if stage_at(steps).further:
        loop, log = trainer.loop.further_update(call, loop)
    if call.questions:
        call.answer = False
        loop, _ = trainer.iteration(stage_at(steps + length).learn, call, loop)
    for collector, collecting in zip(trainer.collectors.values(), loop.collectors, strict=True):
        greedy = Greedy(collector.actor.algo, algo.num_envs)
        memory = call(greedy.start, loop.state, loop.sampling)
        influence.note(call(greedy.choose, loop.state, memory, collecting.env.obs), ())
    next_intervention(algo, steps)
    return take(loop.state, 0), log


def _remedies(algo: Algorithm, state: Any, influence: Influence) -> dict[str, str]:
    """For each setting that is read, and yet does not do its work."""
    found = {}
    for name in NORMALIZERS.keys() - influence.decisive:
        if getattr(algo, name):
            found[name] = "pass each batch through state.experience.normalize"
    for label in (SAMPLED.keys() & influence.reported) - influence.decisive:
        name, remedy = SAMPLED[label]
        found |= dict.fromkeys((name, "sampler"), remedy)
    for name, part in NETWORKS.items():
        weights = [learned_weights(net) for net in nets_in(getattr(state, part, ()))]
        if any(weights) and _DATA not in influence.labels_of(weights):
            found[name] = f"use state.{part} in a loss and step it, or freeze its weights"
    if _unchosen(state):
        lost = OPTIMIZER_SETTINGS if _PLAIN_ADAM in influence.decisive else ()
        for name in {"optimizer", *lost} - users_fields(type(algo)):
            found[name] = "make each network's learner by self.new_learner(net), not Learner.of"
    return found


def _unchosen(state: Any) -> list[Learner]:
    """The learners of networks that were given no optimiser."""
    learners = named_learners(state).values()
    return [x for x in learners if x.adam.optimizer is DEFAULT and nets_in(x.params)]


class _Blank(EnvSource):
    """An environment's spaces, without the environment."""

    @classmethod
    def like(cls, source: EnvSource) -> "_Blank":
        unmade: dict[str, Any] = {"tensor": _BlankBatch, "make": None, "vector_size": None}
        return replace(cls(**vars(source)), images=(), **unmade)

    def tensor_batch(self, num_envs: int) -> Any:
        return _BlankBatch(num_envs, self.features, self.decision)


@dataclass(frozen=True)
class _BlankBatch:
    """Every feature is over 1, so every action is legal. The reward depends on the action."""

    num_envs: int
    features: int
    decision: Decision

    def start(self, key: Tensor) -> EnvState:
        obs = random.uniform(key, (self.num_envs, self.features), 1, 2)
        return EnvState((), obs, key, key, summed=self._summed(obs))

    def step(self, before: EnvState, action: Any) -> tuple[EnvState, tuple[Tensor, ...]]:
        reward = before.obs[:, 0] + 0 * sum(part.sum() for part in leaves(action))
        after = before._replace(obs=1 + (7.3 * before.obs) % 1)
        after = after._replace(summed=self._summed(after.obs))
        return after, (after.obs, reward, *torch.zeros(2, self.num_envs, dtype=torch.bool))

    def _summed(self, obs: Tensor) -> Any:
        return obs[:, :1].repeat(1, self.decision.columns) if self.decision.columns else ()
