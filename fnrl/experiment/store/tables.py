"""A run's episodes, metrics and scores as DataFrames.

A `members` table has a row for each member, in order, with its `point` and `settings` as dicts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fnrl.experiment.store import logs
from fnrl.experiment.store.stored_shard import StoredShard

Placed = Sequence[tuple[StoredShard, np.ndarray]]  # each shard, and its slots' members, or -1
FIXED_COLUMNS = ("member", "variant", "env", "seed", "status", "score", "step", "task")


def episodes(shards: Placed) -> pd.DataFrame:
    parts = []
    for shard, members in shards:
        log = shard.log("episodes")
        for number, task in enumerate(shard.envs):
            slot, step, total, length = (x.numpy() for x in logs.episodes_in(log, number))
            columns = {"member": members[slot], "step": step, "return": total.astype(np.float64)}
            parts.append(pd.DataFrame({**columns, "length": length, **_task_column(task)}))
    return _in_order(parts, ["member", "step"])


def scores(shards: Placed, members: pd.DataFrame, purpose: str) -> pd.DataFrame:
    parts = [
        pd.DataFrame({"member": indices, "score": values.numpy(), **_task_column(task)})
        for shard, indices in shards
        for task, values in zip(shard.envs, shard.scores(purpose), strict=True)
    ]
    labels = _labels(members, ("variant", "env", "seed", "status"))
    rows = _labelled(labels, _in_order(parts, ["member"]))
    unscored = [index for shard, indices in shards if not shard.result for index in indices]
    known = ~rows["member"].isin(unscored) | (rows["status"] == "diverged")
    return rows[known].reset_index(drop=True)


def metrics(shards: Placed, members: pd.DataFrame) -> pd.DataFrame:
    labels = _labels(members, ("variant", "env", "seed"))
    taken = {*labels.columns, "step"}
    parts = [_shard_metrics(shard, indices, taken) for shard, indices in shards]
    return _labelled(labels, _in_order(parts, ["member", "step"]))


def _shard_metrics(shard: StoredShard, members: np.ndarray, taken: set[str]) -> pd.DataFrame:
    """A row for each member and step. A metric named like a label gets the suffix `_metric`."""
    found = [(n, at.numpy(), x.numpy()) for n, at, x in logs.metrics_in(shard.log("metrics"))]
    steps = np.unique(np.concatenate([np.zeros(0, np.int64), *(at for _, at, _ in found)]))
    columns = {"member": np.repeat(members, len(steps)), "step": np.tile(steps, len(members))}
    for name, at, values in found:
        column = np.full((len(members), len(steps)), np.nan, values.dtype)
        column[:, np.searchsorted(steps, at)] = values.T
        columns[f"{name}_metric" if name in taken else name] = column.ravel()
    return pd.DataFrame(columns)[(steps <= shard.diverged_at.numpy()[:, None]).ravel()]


def _task_column(task: str | None) -> dict[str, str]:
    return {} if task is None else {"task": task}


def _labels(members: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """With the grid's keys. One that is named like another column gets the suffix `_setting`."""
    columns: dict[str, Any] = {name: members[name] for name in ("member", *names)}
    for key in dict.fromkeys(key for point in members["point"] for key in point):
        name = f"{key}_setting" if key in FIXED_COLUMNS else key
        columns[name] = [settings.get(key) for settings in members["settings"]]
    return pd.DataFrame(columns)


def _labelled(labels: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    repeated = labels.iloc[rows["member"].to_numpy()].reset_index(drop=True)
    return pd.concat([repeated, rows.drop(columns="member")], axis=1)


def _in_order(parts: Sequence[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    rows = pd.concat(parts)
    return rows[rows["member"] >= 0].sort_values(columns, kind="stable", ignore_index=True)
