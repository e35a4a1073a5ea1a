"""Reads the golden vectors, and moves their networks into and out of fnrl's states."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box

from fnrl import Transition, random
from fnrl.optim.learner import Learner

KEY = random.key(0)  # no vector has a part that draws from it
FOLDER = Path(os.environ.get("FNRL_REFERENCE") or Path(__file__).parents[1] / "reference").resolve()


def tensors(value):
    """Arrays become tensors. Dicts, lists of dicts, text, None and settings keep their form."""
    if isinstance(value, dict):
        return {name: part if name == "hyper" else tensors(part) for name, part in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [tensors(part) for part in value]
    return value if value is None or isinstance(value, str) else torch.tensor(value)


def read(case):
    return tensors(json.loads((FOLDER / f"{case}.json").read_text()))


def sizes(weights):
    """Inputs, hidden widths and outputs of a stored MLP."""
    layers = [weights[f"{i}.weight"] for i in range(sum(n.endswith(".weight") for n in weights))]
    return (layers[0].shape[1], *(len(layer) for layer in layers))


def network_settings(case, weights):
    return {"hidden": sizes(weights)[1:-1], "activation": case["activation"]}


def box(size):
    return Box(-1, 1, (size,), np.float64)


def spaces(batch):
    return box(batch["obs"].shape[-1]), box(batch["action"].shape[-1])


def transitions(batch, **extras):
    """A stored batch as a `Transition`."""
    truncated = batch.get("truncated", torch.zeros_like(batch["terminated"]))
    fields = (batch[name] for name in ("obs", "action", "reward", "next_obs", "terminated"))
    return Transition(*fields, truncated, extras)


def loaded(holder, weights):
    """A `Net` or `Learner` with the stored weights in place of its own."""
    if isinstance(holder, Learner):
        return Learner.of(loaded(holder.params, weights))
    assert {n: w.shape for n, w in holder.weights.items()} == {
        n: w.shape for n, w in weights.items()
    }
    return replace(holder, weights=weights)


def assert_matches(actual, expected):
    """To 1e-8. `actual` may be a `Net` or a `Learner`; an expected None is a skipped step."""
    if expected is None:
        assert actual.isnan().all()
        return
    actual = actual.params if isinstance(actual, Learner) else actual
    torch.testing.assert_close(getattr(actual, "weights", actual), expected, atol=1e-8, rtol=0)
