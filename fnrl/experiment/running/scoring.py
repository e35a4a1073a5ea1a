"""A shard's evaluations: those of `eval_every`, and the scores at its end."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fnrl.experiment.running.orders import Orders
from fnrl.experiment.store import logs
from fnrl.experiment.store.checkpoints import PURPOSES
from fnrl.training.evaluation import Evaluator
from fnrl.training.sources import by_task
from fnrl.training.trainer import Trainer

EPISODES = 10  # in each stored evaluation


class Scoring:
    """Attributes: `is_playing` says whether it may be interrupted."""

    def __init__(
        self, orders: Orders, trainer: Trainer, on_progress: Callable[[float], None]
    ) -> None:
        self._orders, self._trainer, self._on_progress = orders, trainer, on_progress
        self._evaluators = {
            task: Evaluator(
                trainer.algo.for_task(task),
                source,
                EPISODES,
                trainer.call,
                orders.processes,
                orders.eval_greedy,
                orders.eval_max_steps,
            )
            for task, source in by_task(orders.env).items()
        }
        self.is_playing = False

    def periodic(self) -> tuple[dict[str, Tensor], Tensor]:
        """The metrics, and each member's mean return over tasks."""
        in_use = self._orders.instances.in_training(len(self._orders.seeds))
        (played,) = self._play(["periodic"], self._trainer.current.alive.cpu(), in_use)
        means, metrics = played.mean(2).float(), {}
        for (task, evaluator), task_means in zip(self._evaluators.items(), means, strict=True):
            names = "return", *map(logs.info_column, evaluator.source.logged)
            for name, values in zip(names, task_means.T, strict=True):
                metrics[f"eval_{name}" + (f"/{task}" if task else "")] = values
        return metrics, means[..., 0].mean(0)

    def final(self) -> dict[str, Tensor]:
        """The tensors of a result file. Close the trainer's environments first."""
        wanted, result = ~self._trainer.diverged, {}
        wanted[self._orders.vacant] = False
        for purpose, played in zip(PURPOSES, self._play(list(PURPOSES), wanted, 0), strict=True):
            result[f"scores.{purpose}"] = played[..., 0]
            if played.shape[-1] > 1:
                result[f"logged.{purpose}"] = played[..., 1:]
        return result

    def close(self) -> None:
        for evaluator in self._evaluators.values():
            evaluator.close()

    def _play(self, purposes: list[str], wanted: Tensor, in_use: int) -> Tensor:
        """`[purposes, tasks, members, episodes, 1 + keys]`."""
        most, played = self._orders.max_envs, list[np.ndarray]()
        total = len(purposes) * len(self._evaluators)
        for evaluator in self._evaluators.values():
            evaluator.envs.most = most and most - in_use
            evaluator.on_progress = lambda share: self._on_progress((len(played) + share) / total)
            try:
                self.is_playing = True
                for purpose in purposes:
                    played.append(
                        evaluator.play(self._trainer.state, self._orders.seeds, purpose, wanted)
                    )
            finally:
                self.is_playing = False
            if most and len(self._evaluators) > 1:
                evaluator.close()
        return torch.from_numpy(np.stack(played)).unflatten(0, (-1, len(purposes))).transpose(0, 1)
