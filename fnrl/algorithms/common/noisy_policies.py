"""PPO's ratio for a policy with Dropout or BatchNorm, which acts in one mode and learns in another.

The stored log-probability is of the acting mode, so the ratio would leave 1 before any weight had
moved. In its place comes that of the update's first weights in training mode, on the same rows
and with the same random draws. The ratio then measures only what has been learned.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fnrl.algorithms.learning import Past, features, layers_key
from fnrl.algorithms.state import WithActor
from fnrl.data.transition import Transition
from fnrl.nets.modes import training
from fnrl.nets.module import learned_weights, moded_layer
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, map_learners


def first_weights(state: WithActor) -> Any:
    """The policy's learned weights, if it has a layer with two modes; or else nothing."""
    parts = _policy_parts(state)
    if not moded_layer(parts):
        return ()
    return map_learners(lambda learner: learned_weights(learner.params), parts)


def with_first_log_prob(
    state: WithActor, weights: Any, batch: Transition, past: Past, key: Tensor
) -> Transition:
    """`key` is the one that `descend` gets. Buffers are as they are now."""

    def restored(learner: Learner, first: Any) -> Learner:
        net: Net = learner.params
        return learner._replace(params=replace(net, weights=net.weights | first))

    parts = map_learners(restored, _policy_parts(state), weights)
    state = state._replace(**parts)
    with training(parts, layers_key(key, "actor")):
        policy = state.actor(features(state, batch.obs, past).actor)
    log_prob = policy.log_prob(batch.extras["sample"])
    return batch._replace(extras=batch.extras | {"log_prob": log_prob})


def _policy_parts(state: WithActor) -> dict[str, Any]:
    return {name: getattr(state, name) for name in ("actor", "encoder", "memory")}
