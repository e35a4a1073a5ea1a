"""What the user's part of an algorithm gives on fixed inputs, whatever the run's own settings."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fnrl._version import VERSION
from fnrl.algorithms.base import Algorithm, OffPolicy
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.losses import call_with_settings
from fnrl.core.ordinary.mode import seeded
from fnrl.core.tree import named_leaves
from fnrl.engine.calls import make_call
from fnrl.envs.source import resolve
from fnrl.experiment.store.evidence.record import Probe, Row, row_of
from fnrl.nets.module import FromModule
from fnrl.training.trainer import Trainer

ROWS, INPUTS, OUTPUTS = 32, 16, 4
SETTING = 0.3  # for each swept setting that a function takes
_TINY = {"hidden": (4,), "num_envs": 2, "rollout_steps": 4, "batch_size": 8, "epochs": 1}
_TINY_REPLAY = {"buffer_size": 16, "learning_starts": 0, "train_freq": 4, "gradient_steps": 1}
_TRAINED = ("encoder", "memory", "extra_loss", "optimizer", "sampler", "combine_targets")


def probe_of_class(cls: type[Algorithm], **settings: Any) -> Probe:
    """Its outputs pass through fnrl's and torch's code, so they hold for these versions alone."""
    return Probe(partial(_one_update, cls, settings), f"{VERSION} {torch.__version__}")


def probe_of_setting(algo: Algorithm, name: str, value: Any) -> Probe | None:
    rule = type(algo)._rules().get(name)
    if name in _TRAINED:
        return probe_of_class(type(algo), **{name: value})
    if name.endswith("schedule"):
        return Probe(lambda: [row_of(map(value, torch.linspace(0, 1, 5)))])
    if name.endswith("network"):
        return Probe(partial(_network, value))
    if rule and rule.loss_inputs and "key" not in rule.loss_inputs:
        return Probe(partial(_loss, value, len(rule.loss_inputs), [*algo.swept_settings()]))
    return None


def _loss(loss: Callable[..., Any], count: int, swept: list[str]) -> Iterator[Row]:
    """Its value and its gradient. The first input is positive, as a ratio is."""
    first = _pattern(ROWS).exp().requires_grad_()
    others = (2 * _pattern(ROWS, phase=number) for number in range(1, count))
    settings = dict.fromkeys(swept, torch.tensor(SETTING))
    with torch.enable_grad(), seeded(random.key(0)):
        result = call_with_settings(loss, settings, first, *others)
        value = result[0] if isinstance(result, tuple) else result
        row = row_of([value, torch.autograd.grad(value, first)])
    yield row


def _network(factory: Any) -> Iterator[Row]:
    """With fixed weights, since torch's first ones may change with its version."""
    network = FromModule(factory, INPUTS, OUTPUTS)
    weights = network.template.weights(network.template.module)
    for name in weights.keys() - network.fixed_names():
        weights[name] = _pattern(*weights[name].shape) / math.prod(weights[name].shape[1:]) ** 0.5
    yield row_of([network.apply(weights, _pattern(ROWS, INPUTS))])


def _one_update(cls: type[Algorithm], settings: dict[str, Any]) -> Iterator[Row]:
    """The state of one tiny member after its first iteration, on a built-in task."""
    if cls.loop not in ("on_policy", "replay"):
        return
    tiny: dict[str, Any] = _TINY | (_TINY_REPLAY if issubclass(cls, OffPolicy) else {})
    names = {entry.name for entry in fields(cls)}
    algo = cls(**{name: x for name, x in tiny.items() if name in names}, **settings)
    try:
        trainer = Trainer([algo], [0], resolve("CartPole-v1"), make_call(False))
    except FnrlError:  # it needs continuous actions
        trainer = Trainer([algo], [0], resolve("Pendulum-v1"), make_call(False))
    with closing(trainer):
        trainer.advance()
        metrics = [window for _, window in trainer.drain(final=True).metrics]
        state = named_leaves(trainer.state)
    floats = [x for path, x in state.items() if x.is_floating_point() and "settings." not in path]
    yield row_of([floats, *(window[name] for window in metrics for name in sorted(window))])


def _pattern(*shape: int, phase: float = 0.0) -> Tensor:
    """Fixed values from -1 to 1, which need no generator."""
    places = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return torch.sin(2.4 * places + 1 + phase).to(torch.get_default_dtype()).reshape(shape)
