"""Short names for a run's configurations, and tables of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fnrl.experiment.store.descriptions import readable
from fnrl.experiment.store.manifest import Manifest


def setting_text(value: Any) -> str:
    """A setting as people type it, to six digits. Lists and tuples read alike, as in JSON."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(setting_text, value))})"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.6g}"
    return str(value)


def label(name: str, point: Mapping[str, Any]) -> str:
    """Such as `ppo lr=0.001`."""
    return " ".join([name, *(f"{key}={setting_text(value)}" for key, value in point.items())])


def readable_points(manifest: Manifest) -> list[dict[str, Any]]:
    """Each configuration's point. Functions that share a name are told apart by their hash."""
    meanings = defaultdict(set)
    for configuration in manifest.configurations:
        for key, value in configuration["point"].items():
            meanings[key, repr(readable(value))].add(repr(value))
    return [
        {
            key: readable(value, with_hash=len(meanings[key, repr(readable(value))]) > 1)
            for key, value in configuration["point"].items()
        }
        for configuration in manifest.configurations
    ]


def configuration_labels(manifest: Manifest) -> list[str]:
    """With the environment, if there are several."""
    names = ("variant", "env") if len(manifest.environments) > 1 else ("variant",)
    return [
        label(" ".join(c[name] for name in names), point)
        for c, point in zip(manifest.configurations, readable_points(manifest), strict=True)
    ]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The indented lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
