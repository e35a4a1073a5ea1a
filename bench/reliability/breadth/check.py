"""Runs a case for an ensemble, and compares each member with plain torch."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from bench.reliability.breadth import networks, policies, representations, values  # noqa: F401
from bench.reliability.breadth.case import CASES, Batch, random_batch
from fnrl import FnrlError
from fnrl.core import random
from fnrl.core.ordinary.draws import drawing
from fnrl.core.ordinary.mode import ordinary_torch
from fnrl.core.tree import stack, take, tree_map
from fnrl.engine.calls import make_call
from fnrl.engine.cuda.first_call import Miscompiled
from fnrl.engine.reproducible import reproducible
from fnrl.nets.modes import Training
from fnrl.nets.module import AnyModule
from fnrl.nets.module_calls import PREFIX, Template
from fnrl.nets.module_tensors import registered
from fnrl.parts import Net, gradient

MEMBERS = 3
TOLERANCE = 3e-4  # as a share of the largest number in a result, in float32
FAILURES = ("wrong", "crashed")


def report(compile: bool | str, device: str, name: str) -> str:
    """Prints a line for a case, and gives its outcome."""
    with reproducible("float32", device):
        if compile == "triton":
            from tests.engine.triton.device import interpreted_call

            with interpreted_call(sums_may_vary=True) as (call, _):
                outcome, detail = check(name, call)
        else:
            outcome, detail = check(name, make_call(compile, device), device)
    print(f"{name:<28}{outcome:<20}{detail}".rstrip(), flush=True)
    return outcome


def check(name: str, call: Any, device: str = "cpu") -> tuple[str, str]:
    """The outcome, and what there is to say of it. `call` must not have compiled anything yet."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        modules, batches = zip(
            *((CASES[name](), random_batch()) for _ in range(MEMBERS)), strict=True
        )
        keys = random.keys(range(MEMBERS))
        expected = [_plain(*member) for member in zip(modules, batches, keys, strict=True)]
    architecture = AnyModule(lambda *_: CASES[name](), 0, 0)

    def update(weights: dict[str, Tensor], batch: Batch, key: Tensor) -> dict[str, Tensor]:
        net = Net(weights, architecture)
        grads, loss, _ = gradient(lambda net: (net(batch), ()), net, key)
        return grads.weights | {"loss": loss}

    given = stack([Template(module).weights(module) for module in modules]), stack(batches), keys
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            _ = architecture.template
            actual = call(update, *tree_map(lambda x: x.to(device), given))
    except Exception as error:
        kind = "refused" if isinstance(error, FnrlError) else "crashed"
        return "wrong" if isinstance(error, Miscompiled) else kind, _brief(error)
    for member, wanted in enumerate(expected):
        found = tree_map(Tensor.cpu, take(actual, member))
        allowed = TOLERANCE * max(x.abs().max() for part, x in wanted.items() if part != "loss")
        for part, x in wanted.items():
            gap = (found[part] - x).abs().max()
            if not gap <= (TOLERANCE * (1 + x.abs()) if part == "loss" else allowed):
                return "wrong", f"{part} of member {member} is off by {gap:.3g}"
    if fallback := next((each.fallback for each in call.compilations if each.fallback), None):
        return "falls back", fallback
    if loops := [each.message for each in warned if "batching rule" in str(each.message)]:
        return "loops over members", str(loops[0]).partition("rule for ")[2].split()[0]
    return "fast", ""


def _plain(module: nn.Module, batch: Batch, key: Tensor) -> dict[str, Tensor]:
    """The loss, each parameter's gradient, and each buffer's old value less its new one.

    A case that draws is run again with the member's random numbers, still without `vmap`.
    """
    generator = torch.get_rng_state()
    loss = (moved := copy.deepcopy(module))(batch)
    if not generator.equal(torch.get_rng_state()):
        with ordinary_torch(), drawing(Training((), key).next_key):
            loss = (moved := copy.deepcopy(module))(batch)
    loss.backward()
    before, after = registered(module), registered(moved)
    changes = {n: before[n] - x if x.grad is None else x.grad for n, x in after.items()}
    return {PREFIX + n: x.detach() for n, x in changes.items()} | {"loss": loss.detach()}


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.240}"
