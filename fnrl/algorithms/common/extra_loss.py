"""`extra_loss(nets, batch, key)`: a term that joins the loss of every network that it uses.

Its gradient is taken before an update's steps. Each learner then owes it to its own next step,
which clips the two together. A network of the loss's own is `state.extra`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from fnrl.algorithms.common.wider_states import added_field, with_field
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import added, added_value, function, function_of, warn_unused
from fnrl.core.tree import under
from fnrl.data.transition import Transition
from fnrl.nets.encoder import Encoded
from fnrl.nets.masking import Passing, unmasked
from fnrl.nets.module import AnyModule, ModuleFactory
from fnrl.nets.net import Net, Weights
from fnrl.optim.equipped import learned
from fnrl.optim.learner import Learner, gradient, map_learners


@dataclass(frozen=True, kw_only=True)
class ExtraLossSettings:
    extra_loss: Loss | None = added(function_of("nets", "batch", "key"))
    extra_network: ModuleFactory | None = added(function())  # of (features, action size)


@dataclass(frozen=True)
class _Behind:
    """A network that takes the observation itself, although an encoder comes first."""

    encoder: Net
    net: Net

    @property
    def weights(self) -> Weights:
        return self.net.weights

    def __call__(self, obs: Tensor, *others: Tensor) -> Any:
        return self.net(self.encoder(obs), *others)


@dataclass(frozen=True)
class _Extra:
    """The user's module, which takes its arguments as they are."""

    net: Net

    @property
    def weights(self) -> Weights:
        return self.net.weights

    def __call__(self, *inputs: Any) -> Any:
        return self.net.architecture.apply(self.net.weights, inputs)  # type: ignore[arg-type]


class Networks(NamedTuple):
    """What `extra_loss` gets. Without an encoder, `encoder` gives the observation back."""

    actor: Any
    critic: Any
    critics: tuple[Any, ...]
    encoder: Any
    extra: Any


def is_on(algo: Any) -> bool:
    return added_value(algo, "extra_loss") is not None


def check_settings(algo: Any) -> None:
    if not is_on(algo):
        warn_unused(algo, "without an extra_loss that uses it", "extra_network")


def with_network(algo: Any, state: Any, key: Tensor, features: int, actions: int) -> Any:
    if (factory := added_value(algo, "extra_network")) is None:
        return state
    net = Net.init(AnyModule(factory, features, actions), random.fold_in(key, "extra"))
    return with_field(state, "extra", Learner.of(net))


def before_update(algo: Any, call: Call, state: Any, batch: Transition) -> tuple[Any, Metrics]:
    """For an off-policy algorithm, which has `extra_step` as its method `_extra_step`."""
    return call.step(algo._extra_step, state, batch) if is_on(algo) else (state, {})


def extra_step(algo: Any, state: Any, batch: Transition) -> tuple[Any, Metrics]:
    return owe_gradients(algo, state, state.experience.normalize(batch))


def owe_gradients(algo: Any, state: Any, batch: Transition) -> tuple[Any, Metrics]:
    """For a normalised `[B]` batch. The loss's own network takes its step here."""
    learners = {n: getattr(state, n) for n in ("actor", "critic", "critics") if hasattr(state, n)}
    learners |= {name: own for name in ("encoder", "extra") if (own := added_field(state, name))}
    key = random.fold_in((learners.get("critic") or learners["critics"][0]).key, "extra")

    def objective(nets: dict[str, Any]) -> tuple[Tensor, Metrics]:
        return call_loss(algo.extra_loss, state.settings, _networks(nets), batch, key)

    params = map_learners(lambda learner: learner.params, learners)
    grads, value, metrics = gradient(objective, params, random.fold_in(key, "layers"))
    metrics = metrics | {"extra_loss": value}
    if own := learners.pop("extra", None):
        max_norm = state.settings.get("max_grad_norm")
        own, metrics["extra_grad_norm"] = own.step(grads.pop("extra"), algo.rate(state), max_norm)
        state = state._replace(extra=own)
    return state._replace(**map_learners(_owing, learners, grads)), metrics


def _owing(learner: Learner, grads: Net) -> Learner:
    return learner._replace(adam=replace(learner.adam, owed=learned(learner.params, grads)))


def _networks(nets: dict[str, Any]) -> Networks:
    actor: Any = nets.get("actor")
    critics, encoder = nets.get("critics") or (nets["critic"],), nets.get("encoder")
    if encoder:
        actor, *critics = (_Behind(encoder, net) for net in (actor, *critics))
    elif isinstance(whole := unmasked(outer := critics[0].architecture), Encoded):
        own = whole.encoder if whole is outer else Passing(whole.encoder, outer.mask)
        encoder = Net(under("encoder", critics[0].weights), own)
    extra = _Extra(nets["extra"]) if "extra" in nets else None
    return Networks(actor, critics[0], (*critics,), encoder or (lambda obs: obs), extra)
