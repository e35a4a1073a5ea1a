"""The scores of `eval_every` as a DataFrame. In that of all metrics, NaN also means "not due"."""

import numpy as np
import pandas as pd

from fnrl.experiment.store import logs
from fnrl.experiment.store.tables import Placed


def evaluations(shards: Placed) -> pd.DataFrame:
    """`member`, `step`, `env`, `task`, `score`, and a column for each key of `log_info`."""
    parts = []
    for shard, members in shards:
        found = {name: (at, x) for name, at, x in logs.metrics_in(shard.log("metrics"))}
        names = {"score": "return"} | {c: c for c in map(logs.info_column, shard.logged_keys)}
        for task in shard.envs:
            suffix = f"/{task}" if task else ""
            if f"eval_return{suffix}" not in found:
                continue
            steps = found[f"eval_return{suffix}"][0].numpy()
            rows = pd.DataFrame(
                {"member": np.tile(members, len(steps)), "step": np.repeat(steps, len(members))}
                | {"env": shard.env_name, "task": task}
                | {c: found[f"eval_{n}{suffix}"][1].double().flatten() for c, n in names.items()}
            )
            is_alive = (steps[:, None] <= shard.frozen_at.numpy()).ravel()
            parts.append(rows[is_alive & (rows["member"] >= 0)])
    none = pd.DataFrame(columns=["member", "step", "env", "task", "score"], dtype=np.int64)
    return pd.concat(parts or [none], ignore_index=True)
