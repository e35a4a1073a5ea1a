"""Kill a run at random moments, and check that it resumes to the same bits.

    python -m bench.reliability.kill_resume [CASE ...] [--kills 30] [--seed 0]

Each case trains compiled, outside a tensor environment, and saves every few milliseconds. It is
resumed after each SIGKILL, and in the end compared with an unbroken one, so a fault in any resume
shows. Every second kill waits until a file is being written. Every third attempt trains in a
worker, which must die with its caller. The exit status is 1 if anything differs or a process stays.
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil

import fnrl
import fnrl.experiment.running.runner
from fnrl.experiment.store.checkpoints import last_checkpoint, shard_directory
from fnrl.experiment.store.files import UNFINISHED, read_tensors

STEPS_AHEAD = 5000  # of the last checkpoint, so that a kill always finds the run unfinished
SAVE_SECONDS = 0.005
LONGEST_DELAY = 0.1
SAC = fnrl.SAC(
    hidden=(16,),
    num_envs=2,
    train_freq=4,
    batch_size=16,
    buffer_size=300,
    normalize_obs=True,
    schedule_steps=1e6,
)
PPO = fnrl.PPO(hidden=(16,), num_envs=2, rollout_steps=16, batch_size=16, schedule_steps=1e6)
PENDULUM = partial(gym.make, "Pendulum-v1")
CASES = {
    "plain": (SAC, PENDULUM),
    "priorities": (SAC.replace(prioritized=True, n_step=3), PENDULUM),
    "memory": (PPO.replace(memory="lstm", memory_size=8, sequence_length=8), PENDULUM),
    "mujoco": (PPO, "Ant-v5"),
}


def train(case: str, directory: Path, steps: int, workers: int = 1) -> fnrl.Run:
    return fnrl.train(
        *CASES[case], steps=steps, seeds=2, dir=directory, workers=workers, progress=False
    )


def train_saving_often(case: str, directory: Path, steps: int, workers: int) -> None:
    fnrl.experiment.running.runner.CHECKPOINT_SECONDS = SAVE_SECONDS
    train(case, directory, steps, workers)


def results(run: fnrl.Run) -> dict[str, bytes]:
    """Every state, environment and random stream, with all episodes and scores."""
    assert run.dir
    checkpoint = last_checkpoint(shard_directory(run.dir, 0))
    assert checkpoint
    found = {
        name: tensor.numpy().tobytes()
        for name, tensor in read_tensors(checkpoint.path).items()
        if not name.startswith("logbook")  # sums of metrics, added up in the order of the saves
    }
    tables = {"episodes": run.episodes(), "scores": run.scores()}
    return found | {name: table.to_csv().encode() for name, table in tables.items()}


def saved_steps(directory: Path) -> int:
    paths = directory.glob("shards/*/checkpoint-*.safetensors")
    return max((int(path.stem.split("-")[1]) for path in paths), default=0)


def unfinished_files(directory: Path) -> set[Path]:
    return set(directory.glob(f"shards/*/*{UNFINISHED}"))


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_once(
    case: str, directory: Path, steps: int, workers: int, delay: float, in_write: bool
) -> tuple[bool, int]:
    """Kill a run `delay` after its first save. Gives: was a file half written; processes left."""
    before, context = saved_steps(directory), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fnrl.experiment.train", "torch._dynamo"])
    victim = context.Process(target=train_saving_often, args=(case, directory, steps, workers))
    victim.start()
    while saved_steps(directory) == before and victim.is_alive():
        time.sleep(0.01)
    time.sleep(delay)
    if not victim.is_alive():
        raise SystemExit(f"the run ended by itself, with status {victim.exitcode}")
    family = psutil.Process(victim.pid).children(recursive=True)
    stale = unfinished_files(directory)
    while in_write and victim.is_alive() and not unfinished_files(directory) - stale:
        pass
    victim.kill()
    victim.join()
    deadline = time.monotonic() + 10
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(unfinished_files(directory)), sum(map(is_alive, family))


def survives(case: str, kills: int, seed: int) -> bool:
    generator, torn_files, strays, steps = random.Random(seed), 0, 0, STEPS_AHEAD
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "run")
        for kill in range(1, kills + 1):
            steps, workers = saved_steps(directory) + STEPS_AHEAD, 2 if kill % 3 == 0 else 1
            delay = generator.uniform(0, LONGEST_DELAY)
            torn, stray = kill_once(case, directory, steps, workers, delay, kill % 2 == 0)
            torn_files, strays = torn_files + torn, strays + stray
            note = ", leaving a half-written file" if torn else ""
            print(f"kill {kill}: saved up to step {saved_steps(directory)}{note}", flush=True)
        killed, whole = (results(train(case, Path(scratch, n), steps)) for n in ("run", "whole"))
    totals = {"case": case, "kills": kills, "half_written": torn_files, "stray_processes": strays}
    print(json.dumps(totals | {"same_bits": killed == whole}), flush=True)
    return killed == whole and not strays


def main() -> int:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    return int(sum(not survives(c, arguments.kills, arguments.seed) for c in arguments.cases) > 0)


if __name__ == "__main__":
    sys.exit(main())
