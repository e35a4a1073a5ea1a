"""The `nets` of `extra_loss(nets, batch, key)`: a state's networks, which all take observations."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fnrl.algorithms.learning import OPTIONAL, layers_key
from fnrl.algorithms.state import State
from fnrl.core.errors import FnrlError
from fnrl.core.tree import under
from fnrl.nets.encoder import Encoded
from fnrl.nets.heads import MaskAppended
from fnrl.nets.modes import training
from fnrl.nets.net import Net, Weights, layers_of, nets_in
from fnrl.nets.window import Windowed
from fnrl.optim.learner import Learner, is_learner, named_learners


@dataclass(frozen=True)
class _AfterEncoder:
    encoder: Learner
    net: Net

    @property
    def weights(self) -> Weights:
        return self.net.weights

    def __call__(self, obs: Tensor, *others: Tensor) -> Any:
        return self.net(self.encoder(obs), *others)


def networks_of(state: State) -> SimpleNamespace:
    """Each learner's network, by its field. With no encoder, `encoder` gives its input back."""
    encoder: Any = getattr(state, "encoder", ())
    extra: Any = getattr(state, "extra", ())

    def network(learner: Learner) -> Any:
        is_encoded = encoder and isinstance(learner.params, Net)
        return _AfterEncoder(encoder, learner.params) if is_encoded else learner.params

    nets: dict[str, Any] = {"actor": None, "critic": None}
    for name in set(getattr(state, "_fields", ())) - set(OPTIONAL):
        if is_learner(part := getattr(state, name)):
            nets[name] = network(part)
        elif type(part) is tuple and part and all(map(is_learner, part)):
            nets[name] = tuple(map(network, part))
    nets["critic"] = nets.setdefault("critics", (nets["critic"],))[0]
    nets["encoder"] = encoder.params if encoder else _encoder_within(nets["critic"])
    layers = (x for net in nets_in(state) for x in layers_of(net.architecture))
    if any(isinstance(layer, Windowed) and layer.encoder for layer in layers):
        nets["encoder"] = _no_shared_encoder
    return SimpleNamespace(**nets, extra=extra.params if extra else None)


def without_new_statistics(state: State, key: Tensor) -> AbstractContextManager[Any]:
    """The learners are in training mode, but only `extra` keeps what its buffers have moved."""
    learners = [learner for path, learner in named_learners(state).items() if path != "extra"]
    return training(learners, layers_key(key, "extra_loss"))


def _no_shared_encoder(obs: Tensor) -> Tensor:
    raise FnrlError(
        "with actor_keys or critic_keys each network has an encoder of its own, so extra_loss has "
        "no nets.encoder; call nets.actor or nets.critic, or drop the keys"
    )


def _encoder_within(critic: Net | None) -> Any:
    """DQN's encoder is a part of its Q network."""
    outer = critic.architecture if isinstance(critic, Net) else None
    mask = getattr(outer, "mask", None)
    while hasattr(outer, "body") and not isinstance(outer, Encoded):
        outer = outer.body  # type: ignore[union-attr]
    if critic is None or not isinstance(outer, Encoded):
        return lambda obs: obs
    encoder = MaskAppended(outer.encoder, mask) if mask else outer.encoder
    return Net(under("encoder", critic.weights), encoder)
