"""The `encoder` setting: a network between the observation and an algorithm's own networks.

A shared one is `state.encoder`. With none, the state lacks that field, and each function here
changes nothing.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Algorithm, OnPolicy
from fnrl.algorithms.common.critics import Regression
from fnrl.algorithms.common.wider_states import added_field, with_field
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.masks import ENTRY, MaskSpan
from fnrl.core.settings import added, added_value, choice
from fnrl.core.spaces import is_image, observation_size, observation_spans
from fnrl.data.normalizers import Experience, SpanMoments
from fnrl.data.transition import Transition
from fnrl.nets.cnn import CNN
from fnrl.nets.encoder import Encoded, EncoderFactory, users_encoder
from fnrl.nets.masking import Passing
from fnrl.nets.module import FromModule
from fnrl.nets.net import Architecture, Net
from fnrl.optim.learner import Learner, gradient

SharedEncoder = Learner | tuple[()]


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    encoder: str | EncoderFactory | None = added(choice("cnn", or_function=True))


def architecture(algo: Algorithm, space: Space) -> CNN | FromModule | None:
    chosen = added_value(algo, "encoder")
    if chosen is None and str(getattr(algo, "encoder", None)).lower() == "cnn":
        warnings.warn(
            f"{type(algo).__name__} declares its own `encoder`, so fnrl builds none; for fnrl's "
            "CNN, drop that declaration and pass encoder='cnn'",
            RuntimeWarning,
            stacklevel=1,
        )
    if chosen == "cnn":  # it starts as the algorithm's own networks do
        return CNN.of(space, math.sqrt(2) if isinstance(algo, OnPolicy) else None)
    return None if chosen is None else users_encoder(chosen, space)


def new_shared(
    algo: Algorithm, key: Tensor, space: Space, mask: MaskSpan | None = None
) -> tuple[SharedEncoder, int]:
    """It, and the number of inputs that the algorithm's own networks then have.

    It hands any mask on, after those.
    """
    if (encoder := architecture(algo, space)) is None:
        return (), observation_size(space)
    net = Net.init(Passing(encoder, mask) if mask else encoder, random.fold_in(key, "encoder"))
    return Learner.of(net), encoder.outputs


def with_shared(state: Any, encoder: SharedEncoder) -> Any:
    return with_field(state, "encoder", encoder)


def one_for_each(algo: Algorithm, space: Space) -> tuple[Callable[[Architecture], Any], int]:
    """What puts an encoder of its own before a body, and the number of that body's inputs."""
    if (encoder := architecture(algo, space)) is None:
        return lambda body: body, observation_size(space)
    return lambda body: Encoded(encoder, body), encoder.outputs


def new_experience(algo: Algorithm, space: Space, mask: MaskSpan | None = None) -> Experience:
    """`normalize_obs` never covers a mask, and before an encoder only floating-point vectors."""
    experience = algo.new_experience(observation_size(space))
    has_encoder = added_value(algo, "encoder") is not None
    if not (has_encoder or mask) or "obs" not in experience.moments:
        return experience
    spans = tuple(
        (span.start, span.stop)
        for path, leaf, span in observation_spans(space)
        if not (mask and path[:1] == (ENTRY,))
        and (not has_encoder or (np.issubdtype(leaf.dtype, np.floating) and not is_image(leaf)))
    )
    others = {name: x for name, x in experience.moments.items() if name != "obs"}
    return experience._replace(
        moments=others | ({"obs": SpanMoments.start(spans)} if spans else {})
    )


def weights_of(state: Any) -> Net | tuple[()]:
    return state.encoder.params if added_field(state, "encoder") else ()


def through(encoder: Net | tuple[()], obs: Tensor) -> Tensor:
    return encoder(obs) if encoder else obs


def encoded(state: Any, obs: Tensor) -> Tensor:
    """What the actor and the critics take, for normalised `obs` `[..., features]`."""
    return through(weights_of(state), obs)


def perceived(state: Any, obs: Tensor) -> Tensor:
    """The same for `obs` as the environment gave it."""
    return encoded(state, state.experience.normalize_obs(obs))


def step(state: Any, grads: Any, lr: Tensor) -> tuple[Any, Metrics]:
    if not grads:
        return state, {}
    encoder, norm = state.encoder.step(grads, lr, state.settings.get("max_grad_norm"))
    return state._replace(encoder=encoder), {"encoder_grad_norm": norm}


def learn_from_critics(
    state: Any, batch: Transition, regression: Regression
) -> tuple[Any, Transition, Metrics]:
    """Step it down the sum of the critics' losses, and never the actor's (Yarats et al. 2021).

    Also gives the normalised `batch` with `obs` as it was encoded before the step.
    """
    if not weights_of(state):
        return state, batch, {}

    def objective(encoder: Net) -> tuple[Tensor, Tensor]:
        obs = encoder(batch.obs)
        first, *others = (
            regression.error(critic(obs, batch.action))[0] for critic in state.critics
        )
        return sum(others, first), obs

    grads, _, obs = gradient(objective, state.encoder.params, state.encoder.key)
    state, metrics = step(state, grads, regression.lr)
    return state, batch._replace(obs=obs), metrics
