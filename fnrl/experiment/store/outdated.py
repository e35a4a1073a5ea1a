"""Scores and logged returns that are not those of the run's task as it now is.

They stay in their shard's directory, and no table has them.
"""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fnrl.experiment.store.files import copy_file, write_tensors, writing

OUTDATED = "outdated-*.safetensors"


def set_aside_scores(directory: Path) -> None:
    """The shard is then due to be scored again."""
    for path in sorted(directory.glob("result-*.safetensors")):
        number = len(list(directory.glob(f"outdated-{path.stem}-*.safetensors")))
        with writing(path):
            copy_file(path, directory / f"outdated-{path.stem}-{number}.safetensors")
            path.unlink()


def has_outdated_scores(directory: Path) -> bool:
    return any(directory.glob("outdated-result-*.safetensors"))


def set_aside_returns(directory: Path, steps: int) -> None:
    """Those that were logged up to that step."""
    write_tensors(directory / f"outdated-returns-{steps}.safetensors", {})


def returns_outdated_until(directory: Path) -> int:
    marks = directory.glob("outdated-returns-*.safetensors")
    return max((int(path.stem.rpartition("-")[2]) for path in marks), default=0)


def without_outdated(
    log: Mapping[str, Tensor], directory: Path, num_envs: int
) -> dict[str, Tensor]:
    """A packed log without the episodes that began, and the evaluations that fell, before then."""
    if not (until := returns_outdated_until(directory)):
        return dict(log)
    kept = {}
    for name, x in log.items():
        kind, part, rest = name.split(".", 2)
        if kind == "episodes":
            began = log[f"episodes.{part}.step"] - log[f"episodes.{part}.length"] * num_envs
            kept[name] = x[began >= until]
        elif not rest.startswith("eval_"):
            kept[name] = x
        elif (is_later := log[f"metrics.step.{rest}"] > until).any():
            kept[name] = x[is_later]
    return kept
