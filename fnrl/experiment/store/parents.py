"""A run's own copy of what its parents had learned, and starting a new trainer from it.

What a state has learned is told from its tensors' paths, so that a stored one needs no code.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.core.tree import named_leaves
from fnrl.experiment.store.files import read_tensors, write_tensors, writing
from fnrl.experiment.store.identity import ParentRecord, to_json
from fnrl.experiment.store.manifest import Manifest
from fnrl.experiment.store.upgrade import lacking_tensors

FILES = "parents-*.safetensors*"


class TensorName(NamedTuple):
    """A network and one of its weights, or a tensor that is a part by itself."""

    part: str
    weight: str = ""

    def __str__(self) -> str:
        """As in `member.params`."""
        return f"{self.part}.{self.weight}" if self.weight else self.part


def learned(stacked: Mapping[str, Tensor]) -> dict[TensorName, Tensor]:
    """Of tensors `[members, ...]` by path: all but optimisers, settings, counts and episodes."""
    found = {}
    for path, x in stacked.items():
        part, _, weight = path.partition(".weights.")
        words = part.split(".")
        owners = set(takewhile(lambda word: word != "params", words))  # a task's name may follow
        is_count = x.ndim == 1 and not x.is_floating_point() and words[-1] != "rows"
        is_episode = "experience" in words and words[-1] == "discounted"
        if owners & {"adam", "settings"} and not {"experience", "moments"} <= owners:
            continue
        if weight or not (is_count or is_episode):
            found[TensorName(".".join(word for word in words if word != "params"), weight)] = x
    return found


def held_by(settings: Mapping[str, Any]) -> set[TensorName]:
    """The tensors that these settings dictate, though others let them be learned."""
    held = {
        "temperature": settings.get("alpha_lr") == 0,
        "exploration.log_std": settings.get("sde_schedule") is not None,
    }
    return {TensorName(part) for part, is_held in held.items() if is_held}


def env_key(manifest: Manifest, env: str) -> str:
    """The same for an environment under any name."""
    given = to_json([[task, x.source, x.kwargs] for task, x in manifest.environments[env].items()])
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint(tensors: Mapping[TensorName, Tensor], row: int) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(str(name).encode() + tensors[name][row].numpy().tobytes())
    return digest.hexdigest()[:16]


def keep(
    run: Path, tensors: Mapping[TensorName, Tensor], rows: Sequence[int]
) -> tuple[str, list[str]]:
    """Store those rows of `tensors`. Gives the file's name, and each row's hash."""
    hashes = [fingerprint(tensors, row) for row in rows]
    file = f"parents-{hashlib.sha256(''.join(hashes).encode()).hexdigest()[:16]}.safetensors"
    write_tensors(run / file, {str(name): x[list(rows)] for name, x in tensors.items()})
    return file, hashes


def delete_unused(run: Path, manifest: Manifest) -> None:
    """The copies that an earlier call left when it ended before its first checkpoint."""
    with writing(run):
        for path in set(run.glob(FILES)) - {run / parent.file for parent in manifest.parents}:
            path.unlink()


def inherit(run: Path, state: Any, heirs: Mapping[int, tuple[Algorithm, ParentRecord]]) -> None:
    """Overwrite what the stacked `state` learns, in each slot of `heirs`, with its parent's."""
    tensors, read = learned(named_leaves(state)), cache(_read)
    for slot, (algo, parent) in heirs.items():
        kept = read(run / parent.file)
        for name in tensors.keys() - held_by(algo.settings()):
            if str(name) in kept:
                tensors[name][slot].copy_(kept[str(name)][parent.row])
        first = {str(name): x[slot] for name, x in tensors.items()}
        for path, x in lacking_tensors(kept, first, state).items():
            first[path].copy_(x)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return read_tensors(path)
    except FnrlError as error:
        raise FnrlError(
            f"{error}, and members start from it; restore the file, or train in another directory"
        ) from None
