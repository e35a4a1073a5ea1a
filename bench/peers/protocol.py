"""How every side of a speed comparison is timed. Linux only; standard library only.

`launch` starts worker processes together. A worker is a module that does its work in short chunks
and tells a `Meter` about each finished one:

    meter = Meter()
    agent = build(meter.workload, meter.members)
    while meter.record(agent.train_a_little()):
        pass

The first chunk ends with the first update, and gives the start-up time. The second is a warm-up.
The worker then prints `ready` and waits for a line on its input, sent once all are ready. Chunks
are timed until the window has passed, and the worker prints its `Report` as one line of JSON.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from bench.speed.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Report:
    """One worker's timed window, its time from launch to first update, and its peak memory."""

    member_steps: int
    seconds: float
    startup_seconds: float
    peak_rss_mb: float


@dataclass(frozen=True)
class Measurement:
    """The reports of workers that ran side by side."""

    reports: tuple[Report, ...]

    @property
    def rate(self) -> float:
        """Member-steps a second, summed over the workers."""
        return sum(report.member_steps / report.seconds for report in self.reports)

    @property
    def startup_seconds(self) -> float:
        """From launch until every worker had finished its first update."""
        return max(report.startup_seconds for report in self.reports)

    @property
    def peak_rss_mb(self) -> float:
        """The largest peak of any one worker."""
        return max(report.peak_rss_mb for report in self.reports)


class Meter:
    """The worker's side: reads the job from the command line, and times its chunks."""

    def __init__(self) -> None:
        job = json.loads(sys.argv[1])
        self.workload = WORKLOADS[job["workload"]]
        self.members: int = job["members"]
        self.index: int = job["index"]
        self._window: float = job["window"]
        self._launched: float = job["launched"]
        self._chunks = self._member_steps = 0
        self._startup_seconds = self._started = 0.0

    def record(self, member_steps: int) -> bool:
        """Notes a finished chunk of `member_steps`, and returns whether to run another."""
        now = time.monotonic()
        self._chunks += 1
        if self._chunks == 1:
            self._startup_seconds = now - self._launched
            return True
        if self._chunks == 2:
            print("ready", flush=True)
            input()
            self._started = time.monotonic()
            return True
        self._member_steps += member_steps
        seconds = now - self._started
        if seconds < self._window:
            return True
        report = Report(self._member_steps, seconds, self._startup_seconds, peak_rss_mb())
        print(json.dumps(asdict(report)), flush=True)
        return False


def cores() -> list[int]:
    """The cores that this process may use."""
    return sorted(os.sched_getaffinity(0))


def share(members: int) -> list[int]:
    """`members` divided as evenly as possible among the cores, with no empty share."""
    count = min(members, len(cores()))
    return [len(range(index, members, count)) for index in range(count)]


def launch(
    python: Path | str,
    module: str,
    workload: str,
    members: Sequence[int],
    window: float,
    *,
    pinned: bool = True,
    env: Mapping[str, str] | None = None,
) -> Measurement:
    """Runs `python -m module` once for each entry of `members`, all at the same time.

    Args:
        members: how many members each worker trains.
        window: the seconds to time for, rounded up to whole chunks.
        pinned: whether each worker gets one core and one thread, or its library's defaults.
        env: further environment variables, such as the place of a compilation cache.
    """
    # An inherited OPENBLAS_CORETYPE can hold NumPy to an older instruction set.
    dropped = {"OPENBLAS_CORETYPE", *_THREAD_LIMITS}
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    variables |= dict.fromkeys(_THREAD_LIMITS, "1") if pinned else {}
    variables |= env or {}
    with ExitStack() as stack:
        workers = []
        for index, count in enumerate(members):
            job = {"workload": workload, "members": count, "index": index, "window": window}
            worker = subprocess.Popen(
                [python, "-m", module, json.dumps(job | {"launched": time.monotonic()})],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=ROOT,
                env=variables,
                preexec_fn=partial(os.sched_setaffinity, 0, [cores()[index]]) if pinned else None,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for worker in workers:
            _read_line(worker, "ready")
        for worker in workers:
            print("go", file=worker.stdin, flush=True)
        reports = [json.loads(_read_line(worker, '{"member_steps"')) for worker in workers]
        for worker in workers:
            worker.communicate()
    return Measurement(tuple(Report(**report) for report in reports))


def _read_line(worker: subprocess.Popen[str], prefix: str) -> str:
    """The worker's next line that starts with `prefix`; libraries print other things too."""
    for line in worker.stdout or ():
        if line.startswith(prefix):
            return line
    raise RuntimeError(f"{worker.args!r} exited with status {worker.wait()} before reporting")


def peak_rss_mb() -> float:
    # `ru_maxrss` would not do: it carries the launcher's own peak across `exec`.
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024
