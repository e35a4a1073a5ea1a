"""How every side of a speed comparison is timed. Linux only; standard library only.

`in_turns` starts the worker processes of all sides. A worker is a module that works in short
chunks and tells a `Meter` about each finished one:

    meter = Meter()
    agent = build(meter.workload, meter.members)
    while meter.record(agent.train_a_little()):
        pass

The first chunk ends with the first update, and gives the start-up time. The second is a warm-up.
After that, and after each turn, the worker prints its `Report` so far as one line of JSON. It then
waits for a line with the timed seconds to reach in its next turn. An empty line ends it.

Turns are short and follow each other at once, because a shared machine's speed can halve in the
time that a worker takes to start.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from bench.speed.workloads import EVERY_WORKLOAD

ROOT = Path(__file__).resolve().parents[2]
TURNS = 4
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Side:
    """`python -m module`, once for each entry of `members`, all at the same time.

    Attributes:
        members: how many members each worker trains.
        pinned: whether each worker gets one core and one thread, or its library's defaults.
        env: further environment variables, such as the place of a compilation cache.
    """

    python: Path | str
    module: str
    workload: str
    members: Sequence[int]
    pinned: bool = True
    env: Mapping[str, str] | None = None
    device: str = "cpu"
    precision: str = "float32"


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
        self.workload = EVERY_WORKLOAD[job["workload"]]
        self.members: int = job["members"]
        self.index: int = job["index"]
        self.device: str = job["device"]
        self.precision: str = job["precision"]
        self._launched: float = job["launched"]
        self._chunks = self._member_steps = 0
        self._startup_seconds = self._seconds = self._until = self._since = 0.0

    def record(self, member_steps: int) -> bool:
        """Notes a finished chunk of `member_steps`, and returns whether to run another."""
        now = time.monotonic()
        self._chunks += 1
        if self._chunks == 1:
            self._startup_seconds = now - self._launched
            return True
        if self._chunks > 2:
            self._member_steps += member_steps
            self._seconds, self._since = self._seconds + now - self._since, now
        if self._seconds < self._until:
            return True
        report = Report(self._member_steps, self._seconds, self._startup_seconds, peak_rss_mb())
        print(json.dumps(asdict(report)), flush=True)
        if not (line := input()):
            return False
        self._until, self._since = float(line), time.monotonic()
        return True


def cores() -> list[int]:
    """The cores that this process may use."""
    return sorted(os.sched_getaffinity(0))


def share(members: int) -> list[int]:
    """`members` divided as evenly as possible among the cores, with no empty share."""
    count = min(members, len(cores()))
    return [len(range(index, members, count)) for index in range(count)]


def in_turns(sides: Mapping[str, Side], window: float) -> dict[str, Measurement]:
    """Times each side for `window` seconds in all. A turn takes whole chunks, and at least one."""
    with ExitStack() as stack:
        workers = {name: list(_started(side, stack)) for name, side in sides.items()}
        found = {name: _measurement(own) for name, own in workers.items()}
        for turn in range(1, TURNS + 1) if window else ():
            for name, own in workers.items():
                for worker in own:
                    print(window * turn / TURNS, file=worker.stdin, flush=True)
                found[name] = _measurement(own)
        for own in workers.values():
            for worker in own:
                worker.communicate("\n")
    return found


def alone(side: Side, window: float = 0) -> Measurement:
    """With no window, it has no rate. Only a side that starts alone has a true start-up time."""
    return in_turns({"alone": side}, window)["alone"]


def _started(side: Side, stack: ExitStack) -> Iterator[subprocess.Popen[str]]:
    # An inherited OPENBLAS_CORETYPE can hold NumPy to an older instruction set.
    dropped = {"OPENBLAS_CORETYPE", *_THREAD_LIMITS}
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    variables |= dict.fromkeys(_THREAD_LIMITS, "1") if side.pinned else {}
    variables |= side.env or {}
    for index, count in enumerate(side.members):
        job = {"workload": side.workload, "members": count, "index": index, "device": side.device}
        job |= {"precision": side.precision, "launched": time.monotonic()}
        worker = subprocess.Popen(
            [side.python, "-m", side.module, json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=variables,
            preexec_fn=partial(os.sched_setaffinity, 0, [cores()[index]]) if side.pinned else None,
        )
        stack.enter_context(worker)
        stack.callback(worker.kill)
        yield worker


def _measurement(workers: Sequence[subprocess.Popen[str]]) -> Measurement:
    return Measurement(tuple(map(_next_report, workers)))


def _next_report(worker: subprocess.Popen[str]) -> Report:
    """Libraries print other things too."""
    for line in worker.stdout or ():
        if line.startswith('{"member_steps"'):
            return Report(**json.loads(line))
    raise RuntimeError(f"{worker.args!r} exited with status {worker.wait()} before reporting")


def peak_rss_mb() -> float:
    # `ru_maxrss` would not do: it carries the launcher's own peak across `exec`.
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024
