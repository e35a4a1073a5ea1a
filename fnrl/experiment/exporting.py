"""Writes a policy as a file that needs nothing of fnrl."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from fnrl.core.errors import missing_extra
from fnrl.core.tree import tree_map


def export(
    policy: nn.Module, given: dict[str, Any], named: dict[str, Any], action_space: Space, path: Any
) -> None:
    """`given` has examples of its positional inputs, and `named` of its keywords."""
    is_onnx = isinstance(path, str | Path) and Path(path).suffix.lower() == ".onnx"
    if is_onnx and not find_spec("onnxscript"):
        raise missing_extra("ONNX", "onnx")
    batch = torch.export.Dim("batch")
    shapes = tree_map(lambda _: {0: batch}, given | named)
    program = torch.export.export(policy, (*given.values(),), named, dynamic_shapes=shapes)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's own
        program = program.run_decompositions({})  # torch 2.11 cannot store a network's `vmap`
    if is_onnx:
        _save_onnx(program, given | named, action_space, Path(path))
    else:
        torch.export.save(program, path)


def _save_onnx(program: Any, given: dict[str, Any], action_space: Space, path: Path) -> None:
    """A nested input or output is named by its path, such as `obs.goal`."""

    def names(tree: dict[str, Any]) -> list[str]:
        return [name for name, _ in _in_order(tree)]

    memory = {"next_memory": given["memory"]} if "memory" in given else {}
    outputs = {"action": example(action_space, torch.device("cpu"))} | memory
    logger = logging.getLogger("torch.onnx")  # it lists the optional libraries that are absent
    with ExitStack() as undo, warnings.catch_warnings(action="ignore", category=FutureWarning):
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        named = {"input_names": names(given), "output_names": names(outputs)}
        converted: Any = torch.onnx.export(program, dynamo=True, verbose=False, **named)  # type: ignore[arg-type]
    converted.save(path)


def _in_order(tree: Any, *path: Any) -> Iterator[tuple[str, Tensor]]:
    """As torch flattens a tree, which keeps a dict's own order."""
    if isinstance(tree, Tensor):
        yield ".".join(map(str, path)), tree
        return
    for name, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _in_order(part, *path, name)


def example(space: Any, device: torch.device) -> Any:
    """A batch of two of its values."""
    if isinstance(space, spaces.Dict):
        return {name: example(part, device) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(example(part, device) for part in space)
    return torch.from_numpy(np.zeros((2, *space.shape), space.dtype)).to(device)
