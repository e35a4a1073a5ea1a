"""Finding configurations among stored ones, and adding those that are new.

A configuration is known by its variant, environment and settings, whatever its grid was. In one
environment, those of a variant may differ only in settings that some grid has swept.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from fnrl.experiment.store.descriptions import Edit, Json, differences, is_code
from fnrl.experiment.store.manifest import Manifest, algorithm_of

HORIZON = "schedule_steps"
Places = Sequence[int | None]  # for each given configuration, its index among the stored ones


def located(stored: Sequence[Json], given: Sequence[Json], horizons: Sequence[int] = ()) -> Places:
    """A given one that has no `schedule_steps` takes the stored one's entry of `horizons`."""
    alike = defaultdict(list)
    for index, c in enumerate(stored):
        alike[_identity(c, {HORIZON})].append(index)
    places: list[int | None] = [None] * len(given)
    candidates = [alike[_identity(c, {HORIZON})] for c in given]
    for same_point in (True, False):  # two points may come to the same settings
        for number, c in enumerate(given):
            for index in candidates[number] if places[number] is None else ():
                horizon = c["settings"][HORIZON] or horizons[index]
                old = stored[index]
                if same_point and any(differences("", old["point"], c["point"])):
                    continue
                if horizon == old["settings"][HORIZON] and _has_same_code(old, c):
                    places[number] = index
                    candidates[number].remove(index)
                    break
    return places


def conflicts(
    stored: Manifest, given: Sequence[Json], places: Places
) -> Iterator[tuple[str, list[str]]]:
    """Each variant whose name a new configuration would give another meaning, and how."""
    swept, left_out = _swept([*stored.configurations, *given]), defaultdict(list)
    kin: dict[str, dict[object, tuple[Json, int]]] = {}
    for index in sorted(set(range(len(stored.configurations))) - set(places)):
        left_out[stored.configurations[index]["variant"]].append(stored.configurations[index])
    for c, terms in zip(stored.configurations, stored.terms, strict=True):
        own = kin.setdefault(c["variant"], {})
        own[_identity(c, swept[c["variant"]]), terms.schedule_steps] = c, terms.schedule_steps
    for c in (c for c, place in zip(given, places, strict=True) if place is None):
        variant = c["variant"]
        if variant not in kin:
            continue
        others = [pair for pair in kin[variant].values() if pair[0]["env"] == c["env"]]
        found = [_changes(*pair, c, swept[variant]) for pair in others or kin[variant].values()]
        if changes := min(found, key=len) or _edited_point(left_out[variant], c):
            yield variant, changes


def merged(
    stored: Sequence[Json], given: Sequence[Json], places: Places
) -> tuple[list[Json], list[int]]:
    """The stored ones and then the new ones, and the index there of each given one.

    A grid key that only one side has joins the points of the other, so that labels stay apart.
    """
    before, now, both = _swept(stored), _swept(given), _swept([*stored, *given])
    variants = {c["variant"] for c in stored} & {c["variant"] for c in given}

    def widened(c: Json, own: Collection[str], is_new: bool) -> Json:
        keys, point = both[c["variant"]], c["point"]
        gained = {key: c["settings"][key] for key in keys if key in c["settings"].keys() - own}
        if c["variant"] not in variants or not (gained or is_new):
            return c
        return c | {"point": {key: (gained | point)[key] for key in keys if key in gained | point}}

    result, indices = [widened(c, before[c["variant"]], False) for c in stored], []
    for c, place in zip(given, places, strict=True):
        indices.append(len(result) if place is None else place)
        if place is None:
            result.append(widened(c, now[c["variant"]], True))
    return result, indices


def _swept(configurations: Sequence[Json]) -> dict[str, dict[str, None]]:
    """Each variant's grid keys, in order."""
    keys: dict[str, dict[str, None]] = defaultdict(dict)
    for c in configurations:
        keys[c["variant"]] |= dict.fromkeys(c["point"])
    return keys


def _changes(old: Json, horizon: int, new: Json, swept: Collection[str]) -> list[str]:
    """Outside the grid. In another environment, as with presets, only the code must agree."""
    was, now = old["settings"], new["settings"] | {HORIZON: new["settings"][HORIZON] or horizon}
    ignored = set(swept)
    if any(is_code(side.get(key)) for key in swept for side in (was, now)):
        # A swept loss brings keywords of its own.
        ignored |= {key for key in was.keys() ^ now.keys() if isinstance((was | now)[key], float)}
    sides = [
        algorithm_of(c) | {"settings": {key: x for key, x in own.items() if key not in ignored}}
        for c, own in ((old, was), (new, now))
    ]
    is_strict = old["env"] == new["env"] or old["algorithm"] != new["algorithm"]
    return [c for c in differences(old["variant"], *sides) if is_strict or isinstance(c, Edit)]


def _edited_point(left_out: Sequence[Json], new: Json) -> list[str]:
    """A function in a grid that has been edited is no new point."""
    for old in left_out if any(map(is_code, new["point"].values())) else ():
        changes = list(differences(old["variant"], old["point"], new["point"]))
        if old["env"] == new["env"] and changes and all(isinstance(c, Edit) for c in changes):
            return changes
    return []


def _has_same_code(old: Json, new: Json) -> bool:
    """Of two with one identity, which knows code by its name alone."""
    found = differences("", algorithm_of(old), algorithm_of(new))
    return not any(isinstance(change, Edit) for change in found)


def _identity(c: Json, ignored: Collection[str]) -> Hashable:
    settings = {key: value for key, value in c["settings"].items() if key not in ignored}
    return c["variant"], c["env"], _frozen(c["algorithm"]), _frozen(settings)


def _frozen(value: Json) -> Hashable:
    """As in `differences`, a key that is absent counts as None."""
    if is_code(value):
        return "code", value["code"]
    if isinstance(value, dict):
        return frozenset((key, _frozen(part)) for key, part in value.items() if part is not None)
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
