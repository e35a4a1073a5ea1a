"""A run's own copy of what its parents had learned, and starting a new trainer from it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.core.tree import named_leaves
from fnrl.experiment.store.files import read_tensors, write_tensors, writing
from fnrl.experiment.store.identity import ParentRecord, to_json
from fnrl.experiment.store.learned import TensorName, held_by, learned
from fnrl.experiment.store.manifest import Manifest
from fnrl.experiment.store.upgrade import lacking_tensors

FILES = "parents-*.safetensors*"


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
        for path, x in lacking_tensors(kept, first).items():
            first[path].copy_(x)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return read_tensors(path)
    except FnrlError as error:
        raise FnrlError(
            f"{error}, and members start from it; restore the file, or train in another directory"
        ) from None
