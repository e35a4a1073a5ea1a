"""One process of Optuna with Stable-Baselines3's PPO, for `bench.speed.tuning`.

Given `seconds`, it searches for that long: TPE, one seed for each trial, and median pruning by the
recent training return. Given `seeds`, it trains the best whole trial on those.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecMonitor

from bench.peers.sb3_learning import train_and_score
from bench.peers.sb3_models import build, vector_env

FIRST_SEED = 10_000


class Reporting(BaseCallback):
    """It ends a trial that is pruned, or out of time."""

    def __init__(self, trial: optuna.Trial, every: int, deadline: float) -> None:
        super().__init__()
        self.trial, self.every, self.deadline = trial, every, deadline

    def recent_return(self) -> float:
        return float(np.mean([episode["r"] for episode in self.model.ep_info_buffer]))

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            self.trial.report(self.recent_return(), self.num_timesteps)
            if self.trial.should_prune():
                raise optuna.TrialPruned
        if time.monotonic() > self.deadline:
            raise optuna.TrialPruned
        return True


def search(study: optuna.Study, task: dict[str, Any]) -> None:
    deadline = time.monotonic() + task["seconds"]

    def objective(trial: optuna.Trial) -> float:
        settings = task["settings"] | {
            "lr": trial.suggest_float("lr", 1e-5, 1e-2, log=True),
            "entropy_coef": trial.suggest_float("entropy_coef", 1e-4, 1e-1, log=True),
            "lam": trial.suggest_float("lam", 0.8, 1),
            "epochs": trial.suggest_categorical("epochs", [2, 4]),
        }
        env = VecMonitor(vector_env(task["env"], settings["num_envs"]))
        reporting = Reporting(trial, task["steps"] // 10, deadline)
        build("ppo", env, settings, FIRST_SEED + trial.number).learn(task["steps"], reporting)
        return reporting.recent_return()

    study.optimize(objective, timeout=task["seconds"])


def main() -> None:
    task = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        study_name="ppo",
        storage=JournalStorage(JournalFileBackend(task["storage"])),
        sampler=optuna.samplers.TPESampler(seed=task.get("seed"), constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        direction="maximize",
        load_if_exists=True,
    )
    if "seconds" in task:
        search(study, task)
    found = {"trials": len(study.trials), "scores": []}
    for seed in task.get("seeds", ()):
        row = task | {"algorithm": "ppo", "settings": task["settings"] | study.best_params}
        found["scores"].append(train_and_score(row, seed)["score"])
        found["winner"] = study.best_params
    print(json.dumps(found))


if __name__ == "__main__":
    main()
