"""Short names for a run's configurations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fnrl.experiment.store.identity import ConfigurationRecord, readable
from fnrl.experiment.store.manifest import Manifest
from fnrl.experiment.text import label


def readable_points(configurations: Sequence[ConfigurationRecord]) -> list[dict[str, Any]]:
    """Each configuration's point. Functions that share a name are told apart by their hash."""
    meanings = defaultdict(set)
    for configuration in configurations:
        for key, value in configuration.point.items():
            meanings[key, repr(readable(value))].add(repr(value))
    return [
        {
            key: readable(value, with_hash=len(meanings[key, repr(readable(value))]) > 1)
            for key, value in configuration.point.items()
        }
        for configuration in configurations
    ]


def configuration_labels(manifest: Manifest) -> list[str]:
    """With the environment, if there are several."""
    points = readable_points(manifest.configurations)
    return [
        label(f"{c.variant} {c.env}" if len(manifest.environments) > 1 else c.variant, point)
        for c, point in zip(manifest.configurations, points, strict=True)
    ]
