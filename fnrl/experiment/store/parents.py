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
from fnrl.experiment.store.descriptions import Json
from fnrl.experiment.store.files import read_tensors, write_tensors, writing
from fnrl.experiment.store.learned import Name, held_by, learned
from fnrl.experiment.store.manifest import Manifest

FILES = "parents-*.safetensors*"
SHOWN = ("dir", "variant", "env", "point", "seed", "steps")  # the keys of `member.parent`


def parents_by_member(manifest: Manifest) -> dict[tuple[int, int], Json]:
    """The entry of `manifest.parents` for each configuration index and seed that has one."""
    return {
        (index, seed): parent
        for parent in manifest.parents
        for index, seed in parent["children"] or manifest.members()
    }


def env_key(manifest: Manifest, env: str) -> str:
    """The same for an environment under any name."""
    given = [[task, own["source"], own["kwargs"]] for task, own in manifest.environments[env]]
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


def history(parent: Json) -> list[list[Any]]:
    """`[env, env_key, steps]` for it, and for each of its own forebears."""
    return parent.get("history") or [[parent["env"], None, parent["steps"]]]


def fingerprint(tensors: Mapping[Name, Tensor], row: int) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(str(name).encode() + tensors[name][row].numpy().tobytes())
    return digest.hexdigest()[:16]


def keep(run: Path, tensors: Mapping[Name, Tensor], rows: Sequence[int]) -> list[Json]:
    """Store those rows of `tensors`. Gives each one's `hash`, `file` and `row`."""
    hashes = [fingerprint(tensors, row) for row in rows]
    file = f"parents-{hashlib.sha256(''.join(hashes).encode()).hexdigest()[:16]}.safetensors"
    write_tensors(run / file, {str(name): x[list(rows)] for name, x in tensors.items()})
    return [{"hash": each, "file": file, "row": row} for row, each in enumerate(hashes)]


def delete_unused(run: Path, manifest: Manifest) -> None:
    """The copies that an earlier call left when it ended before its first checkpoint."""
    with writing(run):
        for path in set(run.glob(FILES)) - {run / parent["file"] for parent in manifest.parents}:
            path.unlink()


def inherit(run: Path, state: Any, heirs: Mapping[int, tuple[Algorithm, Json]]) -> None:
    """Overwrite what the stacked `state` learns, in each slot of `heirs`, with its parent's."""
    own, read = learned(named_leaves(state)), cache(_read)
    for slot, (algo, parent) in heirs.items():
        kept = read(run / parent["file"])
        for name in own.keys() - held_by(algo.settings()):
            if str(name) in kept:
                own[name][slot].copy_(kept[str(name)][parent["row"]])


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return read_tensors(path)
    except FnrlError as error:
        raise FnrlError(
            f"{error}, and members start from it; restore the file, or train in another directory"
        ) from None
