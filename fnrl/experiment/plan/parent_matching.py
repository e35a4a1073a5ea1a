"""Which of the members that `init` offers is the parent of each new member."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.experiment.store.identity import ConfigurationRecord, Origin, Shard, readable_points
from fnrl.experiment.store.manifest import Manifest
from fnrl.experiment.store.stored_shard import StoredShard
from fnrl.experiment.text import label


@dataclass(frozen=True, eq=False)
class Candidate:
    """A member that may become a parent.

    Attributes:
        origin: what its children give as their `parent`.
        retrained: its state, if that comes from a replay and not from its shard.
    """

    origin: Origin
    index: int
    diverged: bool
    shard: StoredShard
    slot: int
    retrained: Mapping[str, Tensor] | None

    @property
    def configuration(self) -> ConfigurationRecord:
        return self.shard.manifest.configurations[self.shard.slots[self.slot][0]]


class Offer(NamedTuple):
    """What `init` stands for. Unless it is matched `by_seed`, it has one candidate for all."""

    candidates: Sequence[Candidate]
    by_seed: bool


def matched(offer: Offer, manifest: Manifest, members: Shard) -> dict[tuple[int, int], Candidate]:
    """The parent for each of `members`."""
    if not offer.by_seed:
        return dict.fromkeys(members, offer.candidates[0])
    by_seed = defaultdict(list)
    for candidate in offer.candidates:
        by_seed[candidate.origin.seed].append(candidate)
    if missing := [seed for _, seed in members if seed not in by_seed]:
        raise FnrlError(
            f"init has no member with seed {missing[0]}; choose seeds among its own, "
            f"{sorted(by_seed)!s:.200}, or start every seed from one member, such as run.best() "
            "or DIR:best"
        )
    points, kinds = readable_points(manifest.configurations), {}
    for seed, candidates in by_seed.items():  # seeds that have the same candidates share the search
        kinds[seed] = repr([_axes(candidate.origin) for candidate in candidates])
    places: dict[tuple[int, str], int] = {}
    for index, seed in members:
        if (index, kinds[seed]) not in places:
            child = replace(manifest.configurations[index], point=points[index])
            places[index, kinds[seed]] = _place(child, by_seed[seed], offer)
    return {(index, seed): by_seed[seed][places[index, kinds[seed]]] for index, seed in members}


def _axes(record: Origin | ConfigurationRecord) -> dict[str, object]:
    return {"variant": record.variant, "env": record.env} | {
        f"grid value of {key}": value for key, value in record.point.items()
    }


def _place(child: ConfigurationRecord, candidates: Sequence[Candidate], offer: Offer) -> int:
    """Of the one that agrees with `child` wherever they differ among themselves."""
    wanted, left = _axes(child), dict(enumerate(_axes(c.origin) for c in candidates))
    cause = "more than one fits"
    for axis in dict.fromkeys(axis for axes in left.values() for axis in axes):
        first = next(iter(left.values())).get(axis)
        if any(axes.get(axis) != first for axes in left.values()):
            left = {i: axes for i, axes in left.items() if axes.get(axis) == wanted.get(axis)}
        if not left:
            cause = f"none has the same {axis}"
            break
    if len(left) == 1:
        return next(iter(left))
    example = candidates[0]
    alike = [c.index for c in offer.candidates if c.configuration is example.configuration]
    raise FnrlError(
        f"init has {len(candidates):,} members with seed {example.origin.seed}, and for "
        f"{label(child.variant, child.point)} on {child.env} {cause}; pass one member, or "
        f"one for each seed, such as run.members[{min(alike)}:{max(alike) + 1}] or "
        f"DIR:{min(alike)}-{max(alike)}"
    )
