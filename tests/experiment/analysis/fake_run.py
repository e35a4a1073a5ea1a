"""A stand-in for `Run` whose scores the test dictates."""

from types import SimpleNamespace

import numpy as np
import pandas as pd


def group(variant, final, *, selection=None, env="Env", point=None, status=None, steps=1000):
    """One member for each score in `final`. A score may be a dict of tasks' scores."""
    selection = final if selection is None else selection
    return [
        SimpleNamespace(
            variant=variant,
            env=env,
            seed=seed,
            point=point or {},
            settings={"gamma": 0.99, "hidden": [64, 64], **(point or {})},
            status=(status or {}).get(seed, "finished"),
            steps=steps,
            _target=steps,
            stored={"final": final[seed], "selection": selection[seed]},
        )
        for seed in range(len(final))
    ]


class FakeRun:
    def __init__(self, *groups, episodes=(), dir=None):
        self.members = [member for members in groups for member in members]
        for index, member in enumerate(self.members):
            member.index = index
        self.episode_table = pd.DataFrame(list(episodes), columns=["member", "step", "return"])
        self.versions = {"fnrl": "0.1.0", "torch": "2.13.0"}
        self.dir, self._directories, self._notes, self._shards = dir, [dir] if dir else [], [], []

    def dataframe(self):
        return pd.DataFrame(columns=["member", "step"])

    def episodes(self):
        return self.episode_table.assign(length=10)

    def scores(self, purpose="final"):
        rows = []
        for m in self.members:
            stored = m.stored[purpose]
            by_task = stored if isinstance(stored, dict) else {None: stored}
            rows += [
                (m.index, m.variant, m.env, m.seed, m.status, score, task)
                for task, score in by_task.items()
                if score is not None
            ]
        columns = ["member", "variant", "env", "seed", "status", "score", "task"]
        table = pd.DataFrame(rows, columns=columns)
        return table if table["task"].notna().any() else table.drop(columns="task")

    def with_rising_episodes(self, count=20):
        """Give each member `count` noisy episodes that climb to its final score."""
        scores = self.scores()
        table = scores.loc[scores.index.repeat(count)].reset_index(drop=True)
        progress = np.tile(np.arange(1, count + 1) / count, len(scores))
        noise = np.random.default_rng(0).normal(1, 0.1, len(table))
        table["step"] = (progress * self.members[0].steps).astype(int)
        table["return"] = table["score"] * (1 - np.exp(-4 * progress)) * noise
        self.episode_table = table.filter(["member", "step", "return", "task"])
        return self
