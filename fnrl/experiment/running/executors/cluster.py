"""Shards as Ray tasks, one for each CPU or GPU of the cluster."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fnrl.core.errors import FnrlError, missing_extra
from fnrl.experiment.running.executors.base import (
    POLL_SECONDS,
    RETRIES,
    Task,
    Tick,
    attempt,
    kept_dying,
    pack,
)


class RayCluster:
    """Uses the caller's connection to Ray, or else joins a running cluster. It starts none."""

    def __init__(self, gpu: bool) -> None:
        if not find_spec("ray"):
            raise missing_extra("executor='ray'", "ray")
        self._ray = import_module("ray")
        self._resource = "GPU" if gpu else "CPU"
        self._running: list[Any] = []
        self._owns_connection = not self._ray.is_initialized()
        if self._owns_connection:
            try:
                self._ray.init(address="auto")
            except ConnectionError:
                raise FnrlError(
                    "there is no Ray cluster to join; run `ray start --head`, set RAY_ADDRESS, "
                    "or call ray.init() first"
                ) from None

    def capacity(self) -> int:
        count = int(self._ray.cluster_resources().get(self._resource, 0))
        if not count:
            raise FnrlError(f"the Ray cluster has no {self._resource}; add a node with one")
        return count

    def on_each_gpu(self, function: Callable[[], int]) -> list[int]:
        """The results of as many calls as there are GPUs, each in a task that holds one."""
        remote = self._ray.remote(num_gpus=1, scheduling_strategy="SPREAD")(lambda: function())
        return self._ray.get([remote.remote() for _ in range(self.capacity())])

    def run(self, tasks: Sequence[Task], at_once: int, tick: Tick) -> Iterator[Exception]:
        ray, waiting = self._ray, list(reversed(tasks))
        gpus = int(self._resource == "GPU")
        remote = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=RETRIES)(attempt)
        while waiting or self._running:
            while waiting and len(self._running) < at_once:
                self._running.append(remote.remote(*pack(waiting.pop())))
            done, self._running = ray.wait(self._running, timeout=POLL_SECONDS)
            tick()
            for reference in done:
                try:
                    yield from ray.get(reference)
                except ray.exceptions.RayTaskError as error:
                    yield error
                except ray.exceptions.RayError as error:
                    yield kept_dying(type(error).__name__)

    def close(self) -> None:
        while self._running:
            self._ray.cancel(self._running.pop(), force=True)
        if self._owns_connection:
            self._ray.shutdown()
